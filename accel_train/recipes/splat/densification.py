"""Drop the splats that add nothing, and split those that the pixels pull at hardest."""

import math

import torch
from torch import Tensor, nn

from accel_train import with_rows
from accel_train.recipes.constants import beside
from accel_train.recipes.rotations import from_quaternion
from accel_train.recipes.splat.model import Splats
from accel_train.recipes.splat.projection import Gaussians

LEAST_OPACITY = 0.02
APART = 0.8
"""How far each half moves along the longest axis, in deviations. It narrows so that the two keep the whole's spread."""
HALVES_OPACITY = 0.8
"""Of the whole's, since they overlap."""


def densify(model: Splats, count: int, empty_balls: Tensor) -> None:
    """Prune, and split towards `count` splats. `empty_balls` (B, 4) are centres and radii, in the scene's unit."""
    sightings, in_scene = model.sightings.total, model.positions
    is_kept = model.opacity_logits.sigmoid() > LEAST_OPACITY
    for ball in beside(in_scene, empty_balls):  # a splat there fits one photo, and is fog to all other views
        is_kept &= (in_scene - ball[:3]).norm(dim=1) > ball[3]
    if model.photos.total.all():  # only then is a splat that was not seen of no use
        is_kept &= sightings > 0
    if not is_kept.any():
        is_kept = ~is_kept
    kept = int(is_kept.sum())
    ranking = (
        (model.pull.total / sightings.clamp(min=1).sqrt()).where(is_kept, -1).argsort(descending=True, stable=True)
    )
    parents = ranking[: max(0, min(count - kept, kept))]
    is_kept[parents] = False

    halves = _halves(Gaussians(*(values[parents] for values in model.gaussians)))
    order = _along_curve(torch.cat([model.means[is_kept], halves.means]))
    for name in model.per_splat:
        values = getattr(model, name)
        added = getattr(halves, name) if name in halves._fields else torch.cat([values[parents]] * 2)
        if isinstance(values, nn.Parameter):
            setattr(model, name, with_rows(with_rows(values, is_kept, added), order))
        else:
            setattr(model, name, torch.cat([values[is_kept], added])[order])
    model.pull.reset(len(model))
    model.sightings.reset(len(model))
    model.photos.reset()


def _halves(whole: Gaussians) -> Gaussians:
    is_longest = torch.arange(3, device=whole.means.device) == whole.log_scales.argmax(1, keepdim=True)
    shift = APART * (from_quaternion(whole.rotations) * (whole.log_scales.exp() * is_longest)[:, None]).sum(2)
    half = whole._replace(
        log_scales=whole.log_scales + is_longest * math.log(1 - APART**2) / 2,
        opacity_logits=(HALVES_OPACITY * whole.opacity_logits.sigmoid()).logit(),
    )
    first, second = half._replace(means=whole.means - shift), half._replace(means=whole.means + shift)
    return Gaussians(*map(torch.cat, zip(first, second, strict=True)))


def _along_curve(points: Tensor) -> Tensor:
    """The order of a Z curve. Neighbours in space are then neighbours in memory, which the kernels' caches need."""
    cells, code = ((points.tanh() + 1) * 127.5).long(), torch.zeros(len(points), dtype=torch.long, device=points.device)
    for bit in range(8):
        for axis in range(3):
            code |= (cells[:, axis] >> bit & 1) << (3 * bit + axis)
    return code.argsort(stable=True)
