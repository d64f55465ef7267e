"""What the viewer and `render` need of a task: a model that it can render, and pictures of it."""

import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from accel_train.base.errors import UserError
from accel_train.config.task_lookup import RECIPES, find_task, task_name
from accel_train.media import Viewpoint, to_bytes
from accel_train.model.exporting import load_task_and_model
from accel_train.model.helpers import attach_helpers
from accel_train.storage import weight_sources
from accel_train.task import Task, defines

FROM_THE_FRONT = Viewpoint(
    torch.tensor([[1.0, 0, 0, 0], [0, 0, 1, -3], [0, -1, 0, 0], [0, 0, 0, 1]]), 640, 480, math.radians(45), distance=3
)
"""For a task without viewpoints: on the origin, with z up."""


def require_renderer(task: Task) -> None:
    if not defines(task, "render_view"):
        raise UserError(
            f"{task_name(type(task))} has no scene to look at. The recipes splat, radiance, surface and sdf have one; "
            "give a task of your own a method render_view(self, model, viewpoint)."
        )


def load_scene(run: Path, own_task: str | None) -> tuple[Task, nn.Module]:
    """The run's final weights or newest checkpoint, on a GPU if there is one."""
    if own_task is None and run.suffix.lower() == ".ply":
        own_task = "splat"
    if own_task is None and (trained_by := weight_sources.read_info(run).config.get("recipe")) not in RECIPES:
        example = shlex.quote(str(trained_by or "file.py:Class"))
        raise UserError(f"{run} is not of a recipe, and a run never chooses code to run. Add --task {example}.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    task, model = load_task_and_model(run, find_task(own_task) if own_task else None, device)
    require_renderer(task)
    attach_helpers(task, device)
    return task, model


def viewpoints_of(task: Task, model: nn.Module) -> Mapping[str, Sequence[Viewpoint]]:
    with torch.no_grad():
        return task.viewpoints(model) if defines(task, "viewpoints") else {}


def framed(viewpoint: Viewpoint, width: int, height: int) -> Viewpoint:
    """At this size, and zoomed out where that is narrower, so that the subject still fits."""
    half_height = math.tan(viewpoint.fov_y / 2)
    half_subject = half_height * min(1, viewpoint.width / viewpoint.height)
    fov_y = 2 * math.atan(max(half_height, half_subject * height / width))
    return dataclasses.replace(viewpoint, width=width, height=height, fov_y=fov_y)


@torch.no_grad()
def render_layers(task: Task, model: nn.Module, viewpoint: Viewpoint) -> dict[str, Tensor]:
    """Each layer as (H, W, 3) bytes on the host."""
    layers, shape = task.render_view(model, viewpoint), (3, viewpoint.height, viewpoint.width)
    if not (
        isinstance(layers, Mapping) and layers and all(getattr(v, "shape", None) == shape for v in layers.values())
    ):
        raise UserError(
            f'render_view must return {{"colour": pixels, ...}}, each of the shape (3, H, W): here {shape}.'
        )
    return {str(name): to_bytes(pixels).permute(1, 2, 0).contiguous() for name, pixels in layers.items()}
