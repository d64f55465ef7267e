"""What came of a step: its numbers on the host, and what the caller gets to see."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.task import Progress


@dataclass
class Step:
    """What the loop yields after each optimizer step. Requests from any one process hold for all."""

    step: int
    """Steps done, through all phases: the number in the logs."""
    progress: Progress
    """What the task saw during this step."""
    model: Any
    loss: float
    """The objective over this process's samples."""
    terms: Mapping[str, float]
    """Each loss term over this process's samples."""
    skipped: bool
    metrics: Mapping[str, Any]
    """The latest logged value of each metric, like `val/loss`. This step's own come with the next step."""
    _requests: set[str] = field(default_factory=set, repr=False)

    def request_stop(self) -> None:
        """Save and end the loop. The same call resumes from there."""
        self._requests.add("stop")

    def request_save(self) -> None:
        """Write a checkpoint of this step."""
        self._requests.add("save")

    def request_evaluation(self) -> None:
        """Validate and visualise. It does not count towards the best model or the patience."""
        self._requests.add("evaluate")


@dataclass
class Outcome:
    """The result of a step's forward and backward passes, on the host."""

    loss: float
    """The objective over this process's samples."""
    sums: dict[str, tuple[float, float]]
    """For each term: its means times their counts, and the counts."""
    norms: dict[str, float]
    weights: Mapping[str, float]
    counted: set[str]
    with_gradient: set[int]
    """The `id` of each parameter that has one."""
    is_finite: bool
    """The same on every process."""
    culprits: list[tuple[str, MicroBatch]]
    """Each term that is not finite, in words, with its micro-batch."""
    micro_batches: list[MicroBatch]
    last_batch: Any
    """On the device, as the task's losses saw it."""
    new_terms: list[dict[str, Any]] = field(default_factory=list)
    """With their graphs: each combination of terms that this step was the first to have."""

    @property
    def should_apply(self) -> bool:
        """Whether the optimizer may step."""
        return self.is_finite and bool(self.with_gradient)

    def as_step(self, run: Run, progress: Progress, model: nn.Module) -> Step:
        """Return what the loop yields to its caller."""
        terms = {name: total / count for name, (total, count) in self.sums.items() if count}
        metrics = dict(run.state.metrics)
        return Step(run.state.logged_step, progress, model, self.loss, terms, not self.is_finite, metrics)
