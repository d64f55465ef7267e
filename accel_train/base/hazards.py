"""What would make a run's result wrong. A run refuses it, and `accel-train check` reports it as a fault."""

import logging

from accel_train.base.errors import ONCE, UserError

log = logging.getLogger(__name__)

FIRST_RULES, RULES = 1, 2
"""A run keeps the rules that it began with, so that it resumes with the same meaning. See docs/promises.md."""


class Hazard(UserError):
    """A refusal of something that would run, and give a wrong result."""

    def __init__(self, topic: str, text: str, fix: str) -> None:
        super().__init__(topic, text, fix)
        self.topic, self.text, self.fix = topic, text, fix

    def __str__(self) -> str:
        return f"{self.text} {self.fix}"


def refuse(rules: int, hazard: Hazard) -> None:
    """Raise it, unless the run began under rules that allowed it."""
    if rules > FIRST_RULES:
        raise hazard
    log.warning(str(hazard), extra=ONCE)


def warn_of(hazard: Hazard) -> None:
    """For what plain PyTorch does in just the same way, and is seldom meant."""
    log.warning(str(hazard), extra=ONCE | {"hazard": hazard})
