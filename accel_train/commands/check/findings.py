"""What `check` reports."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from accel_train.base import hazards
from accel_train.config.best_metric import direction_by_name, unknown_direction
from accel_train.config.schema import Config
from accel_train.task import Task, defines


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "FAULT", "unknown"]
    topic: str
    text: str
    fix: str = ""


def fault_of(hazard: hazards.Hazard) -> Finding:
    return Finding("FAULT", hazard.topic, hazard.text, hazard.fix)


@contextmanager
def hazards_as_faults() -> Iterator[list[Finding]]:
    """What a run within it warns of."""
    findings: list[Finding] = []

    def note(record: logging.LogRecord) -> bool:
        if hazard := vars(record).get("hazard"):
            findings.append(fault_of(hazard))
        return True

    hazards.log.addFilter(note)
    try:
        yield findings
    finally:
        hazards.log.removeFilter(note)


def judge_settings(task: Task, config: Config) -> Iterator[Finding]:
    """Those that the short runs have turned off."""
    best = config.eval.best
    if best and config.eval.direction == "auto" and defines(task, "metrics") and not direction_by_name(best):
        yield fault_of(unknown_direction(best))
