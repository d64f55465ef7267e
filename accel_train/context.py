"""What the parts of the loop share about one run, and the little that must be saved."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from accel_train.base.seeding import derive_key, seed_generators
from accel_train.config.schema import Config
from accel_train.data.splits import Splits
from accel_train.data.train_loader import MicroBatch, TrainLoader
from accel_train.runtime.collectives import Peers
from accel_train.runtime.signals import StopSignals
from accel_train.storage.checkpoints import Checkpoint
from accel_train.storage.weights import WeightsInfo, model_tensors
from accel_train.task import Progress, Task


@dataclass
class RunState:
    """All that cannot be computed from the step. The same on every process, and part of each checkpoint."""

    step: int = 0
    first_step: int = 0
    """Steps of earlier phases."""
    seconds: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    ema_updates: int = 0
    best_value: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False
    evaluated_step: int | None = None
    seen_terms: list[str] = field(default_factory=list)
    owed: list[str] = field(default_factory=list)
    """Evaluations and drawings that are due at this step and not done: a signal may cut them short."""
    figures: dict[str, Any] = field(default_factory=dict)
    """The latest value of each figure."""

    @property
    def logged_step(self) -> int:
        """The step as logs, checkpoints and results count it: through all phases."""
        return self.first_step + self.step


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()

    def lap(self) -> float:
        start, self._start = self._start, time.perf_counter()
        return self._start - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._start += time.perf_counter() - began


@dataclass
class Run:
    task: Task
    config: Config
    accelerator: Accelerator
    peers: Peers
    signals: StopSignals
    cleanup: ExitStack
    """Unwinds when the run ends, in whatever way."""
    folder: Path
    run_id: str
    identity: dict[str, Any]
    """The settings, data lengths and task file that a resume is compared with."""
    data: Splits
    loader: TrainLoader
    total_steps: int | None
    """None for a length in minutes."""
    state: RunState
    checkpoint: Checkpoint | None = None
    """The one that this launch goes on from."""
    clock: Stopwatch = field(default_factory=Stopwatch)
    seconds_waiting: float = 0.0
    """For data, since the last record."""
    built_shapes: dict[str, list[int]] = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    """The parameters that --freeze names."""
    built_trainable: dict[str, bool] = field(default_factory=dict)
    sharded_root: nn.Module | None = None
    needs_equal_passes: bool = False
    """The model's own backward pass has collectives."""
    has_finite_gradients: bool = False
    """The guard has found so, in this step."""
    is_finished: bool = False
    is_stopping: bool = False
    stop_signal: int = 0

    @property
    def top(self) -> Path:
        """Where the curves and pictures go: all phases share them."""
        return self.config._phase.top if self.config._phase else self.folder

    @property
    def phase(self) -> str | None:
        return self.config._phase.name if self.config._phase else None

    @property
    def fraction(self) -> float:
        if self.total_steps is not None:
            return min(1.0, self.state.step / self.total_steps)
        assert self.config.minutes is not None
        return min(1.0, self.state.seconds / (60 * self.config.minutes))

    @property
    def progress(self) -> Progress:
        length = self.loader.epoch_length
        epoch = self.state.step * self.config.batch_size // length if length else 0
        return Progress(self.state.step, self.fraction, epoch, self.phase)

    @property
    def is_trained(self) -> bool:
        return self.fraction >= 1 or self.state.stopped_early

    def batches_until_done(self) -> Iterator[list[MicroBatch]]:
        """This process's micro-batches for each step, until the run is trained or stops."""
        steps = self.cleanup.enter_context(closing(self.loader.steps(self.state.step, self.accelerator.device)))
        self.signals.has_work_to_save = True
        self.clock.lap()
        while not (self.is_trained or self.is_stopping):
            began = time.perf_counter()
            micro_batches = next(steps)
            self.seconds_waiting += time.perf_counter() - began
            yield micro_batches

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The caller's time is not training time, and in a notebook its Ctrl-C is its own."""
        self.signals.is_paused = True
        try:
            with self.clock.paused():
                yield
        finally:
            self.signals.is_paused = False

    def seed(self, *key: int | str) -> None:
        seed_generators(derive_key(self.config.seed, self.phase, *key), self.accelerator.device)

    def weights_info(self, model: nn.Module) -> WeightsInfo:
        shapes = {name: list(tensor.shape) for name, tensor in model_tensors(model).items()}
        resized = {name: self.built_shapes.get(name) for name in shapes if shapes[name] != self.built_shapes.get(name)}
        settings, data_info = self.identity["settings"], dict(self.task.data_info)
        return WeightsInfo(settings, data_info, self.state.logged_step, asdict(self.progress), resized)
