"""Progress for the person who watches: one bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from accel_train.context import Run

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5.0
MOST_METRICS = 6


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """The first few of each set; the files have them all."""
    by_set: dict[str, list[str]] = {}
    for name, value in metrics.items():
        if isinstance(value, int | float):
            by_set.setdefault(name.rpartition("/")[0], []).append(
                f"{name} {value:.0f}" if 1e5 <= abs(value) < 1e9 else f"{name} {value:.5g}"
            )
    words = []
    for own in by_set.values():
        words += own if len(own) <= MOST_METRICS else [*own[:MOST_METRICS], "..."]
    return "  ".join(words)


class Console:
    def __init__(self, run: Run) -> None:
        self._run, self._last_line = run, -SECONDS_BETWEEN_LINES
        # On stdout: `accelerate launch` pipes stderr, which is thus never a terminal.
        has_bar = sys.stdout is not None and sys.stdout.isatty() and run.config.log.level != "warning"
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self._bar = (
            tqdm(total=1.0, file=sys.stdout, bar_format=layout, dynamic_ncols=True, leave=False) if has_bar else None
        )

    def show_training(self, metrics: Mapping[str, Any], terms: Mapping[str, float]) -> None:
        run = self._run
        shown = "".join(f"  {name} {mean:.4g}" for name, mean in list(terms.items())[:MOST_METRICS])
        total = f"/{run.state.first_step + run.total_steps}" if run.total_steps else ""
        rates = [value for name, value in metrics.items() if name == "train/lr" or name.startswith("train/lr/")]
        line = (
            f"{run.phase + ' ' if run.phase else ''}step {run.state.logged_step}{total}"
            f"  loss {metrics.get('train/loss', float('nan')):.4g}{shown}"
            f"{f'  lr {max(rates):.2g}' if rates else ''}"
            f"  {metrics['perf/steps_per_second']:.3g} steps/s"
            f"  {tqdm.format_interval(metrics['perf/seconds_left'])} left"
        )
        is_time = time.monotonic() - self._last_line >= (0.1 if self._bar is not None else SECONDS_BETWEEN_LINES)
        is_shown = is_time or run.is_trained
        if is_shown:
            self._last_line = time.monotonic()
        if is_shown and self._bar is not None:
            self._bar.n = run.fraction
            with suppress(OSError):
                self._bar.set_description_str(line)
        log.log(logging.INFO if is_shown and self._bar is None else logging.DEBUG, line)

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
