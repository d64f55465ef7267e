"""Schedules: functions of progress and, for a plateau, of the validations so far."""

import math
from typing import Any

from accel_train.config.schema import Schedule
from accel_train.context import RunState
from accel_train.task import Progress


def is_constant(schedule: Schedule) -> bool:
    return schedule.name == "constant" and not schedule.warmup and not schedule.delay


def factor(schedule: Schedule, progress: Progress, state: RunState) -> float:
    """The schedule's value at this point. Its durations are steps, or shares in a run of a length in minutes."""
    step, delay, warmup = progress.step, _steps(schedule.delay, progress), _steps(schedule.warmup, progress)
    if step < delay:
        return 0.0
    if step < delay + warmup:
        return schedule.start + (1 - schedule.start) * min(1.0, (step - delay + 1) / warmup)
    if schedule.name == "constant":
        return 1.0
    if schedule.name == "step":
        return schedule.gamma ** (step // _steps(schedule.step_size, progress))
    if schedule.name == "milestones":
        milestones: Any = schedule.milestones
        return schedule.gamma ** sum((progress.fraction if at < 1 else step) >= at for at in milestones)
    if schedule.name == "plateau":
        stalls = (*state.stalls, max(0, state.evaluations_since_best))
        return max(schedule.final or 0.0, schedule.gamma ** sum(stall // (schedule.patience + 1) for stall in stalls))

    # The warm-up's share of the run: exact for a length in steps, and by the pace so far for one in minutes.
    warm = progress.fraction * (delay + warmup) / step if step else 0.0
    done = min(1.0, (progress.fraction - warm) / (1 - warm)) if warm < 1 else 1.0
    if schedule.name == "exponential":
        return (0.1 if schedule.final is None else schedule.final) ** done
    left = {
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "wsd": min(1.0, (1 - done) / schedule.decay_share),
    }[schedule.name]
    final = schedule.final or 0.0
    return final + (1 - final) * left


def _steps(duration: Any, progress: Progress) -> float:
    if not 0 < duration < 1:
        return duration
    return duration * progress.step / progress.fraction if progress.step and progress.fraction else math.inf
