"""The trackers of --track.to, each kept from ending the run if it fails."""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from accel_train.base.errors import UserError, import_extra, no_match
from accel_train.base.files import file_name
from accel_train.config.conversion import flatten
from accel_train.config.privacy import for_sharing
from accel_train.config.schema import Config
from accel_train.context import Run
from accel_train.reporting.tracker_adapters import Mlflow, Tracker, Wandb
from accel_train.storage import layout

log = logging.getLogger(__name__)

MAX_FAILURES = 5


def check_trackers(config: Config) -> None:
    for name in config.track.to:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise no_match("--track.to", name, LOGGER_TYPE_TO_CLASS)
        if name == "wandb":
            import_extra("wandb", "wandb", "--track.to wandb")
        elif importlib.util.find_spec(name) is None:
            raise UserError(f"--track.to {name} needs its package. Install it with: pip install {name}")


class Trackers:
    def __init__(self, run: Run) -> None:
        self._run, self._config = run, run.config.track
        self._trackers: dict[str, Tracker] = {}
        self._failures: dict[str, int] = {}

    def start(self) -> None:
        """On the main process."""
        for name in self._config.to:
            if name != "tensorboard":  # always written, by `History`
                self._guarded(name, partial(self._start, name))

    def _start(self, name: str) -> None:
        cls = {"wandb": Wandb, "mlflow": Mlflow}.get(name, Tracker)
        self._trackers[name] = cls(name, self._run, plain_hyperparameters(self._run.identity["settings"]))

    def _guarded(self, name: str, action: Callable[[], object]) -> None:
        if self._failures.get(name, 0) >= MAX_FAILURES:
            return
        try:
            action()
        except Exception as error:
            self._failures[name] = self._failures.get(name, 0) + 1
            gives_up = self._failures[name] == MAX_FAILURES or name not in self._trackers
            outcome = "The run goes on without it." if gives_up else "The run goes on."
            log.warning(f"The tracker {name} failed ({error!r}). {outcome}")

    def _each(self, action: Callable[[Tracker], object]) -> None:
        for name, tracker in self._trackers.items():
            self._guarded(name, partial(action, tracker))

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        self._each(lambda tracker: tracker.add(step, numbers))

    def add_media(self, step: int, tag: str, media: Any, path: Path) -> None:
        self._each(lambda tracker: tracker.add_media(step, tag, media, path))

    def add_checkpoint(self, path: Path) -> None:
        if self._config.artifacts == "all":
            self._add_artifact(path, "checkpoint")

    def add_models(self) -> None:
        for path in (self._run.folder / layout.BEST_MODEL, self._run.folder / layout.MODEL):
            if self._config.artifacts != "none" and path.exists():
                self._add_artifact(path, path.stem)

    def _add_artifact(self, path: Path, label: str) -> None:
        name = file_name("-".join(filter(None, (self._run.run_id, self._run.phase, label))))
        self._each(lambda tracker: tracker.add_artifact(path, name))

    def close(self) -> None:
        self._failures.clear()
        self._each(lambda tracker: tracker.finish(self._run))


def plain_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without what is private. Trackers take numbers and strings only."""
    return {
        key: value if isinstance(value, int | float | str) else str(value)
        for key, value in flatten(for_sharing(dict(settings))).items()
    }
