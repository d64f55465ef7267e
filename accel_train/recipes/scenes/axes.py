"""Poses that were written with OpenCV's axes where OpenGL's are meant, or the other way round."""

import dataclasses
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.views import View, composite
from accel_train.recipes.text_files import read_text

PAIRS, SIDE, DEPTHS = 6, 40, 32
CLEARLY_BETTER = 0.75
OTHER_AXES = torch.tensor([1.0, -1, -1, 1])
AXES_FILE = "camera-axes.txt"


def stated_axes(scene: Path) -> Tensor | None:
    """Factors for the columns of each camera-to-world matrix, if the user has said which axes the poses have."""
    if not (file := _axes_file(scene)).is_file():
        return None
    word = read_text(file, 1, "a word").strip().lower()
    if word not in ("standard", "flipped"):
        raise UserError(f"{file} must hold the word standard or flipped, not {word!r:.40}.")
    return OTHER_AXES if word == "flipped" else torch.ones(4)


def doubt_axes(scene: Path, views: Sequence[View]) -> str | None:
    """What to tell the user if the poses seem flipped. It is a guess, so it turns no camera by itself."""
    if _face_their_points(views) or not _fit_other_axes_better(views):
        return None
    file = shlex.quote(str(_axes_file(scene)))
    return (
        f"The photos of {scene} fit each other much better with the other axis convention: transforms.json has "
        "OpenGL's (y up, z backwards), and COLMAP OpenCV's. To turn each camera's y and z round, run "
        f"`echo flipped > {file}`. If the poses are right as they are, run `echo standard > {file}`."
    )


def _axes_file(scene: Path) -> Path:
    return (scene if scene.is_dir() else scene.parent) / AXES_FILE


def _face_their_points(views: Sequence[View]) -> bool:
    """Flipped, a camera would have behind it the sparse points that it is known to see."""
    depths = [
        (view.points - view.camera.position) @ view.camera.T_world_camera[:3, 2]
        for view in views
        if view.points is not None and len(view.points)
    ]
    return bool(depths) and bool(torch.cat(depths).median() > 0)


def _fit_other_axes_better(views: Sequence[View]) -> bool:
    """Whether neighbouring photos agree much better, at their best depths, with the y and z axes turned round."""
    positions = torch.stack([view.camera.position for view in views])
    spread, errors = float((positions - positions.mean(0)).norm(dim=1).max()), torch.zeros(2)
    for first in range(0, len(views), math.ceil(len(views) / PAIRS)):
        distances = (positions - positions[first]).norm(dim=1)
        second = int(distances.where(distances > 0.1 * spread, math.inf).argmin())  # near, and yet with parallax
        pair = [_thumbnail(views[number]) for number in (first, second)]
        for number, axes in enumerate((torch.ones(4), OTHER_AXES)):
            cameras = [dataclasses.replace(c, T_world_camera=c.T_world_camera * axes) for c, _ in pair]
            errors[number] += _disagreement(cameras, [image for _, image in pair], float(distances[second]))
    return bool(errors[1] < CLEARLY_BETTER * errors[0])


def _thumbnail(view: View) -> tuple[Camera, Tensor]:
    image = composite(view.rgba / 255, torch.ones(3)).permute(2, 0, 1)
    return view.camera.resized(SIDE, SIDE), F.adaptive_avg_pool2d(image, SIDE)


def _disagreement(cameras: list[Camera], images: list[Tensor], baseline: float) -> Tensor:
    origins, directions = cameras[0].rays()
    depths = baseline / torch.linspace(0.1, 1, DEPTHS).square()
    pixels, is_seen = cameras[1].project((origins + depths[:, None, None] * directions).flatten(0, 1))
    grid = (pixels * (2 / SIDE) - 1).nan_to_num().view(1, DEPTHS * SIDE, SIDE, 2)
    warped = F.grid_sample(images[1][None], grid, padding_mode="border", align_corners=False)
    errors = (warped.view(3, DEPTHS, SIDE, SIDE) - images[0][:, None]).abs().mean(0)
    at_chance = (images[0] - images[0].mean((1, 2), keepdim=True)).abs().mean(0)
    return F.avg_pool2d(errors.where(is_seen.view(errors.shape), at_chance), SIDE // 4).amin(0).mean()
