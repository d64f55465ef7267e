"""One small class for each kind of tracker. Weights & Biases and MLflow continue a resumed run."""

import html
import io
import os
import re
import time
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from accel_train.config.privacy import for_sharing
from accel_train.context import Run
from accel_train.media import Mesh, on_host
from accel_train.storage import layout


class Tracker:
    """Any of Accelerate's. It gets numbers and settings, and starts a new run of its own in each launch."""

    def __init__(self, name: str, run: Run, settings: dict[str, Any]) -> None:
        cls = LOGGER_TYPE_TO_CLASS[name]
        options = {"logging_dir": str(run.top / layout.LOGS)} if cls.requires_logging_directory else {}
        self._tracker = cls(run.config.track.project, **options)
        self._tracker.start()
        self._tracker.store_init_configuration(settings)

    def add(self, step: int, numbers: dict[str, Any]) -> None:
        self._tracker.log(numbers, step=step)

    def add_media(self, step: int, tag: str, media: Any, path: Path) -> None:
        pass

    def add_artifact(self, path: Path, name: str) -> None:
        pass

    def finish(self, run: Run) -> None:
        self._tracker.finish()


class Wandb(Tracker):
    def __init__(self, name: str, run: Run, settings: dict[str, Any]) -> None:
        import wandb

        config = run.config.track
        # Console capture is off: it would replace stdout, and upload whatever the user's code prints.
        quiet: Any = {"console": "off", "save_code": False, "x_disable_meta": True, "disable_git": True}
        self._own = wandb.init(
            project=config.project,
            entity=config.entity,
            id=run.run_id,
            name=config.name or run.top.name,
            notes=for_sharing(run.identity["settings"]["note"]),
            dir=str(run.top / layout.LOGS),
            resume="allow",
            reinit="default" if wandb.run is None else "create_new",  # or it would get the one that is open
            settings=quiet,
        )
        self._own.define_metric("*", step_metric="step")
        self._own.config.update(settings, allow_val_change=True)

    def add(self, step: int, numbers: dict[str, Any]) -> None:
        self._own.log(numbers | {"step": step})  # by its own step, it would drop what a resumed run logs again

    def add_media(self, step: int, tag: str, media: Any, path: Path) -> None:
        self.add(step, {tag: _wandb_media(media, path)})

    def add_artifact(self, path: Path, name: str) -> None:
        self._own.log_artifact(str(path), name=name, type="checkpoint" if path.is_dir() else "model")

    def finish(self, run: Run) -> None:
        self._own.finish(exit_code=0 if run.ending.is_complete or run.is_stopping else 1)


class Mlflow(Tracker):
    """Through its client, which has no process-wide run. A tag finds the run again, also from another machine."""

    TAG = "accel_train.run_id"

    def __init__(self, name: str, run: Run, settings: dict[str, Any]) -> None:
        import mlflow

        client = self._client = mlflow.MlflowClient()
        project = os.environ.get("MLFLOW_EXPERIMENT_NAME", run.config.track.project)
        known = client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else client.create_experiment(project)
        earlier = client.search_runs([experiment], f"tags.`{self.TAG}` = '{run.run_id}'", max_results=1)
        run_name = run.config.track.name or run.top.name
        own = earlier[0] if earlier else client.create_run(experiment, tags={self.TAG: run.run_id}, run_name=run_name)
        self._id = own.info.run_id
        client.update_run(self._id, status="RUNNING")
        values = {_mlflow_name(key): str(value)[:500] for key, value in settings.items()}
        # A parameter cannot change there, so what a later phase or launch has changed is a tag.
        new = [mlflow.entities.Param(key, value) for key, value in values.items() if key not in own.data.params]
        changed = [mlflow.entities.RunTag(k, v) for k, v in values.items() if own.data.params.get(k, v) != v]
        client.log_batch(self._id, params=new, tags=changed)

    def add(self, step: int, numbers: dict[str, Any]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(_mlflow_name(name), float(value), now, step) for name, value in numbers.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, run: Run) -> None:
        status = "FINISHED" if run.ending.is_complete else "KILLED" if run.is_stopping else "FAILED"
        self._client.set_terminated(self._id, status)


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]|\.\.|\.$", "_", name)


def _wandb_media(media: Any, path: Path) -> Any:
    import wandb

    if path.suffix == ".txt":
        return wandb.Html(f"<pre>{html.escape(path.read_text(encoding='utf-8'))}</pre>", data_is_not_path=True)
    if isinstance(media, Mesh):  # it shows OBJ, not PLY
        if media.faces is None:
            return wandb.Object3D(on_host(media.vertices).float().numpy())
        lines = ["v {} {} {}".format(*vertex) for vertex in media.vertices.tolist()]
        lines += ["f {} {} {}".format(*face) for face in (media.faces + 1).tolist()]
        return wandb.Object3D(io.StringIO("\n".join(lines)), file_type="obj")
    return wandb.Video(str(path), format="gif") if path.suffix == ".gif" else wandb.Image(str(path))
