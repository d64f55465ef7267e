"""Accelerate's trackers, each kept from ending the run if it fails."""

import html
import importlib.util
import io
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from accel_train.base.atomic_files import file_name
from accel_train.base.errors import UserError, import_extra, no_match
from accel_train.config.conversion import flatten
from accel_train.config.schema import Config
from accel_train.context import Run
from accel_train.media import Mesh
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
        self._trackers: dict[str, Any] = {}
        self._failures: dict[str, int] = {}

    def start(self) -> None:
        for name in self._config.to if self._run.peers.is_main else ():
            if name != "tensorboard":  # always written, by `History`
                self._guarded(name, partial(self._start, name))

    def _start(self, name: str) -> None:
        run, config = self._run, self._config
        run_name, cls = config.name or run.top.name, LOGGER_TYPE_TO_CLASS[name]
        options: dict[str, Any] = {"logging_dir": str(run.top / layout.LOGS)} if cls.requires_logging_directory else {}
        if name == "wandb":
            # Console capture is off: it would replace stdout, and upload whatever the user's code prints.
            settings = {"console": "off", "save_code": False, "x_disable_meta": True}
            options = {"id": run.run_id, "resume": "allow", "name": run_name, "entity": config.entity}
            options |= {"dir": str(run.top / layout.LOGS), "notes": run.config.note, "settings": settings}
        elif name == "mlflow":
            options |= {"run_name": run_name}
        tracker = cls(config.project, **options)
        tracker.start()
        self._trackers[name] = tracker
        if name == "wandb":
            tracker.run.define_metric("*", step_metric="step")
        tracker.store_init_configuration(plain_hyperparameters(run.identity["settings"]))

    def _guarded(self, name: str, action: Callable[[], object]) -> None:
        if self._failures.get(name, 0) >= MAX_FAILURES:
            return
        try:
            action()
        except Exception as error:
            self._failures[name] = self._failures.get(name, 0) + 1
            gives_up = self._failures[name] == MAX_FAILURES or name not in self._trackers
            log.warning(f"The tracker {name} failed ({error!r}). The run goes on{' without it' * gives_up}.")

    def _each(self, action: Callable[[Any], object], only: str | None = None) -> None:
        for name, tracker in self._trackers.items():
            if only in (None, name):
                self._guarded(name, partial(action, tracker))

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        self._each(lambda tracker: _log(tracker, step, numbers))

    def add_media(self, step: int, tag: str, media: Any, path: Path) -> None:
        self._each(lambda tracker: _log(tracker, step, {tag: _wandb_media(media, path)}), only="wandb")

    def add_checkpoint(self, path: Path) -> None:
        if self._config.artifacts == "all":
            self._add_artifact(path, "checkpoint")

    def add_models(self) -> None:
        for name in (layout.BEST_MODEL, layout.MODEL) if self._config.artifacts != "none" else ():
            if (path := self._run.folder / name).exists():
                self._add_artifact(path, path.stem)

    def _add_artifact(self, path: Path, label: str) -> None:
        name = file_name("-".join(filter(None, (self._run.run_id, self._run.phase, label))))
        kind = "checkpoint" if path.is_dir() else "model"
        self._each(lambda tracker: tracker.run.log_artifact(str(path), name=name, type=kind), only="wandb")

    def close(self) -> None:
        self._failures.clear()
        if not (self._run.ending.is_complete or self._run.is_stopping):
            self._each(lambda tracker: tracker.run.finish(exit_code=1), only="wandb")
            self._trackers.pop("wandb", None)
        self._each(lambda tracker: tracker.finish())


def _log(tracker: Any, step: int, values: dict[str, Any]) -> None:
    if tracker.name == "wandb":  # by its own step, it would drop whatever a resumed run adds to an earlier one
        tracker.log(values | {"step": step})
    else:
        tracker.log(values, step=step)


def plain_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Trackers take numbers and strings only."""
    return {
        key: value if isinstance(value, int | float | str) else str(value) for key, value in flatten(settings).items()
    }


def _wandb_media(media: Any, path: Path) -> Any:
    import wandb

    if path.suffix == ".txt":
        return wandb.Html(f"<pre>{html.escape(path.read_text(encoding='utf-8'))}</pre>", data_is_not_path=True)
    if isinstance(media, Mesh):  # it shows OBJ, not PLY
        lines = ["v {} {} {}".format(*vertex) for vertex in media.vertices.tolist()]
        if media.faces is None:
            return wandb.Object3D(media.vertices.detach().float().cpu().numpy())
        lines += ["f {} {} {}".format(*face) for face in (media.faces + 1).tolist()]
        return wandb.Object3D(io.StringIO("\n".join(lines)), file_type="obj")
    return wandb.Video(str(path), format="gif") if path.suffix == ".gif" else wandb.Image(str(path))
