"""Lengths of time in a schedule: steps, shares of the run, or epochs."""

import dataclasses
import math
import re
from collections.abc import Callable
from fractions import Fraction

from accel_train.base.errors import UserError
from accel_train.config.schema import Duration, Schedule

IN_EPOCHS = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:epochs?|ep)")

StepsIn = Callable[[float, str], Fraction]
"""From a number of epochs, and the flag that gave it, to steps."""


def amount_of(duration: Duration, flag: str) -> float:
    """The number in a duration, whatever its unit."""
    if not isinstance(duration, str):
        return duration
    if match := IN_EPOCHS.fullmatch(duration):
        return float(match[1])
    raise UserError(
        f"{flag}: cannot read {duration!r}. Give steps (500), a share of the run (0.05) or epochs (2epochs)."
    )


def in_steps(schedule: Schedule, flag: str, total_steps: int | None, steps_in: StepsIn) -> Schedule:
    """The schedule with whole steps, rounded up. In a run of a length in minutes, shares stay shares."""

    def convert(duration: Duration) -> float:
        if isinstance(duration, str):
            return math.ceil(steps_in(amount_of(duration, flag), flag))
        if 0 < duration < 1 and total_steps is not None:
            return math.ceil(Fraction(str(duration)) * total_steps)
        return duration

    return dataclasses.replace(
        schedule,
        warmup=convert(schedule.warmup),
        delay=convert(schedule.delay),
        step_size=schedule.step_size and convert(schedule.step_size),
        # A share is compared with the run's fraction as it is.
        milestones=tuple(convert(at) if isinstance(at, str) else at for at in schedule.milestones),
    )
