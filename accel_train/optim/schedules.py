"""Schedules: functions of progress, without state."""

import math

from accel_train.config.schema import Schedule
from accel_train.task import Progress


def factor(schedule: Schedule, progress: Progress) -> float:
    step = progress.step
    if step < schedule.warmup:
        return schedule.start + (1 - schedule.start) * (step + 1) / schedule.warmup
    if schedule.name == "constant":
        return 1.0
    if schedule.name == "step":
        assert schedule.step_size
        return schedule.gamma ** (step // schedule.step_size)
    if schedule.name == "milestones":
        return schedule.gamma ** sum((progress.fraction if at < 1 else step) >= at for at in schedule.milestones)

    # The warm-up's share of the run: exact for a length in steps, and by the pace so far for one in minutes.
    warm = progress.fraction * schedule.warmup / step if step else 0.0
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
