"""Notice a step whose loss or gradient is finite, and far above those before it."""

import logging
from collections import deque
from collections.abc import Sequence

from accel_train.context import Run
from accel_train.training.guard import how_to_replay
from accel_train.training.step_result import Outcome

log = logging.getLogger(__name__)
RECENT_STEPS, LEAST_STEPS, FACTOR = 100, 20, 10


class Spikes:
    """Each process watches its own loss. What they find is said with the next record."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._recent = {name: deque[float](maxlen=RECENT_STEPS) for name in ("loss", "gradient norm")}
        self._found: dict[int, str] = {}

    def add(self, outcome: Outcome) -> None:
        if not outcome.is_finite:
            return
        for (name, recent), value in zip(self._recent.items(), (outcome.loss, outcome.norms["grad_norm"]), strict=True):
            # The first test is the cheap one. The range matters for a loss that swings around 0.
            if len(recent) >= LEAST_STEPS and value > FACTOR * abs(recent[-1]):
                high, low = max(recent), min(recent)
                if value > FACTOR * max(abs(high), high - low) > 0:
                    text = f"its {name} is {value:.3g}, after at most {high:.3g} in the {len(recent)} steps before"
                    self._found.setdefault(self._run.state.logged_step, text)
            recent.append(value)

    def take(self) -> dict[int, str]:
        found, self._found = self._found, {}
        return found

    def announce(self, of_processes: Sequence[dict[int, str]]) -> None:
        for step, text in sorted({step: text for found in of_processes for step, text in found.items()}.items()):
            log.warning(f"Step {step} is a spike: {text}.{how_to_replay(self._run, step)}")
