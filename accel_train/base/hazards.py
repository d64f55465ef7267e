"""Warnings of what makes a run quietly wrong, and cannot be prevented. `accel-train check` reports each as a fault."""

import logging
from typing import NamedTuple

log = logging.getLogger(__name__)


class Hazard(NamedTuple):
    topic: str
    text: str
    fix: str


def warn_of(topic: str, text: str, fix: str) -> None:
    log.warning(f"{text} {fix}", extra={"hazard": Hazard(topic, text, fix)})
