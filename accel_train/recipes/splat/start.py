"""Where the first splats stand: inside the images' outlines, or at the sparse points, and else along the rays."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import import_extra
from accel_train.recipes.scenes.bounds import Bounds
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.scenes.views import RayDataset, View
from accel_train.recipes.splat.conventions import CONSTANT_HARMONIC
from accel_train.recipes.splat.projection import Gaussians

FIRST_OPACITY, MOST_VIEWS, LEAST_POINTS = 0.1, 64, 20


def first_points(views: Sequence[View], sparse: Tensor | None, bounds: Bounds, count: int) -> tuple[Tensor, Tensor]:
    """`count` points in the scene's coordinates, and the colours that the photos show there."""
    views, center = views[:: math.ceil(len(views) / MOST_VIEWS)], torch.tensor(bounds.center)
    points = torch.zeros(0, 3) if sparse is None else sparse[torch.randperm(len(sparse))[: count * 7 // 8]]
    if bounds.is_bounded:
        points = _inside_outlines(
            views, torch.cat([points, center + bounds.radius * (2 * torch.rand(30 * count, 3) - 1)])
        )
    points = points[:count]
    # Also beside sparse points, since plain walls and the sky have none.
    shares = torch.arange(count - len(points)).tensor_split(len(views))
    along_rays, colors = zip(
        *(_along_rays(v, sparse, center, len(s)) for v, s in zip(views, shares, strict=True)), strict=True
    )
    return torch.cat([points, *along_rays]), torch.cat([_mean_colors(views, points), *colors])


def _along_rays(view: View, sparse: Tensor | None, center: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each at the distance of the sparse point that lies nearest in the picture, or else at or behind the subject."""
    rays, position = RayDataset([view]), view.camera.position
    drawn, seen = rays.__getitems__(torch.randint(len(rays), (count,))), points_in(view, sparse)
    if len(seen) < LEAST_POINTS or not count:
        distances = (center - position).norm() * 0.7 * 4 ** torch.rand(count, 1)
    else:
        offsets = seen[torch.randperm(len(seen))[:2000]] - position
        distances = offsets[(drawn.directions @ F.normalize(offsets, dim=1).T).argmax(1)].norm(dim=1, keepdim=True)
    return position + distances * drawn.directions, drawn.rgba[:, :3]


def points_in(view: View, sparse: Tensor | None) -> Tensor:
    """The sparse points that the view has seen or, if the files do not say, that lie in its picture."""
    if view.points is not None or sparse is None:
        return torch.zeros(0, 3) if view.points is None else view.points
    return sparse[view.camera.project(sparse)[1]]


def empty_balls(views: Sequence[View], sparse: Tensor | None) -> Tensor:
    """(B, 4): a centre and a radius around cameras, half way to the nearer of the points that they see."""
    balls = [torch.zeros(0, 4)]
    for view in views[:: math.ceil(len(views) / MOST_VIEWS)]:
        if len(seen := points_in(view, sparse)) >= LEAST_POINTS:
            radius = (seen - view.camera.position).norm(dim=1).quantile(0.05) / 2
            balls.append(torch.cat([view.camera.position, radius[None]])[None])
    return torch.cat(balls)


def _look_up(view: View, points: Tensor) -> tuple[Tensor, Tensor]:
    """The pixel (N, 4) that each point falls on, and whether that pixel exists and counts."""
    pixels, is_seen = view.camera.project(points)
    columns, rows = pixels.where(is_seen[:, None], 0).long().unbind(1)
    return view.rgba[rows, columns], is_seen if view.mask is None else is_seen & view.mask[rows, columns]


def _inside_outlines(views: Sequence[View], points: Tensor) -> Tensor:
    sightings = torch.zeros(len(points))
    for view in views:
        rgba, is_seen = _look_up(view, points)
        survives = (rgba[:, 3] > 0) | ~is_seen
        points, sightings = points[survives], (sightings + is_seen)[survives]
    return points[sightings >= len(views) / 2]


def _mean_colors(views: Sequence[View], points: Tensor) -> Tensor:
    total, sightings = torch.full_like(points, 0.5e-3), torch.full((len(points), 1), 1e-3)
    for view in views:
        rgba, is_seen = _look_up(view, points)
        total, sightings = total + rgba[:, :3] / 255 * is_seen[:, None], sightings + is_seen[:, None]
    return total / sightings


def round_splats(points: Tensor, colors: Tensor, degree: int) -> Gaussians:
    """Faint balls, each about as wide as the way to its neighbours."""
    tree = import_extra("scipy.spatial", "splat", "The splat recipe").KDTree(points.numpy())
    spacing = torch.from_numpy(tree.query(points.numpy(), k=[2, 3, 4])[0]).float().mean(1, keepdim=True)
    return Gaussians(
        means=points,
        log_scales=(spacing / 2).clamp(1e-4, 0.05).log().repeat(1, 3),
        rotations=torch.tensor([1.0, 0, 0, 0]).repeat(len(points), 1),
        opacity_logits=torch.full((len(points),), FIRST_OPACITY).logit(),
        colors=(colors - 0.5) / CONSTANT_HARMONIC,
        harmonics=torch.zeros(len(points), (degree + 1) ** 2 - 1, 3),
    )


def info_without_photos(means: Tensor, up: list[float] | None) -> dict[str, Any]:
    """A `Data.info` for splats from a file alone: an orbit around the densest half of them."""
    some = means[:: math.ceil(len(means) / 100_000)]
    middle = some.median(0).values
    radius = 2 * float((some - middle).norm(dim=1).median()) or 1.0
    upwards = F.normalize(torch.tensor(up or [0.0, -1.0, 0.0]), dim=0)  # COLMAP's y points down, as its cameras' do
    level = F.normalize(torch.linalg.cross(upwards, torch.eye(3)[upwards.abs().argmin()]), dim=0)
    start = 2 * radius * (math.cos(0.4) * level + math.sin(0.4) * upwards)
    orbit = Orbit([0.0, 0.0, 0.0], upwards.tolist(), start.tolist(), 2 * math.pi, fov_x=1.0, aspect=4 / 3)
    bounds = Bounds(orbit.center, radius, is_bounded=False)
    place = {"bounds": asdict(bounds), "orbit": asdict(orbit), "origin": middle.tolist()}
    return place | {"photos": 1, "first_splats": 8, "has_filter": True}
