"""What the parts of the loop share about one run: a frozen set-up, and small state that has one owner each."""

import itertools
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from accelerate import Accelerator
from torch import nn

from accel_train.base.errors import UserError
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.config.schema import Config, Schedule
from accel_train.data.splits import Splits
from accel_train.data.train_loader import MicroBatch, TrainLoader
from accel_train.runtime.collectives import Peers
from accel_train.runtime.prepared import Prepared
from accel_train.runtime.signals import StopSignals
from accel_train.runtime.turns import Turns
from accel_train.runtime.watchdog import Watchdog
from accel_train.storage.checkpoints import Checkpoint
from accel_train.storage.records import Identity
from accel_train.storage.weights import WeightsInfo, model_tensors
from accel_train.task import Progress, Task


@dataclass
class RunState:
    """All that cannot be computed from the step. The same on every process, and part of each checkpoint.

    Each field is written by the one part that is named above it.
    """

    # The loop
    step: int = 0
    first_step: int = 0
    """Steps of earlier phases."""
    # Cadence
    seconds: float = 0.0
    # NonFiniteGuard
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    last_skipped_step: int | None = None
    """The value of `step` after the last one of that row."""
    # Ema
    ema_updates: int = 0
    # BestModel
    best_value: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0
    stalls: list[int] = field(default_factory=list)
    """The length of each earlier row of validations without a new best, from which a plateau schedule follows."""
    stopped_early: bool = False
    # ModelEvaluator. A signal may cut these short, and a resume then sees what is still to do at its step.
    validated_step: int | None = None
    visualized_step: int | None = None
    tested_step: int | None = None
    # TermNames
    seen_terms: list[str] = field(default_factory=list)
    # Reporter
    metrics: dict[str, Any] = field(default_factory=dict)
    """The latest logged value of each metric."""
    metric_steps: dict[str, int] = field(default_factory=dict)
    """The logged step of each of those."""

    @property
    def logged_step(self) -> int:
        """The step as logs, checkpoints and results count it: through all phases."""
        return self.first_step + self.step

    @property
    def figures(self) -> dict[str, Any]:
        """`metrics`, by the name that copies of the first loop use."""
        return self.metrics


class Clock:
    """Training time, which leaves out evaluation and the caller's turn."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._start, self._waited, self._own = time.perf_counter(), 0.0, 0.0

    def lap(self) -> float:
        start, self._start = self._start, time.perf_counter()
        return self._start - start

    def add_wait_for_data(self, seconds: float) -> None:
        self._waited += seconds

    def add_own_work(self, seconds: float) -> None:
        """Time in which this process waited for no other, from which a slow one shows."""
        self._own += seconds

    def take_own_work(self) -> float:
        own, self._own = self._own, 0.0
        return own

    def take_wait_for_data(self) -> float:
        waited, self._waited = self._waited, 0.0
        return waited

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with self._watchdog.outside_steps():
                yield
        finally:
            self._start += time.perf_counter() - began


@dataclass
class Ending:
    """How this launch ends, as far as all processes have agreed on it."""

    is_stopping: bool = False
    signal: int = 0
    is_complete: bool = False
    """The results are written."""
    is_closed: bool = False
    """The caller has closed the generator."""
    is_saved_after_error: bool = False

    def stop(self, signal: int = 0) -> None:
        self.is_stopping, self.signal = True, self.signal or signal

    def complete(self) -> None:
        self.is_complete = True


@dataclass
class BuiltModel:
    """The model as it was at the start, which `build_model` fills in."""

    shapes: dict[str, list[int]] = field(default_factory=dict)
    trainable: dict[str, bool] = field(default_factory=dict)
    modes: dict[str, bool] = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    """The parameters that --freeze names."""
    ever_trainable: set[str] = field(default_factory=set)
    """Grows as the task thaws parameters. They keep their optimizer state while it freezes them again."""
    left_out: Any = None
    """The `LeftOut` tensors, which checkpoints go without."""
    started_from: str | None = None
    """The absolute path of the run's --init-from."""
    resting: list[str] = field(default_factory=list)
    """The parts that arrived in evaluation mode, and stay in it."""
    statistics: list[Any] = field(default_factory=list)
    """The model's `Statistic` modules."""
    sharded_root: nn.Module | None = None
    needs_equal_passes: bool = False
    """The model's own backward pass has collectives."""


@dataclass
class LoopTrace:
    """What the loop has done in this launch, from which an edit that breaks a promise shows."""

    prepared: Prepared | None = None
    """Set by `Checkpoints.restore`."""
    rollback: Any = None
    """Set by `NonFiniteGuard`: the buffers and the task's state as they were before this step's forward passes."""
    read_step: int | None = None
    """Set by `StepRecord.read`: the latest step whose outcome it has read."""
    finite_step: int | None = None
    """Set by `StepRecord.read`: the latest step whose gradients it found finite."""
    is_between_steps: bool = False
    """The last step is whole and the next has not begun, so an error leaves a state that can be saved."""
    failure: Exception | None = None
    """Of logging, on the main process. The next checkpoint raises it on all, once that is written."""
    served: set[str] = field(default_factory=set)
    """The task's younger methods whose part the loop has called."""
    said: set[str] = field(default_factory=set)

    def is_first(self, remark: str) -> bool:
        """Whether this is the first occasion for a remark that is made once."""
        is_new = remark not in self.said
        self.said.add(remark)
        return is_new


class Stoppable(Protocol):
    def request_stop(self) -> None: ...


