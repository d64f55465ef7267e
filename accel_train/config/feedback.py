"""What a run tells its caller apart from its steps, which the generator yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Validation:
    """The metrics of one validation."""

    step: int
    """Steps done, through all phases: the number in the logs."""
    metrics: Mapping[str, float]
    """By their names in the log, like `val/loss`."""


@dataclass
class Feedback:
    """Made by a caller that wants to know how a run went, and passed to the run inside its config."""

    folder: Path | None = None
    """The run folder, with any {time} filled in."""
    run: Any = field(default=None, repr=False)
    """The `Run`, while it is open."""
    stopped: set[Path] = field(default_factory=set)
    """The runs that stopped on request, and have not finished since."""
    unheard_error: BaseException | None = None
    """Raised while the generator was closed. After a `break`, Python would only print it."""
    validations: list[Validation] = field(default_factory=list)
    verdict: str | None = None
    """What the resume said of its comparison with the launch before."""
    steps: list[Any] = field(default_factory=list)
    """The `StepNote` of each step of a trial."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Feedback":
        return self  # a copy of the config still reports to the same caller
