"""A model into a weights file, and back without its data."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_train.base.errors import UserError
from accel_train.config.layers import build_task
from accel_train.config.task_lookup import RECIPES, find_task, task_name
from accel_train.context import Run
from accel_train.model.left_out import without
from accel_train.model.meta_device import fill_on_host
from accel_train.model.modes import start_training
from accel_train.model.weight_loading import call_build_model, explain_left_out, load_weights, names_given
from accel_train.runtime.shards import gathered
from accel_train.storage import weight_sources
from accel_train.storage.weights import model_tensors, save_weights_in_turn
from accel_train.task import Task


def export_weights(run: Run, model: nn.Module, path: Path) -> None:
    """Collective. Sharded tensors are gathered and written one at a time."""
    left_out = run.built.left_out.checksums() if run.config.export_trainable_only else {}
    tensors, info = without(model_tensors(model), left_out), run.weights_info(model, left_out)
    whole = ((name, gathered(tensor.detach())) for name, tensor in tensors.items())
    try:
        if run.peers.is_main:
            save_weights_in_turn(tensors, whole, path, info)
    finally:
        for _ in whole if run.built.sharded_root else ():  # also after a full disk: the others are gathering
            pass
    run.peers.wait()


def load_model(source: str | Path, task: Task | type[Task] | None = None, device: str | torch.device = "cpu") -> Any:
    """Return the model of a run folder or weights file, in evaluation mode, without its data.

    A recipe is found from the file. For a task of your own, give its class (its fields come from the file) or an
    instance: a weights file never chooses code to run.
    """
    return load_task_and_model(source, task, device)[1]


def load_task_and_model(
    source: str | Path, task: Task | type[Task] | None, device: str | torch.device
) -> tuple[Task, nn.Module]:
    stored, info = weight_sources.read_any(Path(source))
    recipe = info.config.get("recipe")
    if task is None and recipe not in RECIPES:
        trained_by = f"was trained by {recipe}" if recipe else "was not written by accel-train"
        raise UserError(f"{source} {trained_by}. Give the task too: load_model(path, YourTask).")
    if not isinstance(task, Task):
        task = build_task(task or find_task(str(recipe)), info.config.get("task", {}))
    model = call_build_model(task, info.data_info)
    fill_on_host(model, names_given(model, stored) | info.resized.keys(), info.config.get("seed", 0))
    start_training(model)  # weights are stored as they are in training mode, before any adapter folds itself in
    if misfit := load_weights(task, model, stored, info, info.resized):
        fix = explain_left_out(misfit, info) or "Check the task's fields."
        raise UserError(
            f"The weights {source} do not fit the model of {task_name(type(task))}.\n{misfit.describe()}\n{fix}"
        )
    model.to(device).eval()
    return task, model