@dataclass(frozen=True)
class Run:
    """One launch of a run, as `open_run` set it up."""

    task: Task
    config: Config
    accelerator: Accelerator
    peers: Peers
    turns: Turns
    cleanup: ExitStack
    """Unwinds when the run ends, in whatever way."""
    folder: Path
    identity: Identity
    data: Splits
    loader: TrainLoader
    total_steps: int | None
    """None for a length in minutes."""
    option_schedules: Mapping[str, Schedule]
    loss_schedules: Mapping[str, Schedule]
    """Those of the config, with their shares and epochs turned into steps."""
    clock: Clock
    run_id: str = ""
    checkpoint: Checkpoint | None = None
    """The one that this launch resumes from."""
    is_finished: bool = False
    """An earlier launch finished it, so there is nothing to do."""
    names_in_loop: frozenset[str] | None = None
    """Every name and string in the source of a copied loop; None for the package's own."""

    state: RunState = field(default_factory=RunState)
    ending: Ending = field(default_factory=Ending)
    built: BuiltModel = field(default_factory=BuiltModel)
    trace: LoopTrace = field(default_factory=LoopTrace)

    @property
    def signals(self) -> StopSignals:
        """The stop signals that this process has received."""
        return self.turns.signals

    @property
    def top(self) -> Path:
        """Where the curves and pictures go: all phases share them."""
        return self.config._phase.top if self.config._phase else self.folder

    @property
    def phase(self) -> str | None:
        """The name of the phase; None in a run without phases."""
        return self.config._phase.name if self.config._phase else None

    @property
    def fraction(self) -> float:
        """The share of the run, or of its phase, that is done."""
        if self.total_steps is not None:
            return min(1.0, self.state.step / self.total_steps)
        assert self.config.minutes is not None
        return min(1.0, self.state.seconds / (60 * self.config.minutes))

    @property
    def progress(self) -> Progress:
        """Where the run stands, as the task sees it."""
        return Progress(self.state.step, self.fraction, self.loader.epoch_at(self.state.step), self.phase)

    @property
    def is_trained(self) -> bool:
        """The last step is taken, or the run stopped early."""
        return self.fraction >= 1 or self.state.stopped_early

    @property
    def is_stopping(self) -> bool:
        """A signal or a request ends this launch, and the same command resumes."""
        return self.ending.is_stopping

    def batches_until_done(self) -> Iterator[list[MicroBatch]]:
        """Yield this process's micro-batches for each step, until the run is trained or stops."""
        if (prepared := self.trace.prepared) is None:
            raise UserError(
                "The loop takes batches before checkpoints.restore(), so it could not resume. Call that first."
            )
        steps: Iterator[list[MicroBatch]] = self.cleanup.enter_context(
            closing(self.loader.steps(self.state.step, self.accelerator.device))
        )
        if self.loader.stream is not None and self.state.step and not (self.is_trained or self.is_stopping):
            # A stream is read again up to where it stood. That is not training time, and a signal ends it at once.
            steps = itertools.chain([next(steps)], steps)
        self.peers.wait()
        self.signals.has_work_to_save = True
        self.clock.lap()
        while not (self.is_trained or self.is_stopping):
            prepared.refuse_latecomers()
            self.signals.take_back()
            self.turns.watchdog.begin_step(self.state.logged_step + 1)
            step, began = self.state.step, time.perf_counter()
            micro_batches = next(steps)
            self.clock.add_wait_for_data(time.perf_counter() - began)
            self.seed("step", step)  # for what an edited loop draws
            self.trace.is_between_steps = False
            yield micro_batches
            if not self.accelerator.sync_gradients:
                raise UserError(
                    "The step ended in the middle of an accumulation, so Accelerate passes over optimizer.step(). "
                    "Enter accelerator.accumulate once per micro-batch, with all models: accumulate(objective, other)."
                )
            if self.state.step != step + 1:
                raise UserError(
                    f"The loop went from step {step} to step {self.state.step} on one batch. Batches are addressed by "
                    "step, so a resume would read other data. Raise run.state.step by exactly 1 for each batch: to "
                    "pass over one, leave out optimizer.step() instead of using `continue`."
                )
        self.turns.watchdog.begin_other_work()

    @contextmanager
    def paused(self, step: Stoppable | None = None) -> Iterator[None]:
        """Give the process to the caller: its time is not training time, and its random numbers are its own.

        If the caller closes the generator, that counts as a request of `step` to stop.
        """
        self.trace.is_between_steps |= self.trace.read_step == self.state.step - 1 and step is not None
        try:
            with self.clock.paused(), self.turns.callers():
                yield
        except GeneratorExit:
            self.ending.is_closed = True
            if step is None:
                raise
            step.request_stop()
        finally:
            self.signals.take_back()
            self.seed("between steps", self.state.step)

    def seed(self, *key: int | str) -> None:
        """Seed every global generator from the run's seed, its phase and this key."""
        seed_generators(derive_key(self.config.seed, self.phase, *key), self.accelerator.device)

    def weights_info(self, model: nn.Module, left_out: Mapping[str, str]) -> WeightsInfo:
        """Return the metadata that a weights file of this step carries."""
        shapes = {name: list(tensor.shape) for name, tensor in model_tensors(model).items()}
        resized = {name: self.built.shapes.get(name) for name in shapes if shapes[name] != self.built.shapes.get(name)}
        settings, data_info = self.identity["settings"], dict(self.task.data_info)
        progress, started_from = asdict(self.progress), self.built.started_from if left_out else None
        return WeightsInfo(settings, data_info, self.state.logged_step, progress, resized, dict(left_out), started_from)
