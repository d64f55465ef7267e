"""What the parts of the loop share about one run: a frozen set-up, and small state that has one owner each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import nn

from accel_train.base.errors import UserError
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.config.feedback import Feedback
from accel_train.config.schema import Config, Schedule
from accel_train.data.eval_workers import EvalWorkers
from accel_train.data.splits import Splits
from accel_train.data.train_loader import MicroBatch, TrainLoader
from accel_train.runtime.clock import Clock
from accel_train.runtime.collectives import Peers
from accel_train.runtime.root import Root
from accel_train.runtime.signals import StopSignals
from accel_train.runtime.turns import Turns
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
    kept_step: int | None = None
    """The last one whose checkpoint the viewer's Save has asked to keep for good."""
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
    seconds_of_last_step: float = 0.0
    failure: Exception | None = None
    """Of this process, like a log that cannot be written. The next checkpoint raises it on all, once that is saved."""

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
    """Grows as the task unfreezes parameters. They keep their optimizer state while it freezes them again."""
    left_out: Any = None
    """The `LeftOut` tensors, which checkpoints go without."""
    started_from: str | None = None
    """The absolute path of the run's --init-from."""
    in_eval_mode: list[str] = field(default_factory=list)
    """The parts that arrived in evaluation mode, and stay in it."""
    is_for_sizing: bool = False
    """The model only serves the trials of --micro-batch-size auto."""
    statistics: list[Any] = field(default_factory=list)
    """The model's `Statistic` modules."""
    unfilled: list[str] = field(default_factory=list)
    """Frozen parameters from the meta device, which have random values until the first `before_step` fills them."""
    sharded_root: Root | None = None
    needs_equal_passes: bool = False
    """The model's own backward pass has collectives."""


@dataclass(frozen=True)
class Resumption:
    """How this launch differs from the one that wrote its checkpoint."""

    edits: tuple[str, ...] = ()
    """Not accepted: the first steps must show that they are harmless."""
    is_changed: bool = False
    """On purpose, so that other steps are no sign of lost state."""
    is_longer: bool = False


