"""How far a clip is from the truth. Each measure is a sum and a count, so that a set's mean is over its frames."""

import torch
from torch import Tensor

from accel_train.recipes.motion.clips import FPS, Clip
from accel_train.recipes.motion.skeleton import Skeleton
from accel_train.recipes.rotations import degrees_between

GRAVITY = 9.81
METERS_TRAVELLED = range(1, 8)


def _tally(values: Tensor) -> Tensor:
    return torch.stack([values.double().sum(), torch.tensor(values.numel())])


def errors(found: Clip, truth: Clip, skeleton: Skeleton) -> dict[str, Tensor]:
    angles = degrees_between(found.rotations, truth.rotations)
    gaps = (skeleton.positions(found.rotations) - skeleton.positions(truth.rotations)).norm(dim=-1)
    measures = {"position_cm": 100 * gaps, "sip_deg": angles[:, skeleton.upper_limbs], "angle_deg": angles}
    travelled = truth.root.diff(dim=0, prepend=truth.root[:1]).norm(dim=1).cumsum(0)
    drift = found.root - truth.root
    for meters in METERS_TRAVELLED:
        ends = torch.searchsorted(travelled, travelled + meters)
        starts = (ends < len(travelled)).nonzero()[:, 0]
        measures[f"translation_cm_{meters}m"] = 100 * (drift[ends[starts]] - drift[starts]).norm(dim=1)
    return {name: _tally(values) for name, values in measures.items()}


def plausibility(clip: Clip, skeleton: Skeleton) -> dict[str, Tensor]:
    """Jitter in m/s³, and how far the zero-moment point of equal masses at the joints lies from between the feet."""
    positions, up = skeleton.positions(clip.rotations) + clip.root[:, None], torch.tensor(skeleton.up)
    jitter = (positions.diff(n=3, dim=0) * FPS**3).norm(dim=-1)
    forces, positions = positions.diff(n=2, dim=0) * FPS**2 + GRAVITY * up, positions[1:-1]
    heights = (positions @ up)[..., None]
    heights = heights - heights[:, skeleton.feet].amin(1, keepdim=True)
    level, lift = positions - (positions @ up)[..., None] * up, (forces @ up)[..., None]
    is_supported = lift.mean((1, 2)) > GRAVITY / 4  # in flight there is no such point
    point = (level * lift - heights * (forces - lift * up)).sum(1) / lift.sum(1)
    left, right = level[:, skeleton.feet].unbind(1)
    between = (((point - left) * (right - left)).sum(1) / (right - left).square().sum(1).clamp(min=1e-9)).clamp(0, 1)
    balance = (point - torch.lerp(left, right, between[:, None])).norm(dim=1)
    return {"jitter": _tally(jitter), "balance_cm": _tally(100 * balance[is_supported])}
