"""What came of a step: its figures on the host, and what the caller gets to see."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from accel_train.context import Run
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
    figures: Mapping[str, Any]
    """The latest logged value of each figure, like `val/loss`. This step's own come with the next step."""
    _requests: set[str] = field(default_factory=set, repr=False)

    def request_stop(self) -> None:
        """Save and end the loop. The same call goes on from there."""
        self._requests.add("stop")

    def request_save(self) -> None:
        self._requests.add("save")

    def request_evaluation(self) -> None:
        """Validate and draw. It does not count towards the best model or the patience."""
        self._requests.add("evaluate")


@dataclass(frozen=True)
class Outcome:
    loss: float
    sums: dict[str, tuple[float, float]]
    """For each term: its means times their counts, and the counts."""
    norms: dict[str, float]
    weights: Mapping[str, float]
    counted: set[str]
    has_gradients: bool
    is_finite: bool
    """The same on every process."""

    def as_step(self, run: Run, progress: Progress, model: nn.Module) -> Step:
        terms = {name: total / count for name, (total, count) in self.sums.items() if count}
        return Step(run.state.logged_step, progress, model, self.loss, terms, not self.is_finite, run.state.figures)