class HeldWrites:
    """A resume that may yet be refused must leave the folder as it is, so what it would write waits here."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] | None = None

    @property
    def is_held(self) -> bool:
        return self._waiting is not None

    def hold(self) -> None:
        self._waiting = []

    def do(self, write: Callable[[], object]) -> None:
        if self._waiting is None:
            write()
        else:
            self._waiting.append(write)

    def release(self) -> None:
        """Collective."""
        waiting, self._waiting = self._waiting, None
        for write in waiting or ():
            write()


class Stage(Enum):
    BETWEEN_STEPS = "the last step is whole, so an error leaves a state that can be saved"
    BEGUN = "the loop has taken the step's batch"
    HAS_GRADIENTS = "it has read the outcome of the passes, and not yet reached its yield"


class Stepper(Protocol):
    """Does what `Run.batches_until_done` and `Run.paused` say. See `lifecycle/stepping.py`."""

    def batches(self) -> Iterator[Sequence[MicroBatch]]: ...

    def paused(self, step: Any) -> AbstractContextManager[None]: ...


@dataclass
class Cycle:
    """How far the loop has come in the current step."""

    stage: Stage = Stage.BETWEEN_STEPS
    step: int = -1
    """The step whose batch it took last. `RunState.step` has passed it once that step is counted."""
    stepper: Stepper | None = None
    """From `Checkpoints.restore` on."""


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

    state: RunState = field(default_factory=RunState)
    ending: Ending = field(default_factory=Ending)
    built: BuiltModel = field(default_factory=BuiltModel)
    cycle: Cycle = field(default_factory=Cycle)
    resumption: Resumption = field(default_factory=Resumption)
    writes: HeldWrites = field(default_factory=HeldWrites)

    @cached_property
    def eval_workers(self) -> EvalWorkers:
        """What loads the evaluation sets."""
        sets = self.data.val | self.data.test | (self.data.to_predict(self.task) if self.config.eval_only else {})
        return EvalWorkers(self.task, sets, self.config.workers, self.cleanup)

    @cached_property
    def feedback(self) -> Feedback:
        """What the run tells its caller, who may not have asked."""
        return self.config._call.feedback or Feedback()

    @cached_property
    def device(self) -> torch.device:
        """That of the Accelerator, which looks it up anew each time."""
        return self.accelerator.device

    @cached_property
    def signals(self) -> StopSignals:
        """The stop signals that this process has received."""
        return self.turns.signals

    @cached_property
    def rules(self) -> int:
        """The defaults and refusals that the run began with."""
        return self.identity.get("rules", FIRST_RULES)

    @cached_property
    def is_trial(self) -> bool:
        """Whether its folder is thrown away."""
        return self.config._call.is_trial

    @cached_property
    def top(self) -> Path:
        """Where the curves and pictures go: all phases share them."""
        return self.config._call.phase.top if self.config._call.phase else self.folder

    @cached_property
    def phase(self) -> str | None:
        """The name of the phase; None in a run without phases."""
        return self.config._call.phase.name if self.config._call.phase else None

    @property
    def fraction(self) -> float:
        """The share of the run, or of its phase, that is done."""
        if self.total_steps is not None:
            return min(1.0, self.state.step / self.total_steps)
        assert self.config.minutes is not None
        return min(1.0, self.state.seconds / (60 * self.config.minutes))

    @property
    def progress(self) -> Progress:
        """The run's progress, as the task sees it."""
        return Progress(self.state.step, self.fraction, self.loader.epoch_at(self.state.step), self.phase)

    @property
    def is_trained(self) -> bool:
        """The last step is taken, or the run stopped early."""
        is_at_end = self.fraction >= 1 if self.total_steps is None else self.state.step >= self.total_steps
        return is_at_end or self.state.stopped_early

    @property
    def is_stopping(self) -> bool:
        """A signal or a request ends this launch, and the same command resumes."""
        return self.ending.is_stopping

    def batches_until_done(self) -> Iterator[Sequence[MicroBatch]]:
        """Yield this process's micro-batches for each step, until the run is trained or stops."""
        if self.cycle.stepper is None:
            raise UserError(
                "The loop takes batches before checkpoints.restore(), so it could not resume. Call that first."
            )
        return self.cycle.stepper.batches()

    def paused(self, step: Any) -> AbstractContextManager[None]:
        """Give the process to the caller: its time is not training time, and its random numbers are its own.

        If the caller closes the generator, that counts as a request of `step` to stop. Collective.
        """
        assert self.cycle.stepper, "a step has a batch"
        return self.cycle.stepper.paused(step)

    def seed(self, *key: int | str) -> None:
        """Seed every global generator from the run's seed, its phase and this key."""
        seed_generators(derive_key(self.config.seed, self.phase, *key), self.device)

    def let_go(self) -> None:
        """Drop the links to the parts, which all link back: in a cycle, their tensors would outlive the run."""
        self.cycle.stepper = self.feedback.run = self.built.left_out = None

    def weights_info(self, model: nn.Module, left_out: Mapping[str, str]) -> WeightsInfo:
        """Return the metadata that a weights file of this step carries."""
        shapes = {name: list(tensor.shape) for name, tensor in model_tensors(model).items()}
        resized = {name: self.built.shapes.get(name) for name in shapes if shapes[name] != self.built.shapes.get(name)}
        settings, data_info = self.identity["settings"], dict(self.task.data_info)
        return WeightsInfo(
            config=settings,
            data_info=data_info,
            step=self.state.logged_step,
            progress=asdict(self.progress),
            resized=resized,
            left_out=dict(left_out),
            started_from=self.built.started_from if left_out else None,
            rules=self.rules,
            inherited_seed=self.identity.get("inherited_seed"),
            code=self.identity.get("code"),
        )
