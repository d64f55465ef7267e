"""`accel_train.predict`: a trained model's outputs for data without labels."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from accel_train.base.errors import UserError
from accel_train.base.hazards import RULES
from accel_train.config.conversion import flatten
from accel_train.config.layers import overlay
from accel_train.config.schema import Config
from accel_train.evaluation.predicting import outputs_of
from accel_train.lifecycle.assembling import assemble
from accel_train.lifecycle.launching import launch
from accel_train.lifecycle.resuming import Origin
from accel_train.model.building import build_model
from accel_train.model.exporting import task_for
from accel_train.storage import weight_sources
from accel_train.task import Data, Task
from accel_train.workflows.eval_only import load_stored_task_state

KEPT_SETTINGS = ("seed", "data.seed", "precision", "batch_size", "micro_batches", "eval.batch_size")
"""Of the run that wrote the weights. They decide the outputs, and how much memory a batch takes."""


def predict(source: str | Path, task: Task | type[Task] | None = None, data: Any = None) -> dict[str, Any]:
    """Return what the task's `predict_outputs` gives for each sample of `data`, as `outputs[name][index]`.

    `source` and `task` are as for `load_model`, and `data` is a dataset, by default the task's `Data.predict`. Under a
    launcher the processes share the work, and each gets all outputs, on the host. Nothing is written.
    """
    source = Path(source).expanduser()
    info = weight_sources.read_info(source)
    task, stored = copy.copy(task_for(source, info, task)), flatten(info.config)
    config = overlay(Config(), {name: stored[name] for name in KEPT_SETTINGS if name in stored})
    if size := stored.get("micro_batch_size"):
        config = overlay(config, {"micro_batch_size": 1 if size == "auto" else size})
    config = dataclasses.replace(config, eval_only=True, init_from=source)
    with launch(task, config) as launched:
        given = None if data is None else Data(train=[0], predict=data)
        run = assemble(task, launched, Origin(rules=info.rules if info.config else RULES), given)
        launched.cleanup.callback(run.let_go)
        if run.data.predict is None:
            raise UserError("There is nothing to predict. Give predict a dataset, or build_data a Data(predict=...).")
        model = build_model(run)
        load_stored_task_state(run, source, info.step)
        return outputs_of(run, model, run.data.to_predict(task)["predict"])
