"""Where a scene lies, found from its cameras and, where it has them, its images' outlines or sparse points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.views import View

CARVING_CELLS = 48
MOST_CARVING_VIEWS = 64
LEAST_POINTS = 50


@dataclass(frozen=True)
class Bounds:
    """A cube. Unless the scene `is_bounded`, it only holds the subject, and the rest of the world lies around it."""

    center: Sequence[float]
    radius: float
    is_bounded: bool


def find_bounds(views: Sequence[View], points: Tensor | None = None, region: Sequence[float] | None = None) -> Bounds:
    """`region` is a centre and a radius that the user or the files have chosen."""
    center, radius = _looked_at([view.camera for view in views])
    # Cut-out images show all there is. A few transparent pixels are only the rim that undistortion leaves.
    is_cut_out = sum(float((view.rgba[..., 3] == 0).float().mean()) for view in views) / len(views) > 0.1
    if region:
        return Bounds(list(region[:3]), region[3], is_bounded=is_cut_out)
    if is_cut_out and (hull := _carve(views, center, 2 * radius)) is not None:
        finer = _carve(views, *hull)
        center, radius = finer or hull
        return Bounds(center.tolist(), radius, is_bounded=True)
    if points is not None:
        center, radius = _around_points(views, points, center, radius)
    return Bounds(center.tolist(), radius, is_bounded=False)


def _around_points(views: Sequence[View], points: Tensor, center: Tensor, radius: float) -> tuple[Tensor, float]:
    """The subject is what most photos show: not the far background, and not the strays."""
    sightings = torch.stack([view.camera.project(points)[1] for view in views]).sum(0)
    subject = points[(sightings >= 0.8 * len(views)) & ((points - center).norm(dim=1) < 3 * radius)]
    if len(subject) < LEAST_POINTS:
        return center, radius
    low, high = subject.quantile(torch.tensor([0.02, 0.98]), dim=0)
    return (low + high) / 2, 1.25 * float((high - low).max()) / 2


def _looked_at(cameras: Sequence[Camera]) -> tuple[Tensor, float]:
    """The point nearest to all optical axes, and half the width of what a camera sees there."""
    positions = torch.stack([camera.position for camera in cameras]).double()
    axes = torch.stack([camera.T_world_camera[:3, 2] for camera in cameras]).double()
    spread = float((positions - positions.mean(0)).norm(dim=1).max())
    if spread <= 1e-6 * float(positions.abs().max()):
        raise UserError("All cameras of the scene stand in one place, so nothing tells depth. Check its poses.")
    across = torch.eye(3) - axes[:, :, None] * axes[:, None]
    # Axes that never meet (all face one way) leave the depth open: a weak pull settles it some baselines ahead.
    pull, ahead = 1e-3, positions.mean(0) + 4 * spread * axes.mean(0)
    center = torch.linalg.solve(
        across.mean(0) + pull * torch.eye(3), (across @ positions[..., None]).mean(0)[:, 0] + pull * ahead
    )
    depth = float(((center - positions) * axes).sum(1).median())
    if depth < 0.1 * spread:  # they look outwards, as in a room
        return positions.mean(0).float(), 2 * spread
    half_width = torch.tensor([math.sqrt(c.width * c.height / (c.fx * c.fy)) / 2 for c in cameras]).median()
    return center.float(), depth * min(1.0, float(half_width))


def _carve(views: Sequence[View], center: Tensor, radius: float) -> tuple[Tensor, float] | None:
    """The cube around the points that most views see and none sees through."""
    ticks, cell = torch.linspace(-radius, radius, CARVING_CELLS), 2 * radius / (CARVING_CELLS - 1)
    points = torch.cartesian_prod(ticks, ticks, ticks) + center
    chosen, sightings = views[:: math.ceil(len(views) / MOST_CARVING_VIEWS)], torch.zeros(len(points))
    for view in chosen:
        # Outlines are widened by a cell, or a thin part could slip between the points.
        block = max(
            1, math.ceil(cell * view.camera.fx / max(radius, float((view.camera.position - center).norm())) / 2)
        )
        alpha = view.rgba[..., 3] if view.mask is None else view.rgba[..., 3].where(view.mask, 255)
        solid = F.max_pool2d(alpha[None].float(), block, ceil_mode=True)
        solid = F.max_pool2d(solid, 5, stride=1, padding=2)[0] > 0
        pixels, is_seen = view.camera.project(points)
        columns, rows = (pixels * is_seen[:, None]).nan_to_num().long().div(block, rounding_mode="floor").unbind(1)
        survives = solid[rows, columns] | ~is_seen
        points, sightings = points[survives], (sightings + is_seen)[survives]
    points = points[sightings >= len(chosen) / 2]
    if not len(points):
        return None
    low, high = points.amin(0), points.amax(0)
    return (low + high) / 2, float((high - low).max() + cell) / 2
