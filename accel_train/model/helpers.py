"""The task's frozen helper models. One may be a copy of the model, like DPO's reference."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from accel_train.base.errors import UserError
from accel_train.config.task_code import TaskCode
from accel_train.config.task_lookup import is_same_task
from accel_train.context import Run
from accel_train.storage import layout, weight_sources
from accel_train.storage.run_folder import read_record
from accel_train.task import Task, method_of


@dataclass(frozen=True)
class HelpersStart:
    """The weights that the phase began with, which `build_helpers` must find in the model in every launch."""

    source: Path | None
    """None for those of `build_model`."""
    holds_model: bool
    """Whether `build_helpers` names an attribute of the task that is the model, or a part of it."""


def start_for_helpers(run: Run, model: nn.Module) -> HelpersStart:
    config, source, modules = run.config, run.config.init_from, set(map(id, model.modules()))
    holders = {name for name, value in vars(run.task).items() if id(value) in modules}
    holds_model = bool(holders) and not holders.isdisjoint(TaskCode(run.task, ["build_helpers"]).names)
    if config.eval_only and source and holds_model:
        stored = weight_sources.read_info(source).config
        if is_same_task(stored.get("recipe"), type(run.task)):
            source = _found_again(Path(stored["init_from"]), source) if stored.get("init_from") else None
    if source and (run.checkpoint or source != config.init_from) and not source.expanduser().exists():
        if holds_model and not config.accept_changes:
            raise UserError(
                f"The run began with the weights {source}, which are gone, and build_helpers may copy them from the "
                "model. Put them back or, if it does not, add --accept-changes."
            )
        source = None
    return HelpersStart(source, holds_model)


def _found_again(start: Path, weights: Path) -> Path:
    """The phase before lies wherever the run does now, and a relative path is from where it was launched."""
    folders = [folder for folder in (weights, *weights.parents[:5]) if (folder / layout.RECORD).is_file()]
    launches = [launch for folder in folders for launch in read_record(folder).get("launches", [])]
    places = [Path(launch.get("working_folder", ".")) / start for launch in launches]
    if start.parent.parent.name == layout.PHASES:
        places = [folder.joinpath(*start.parts[-3:]) for folder in folders] + places
    return next(filter(Path.exists, places), start)


def attach_helpers(task: Task, device: torch.device) -> None:
    """Set `task.helper_models`: frozen, in evaluation mode and on the device."""
    helpers = {
        name: helper.to(device).eval().requires_grad_(False)
        for name, helper in method_of(task, "build_helpers")().items()
    }
    object.__setattr__(task, "helper_models", helpers)
