"""A model into a weights file, and back without its data."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_train.base.errors import UserError
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.seeding import seed_generators
from accel_train.config.privacy import has_hidden
from accel_train.config.stored_settings import build_stored_task
from accel_train.config.task_lookup import RECIPES, find_task, task_name
from accel_train.context import Run
from accel_train.model.left_out import without
from accel_train.model.meta_device import fill_on_host
from accel_train.model.modes import start_training
from accel_train.model.pretrained import as_its_library_loads, without_adapters_base
from accel_train.model.weight_loading import (
    call_build_model,
    explain_left_out,
    grown_tensors,
    is_imported,
    load_weights,
    names_given,
    with_other_rows,
)
from accel_train.runtime.guest import Guest
from accel_train.runtime.shards import gathered
from accel_train.storage import weight_sources
from accel_train.storage.weights import WeightsInfo, model_tensors, save_weights_in_turn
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
        if run.built.sharded_root:
            for _ in whole:  # also after a full disk: the others are gathering
                pass
    run.peers.wait()


def load_model(source: str | Path, task: Task | type[Task] | None = None, device: str | torch.device = "cpu") -> Any:
    """Return the model of a run folder or weights file, in evaluation mode, without its data.

    A recipe is found from the file. For a task of your own, give its class (its fields come from the file) or an
    instance: a weights file never chooses code to run.
    """
    return load_task_and_model(source, task, device)[1]


def task_for(source: Path, info: WeightsInfo, task: Task | type[Task] | None) -> Task:
    """The task that is given, or else the one that these weights were trained with."""
    recipe, fields = info.config.get("recipe"), info.config.get("task", {})
    if isinstance(task, Task):
        return task
    if task is None and recipe not in RECIPES:
        trained_by = f"was trained by {recipe}" if recipe else "was not written by accel-train"
        raise UserError(f"{source} {trained_by}. Give the task too: load_model(path, YourTask).")
    hashes = weight_sources.hidden_fields(source) if has_hidden(fields) else None
    return build_stored_task(task or find_task(str(recipe)), fields, hashes, info.rules == FIRST_RULES)


def load_task_and_model(
    source: str | Path, task: Task | type[Task] | None, device: str | torch.device
) -> tuple[Task, nn.Module]:
    source = Path(source)
    is_foreign = weight_sources.is_foreign_format(source)
    stored, info = ({}, WeightsInfo()) if is_foreign else weight_sources.read_any(source, with_foreign_ema=True)
    task, data_info = task_for(source, info, task), dict(info.data_info)
    if imports := is_imported(task, source):
        object.__setattr__(task, "data_info", data_info)
        stored = dict(task.import_weights(source))
    elif is_foreign:
        stored, _ = weight_sources.read_any(source)  # which says what is wrong with it
    with Guest() if info.left_out else nullcontext():
        if info.left_out:  # they get the run's values again
            seed_generators(info.config.get("seed", 0))
        model = call_build_model(task, data_info)
    stored = stored if info.config or imports else as_its_library_loads(model, source, stored)
    fill_on_host(model, names_given(model, stored) | info.resized.keys(), info.config.get("seed", 0))
    start_training(model)  # weights are stored as they are in training mode, before any adapter folds itself in
    resizable = with_other_rows(model, stored) if imports else grown_tensors(task, model, stored, info)
    misfit = load_weights(task, model, stored, info, resizable)
    misfit.missing[:] = without_adapters_base(misfit.missing, model, source)
    if misfit:
        fix = explain_left_out(misfit, info) or "Check the task's fields."
        raise UserError(
            f"The weights {source} do not fit the model of {task_name(type(task))}.\n{misfit.describe()}\n{fix}"
        )
    model.to(device).eval()
    return task, model
