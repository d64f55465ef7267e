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
    body = skeleton.body
    measures = {"position_cm": 100 * gaps[:, body], "sip_deg": angles[:, skeleton.upper_limbs]}
    measures["angle_deg"] = angles[:, body]
    travelled = truth.root.diff(dim=0, prepend=truth.root[:1]).norm(dim=1).cumsum(0)
    drift = found.root - truth.root
    for meters in METERS_TRAVELLED:
        ends = torch.searchsorted(travelled, travelled + meters)
        starts = (ends < len(travelled)).nonzero()[:, 0]
        measures[f"translation_cm_{meters}m"] = 100 * (drift[ends[starts]] - drift[starts]).norm(dim=1)
    return {name: _tally(values) for name, values in measures.items()}


def segments(skeleton: Skeleton) -> list[tuple[list[int], float]]:
    """Each segment of the body: the joints amid which it lies, and its share of the mass, from Winter's table."""
    parts = [([skeleton.sensors[4]], 0.081), (skeleton.upper_limbs, 0.497)]  # the head and neck; the trunk
    for limb, (upper, lower, tip) in enumerate([(0.028, 0.016, 0.006)] * 2 + [(0.1, 0.0465, 0.0145)] * 2):
        top, middle, end = skeleton.upper_limbs[limb], skeleton.sensors[limb], skeleton.sensor_places[limb]
        parts += [([top, middle], upper), ([middle, end], lower), ([end], tip)]
    return parts


def plausibility(clip: Clip, skeleton: Skeleton) -> dict[str, Tensor]:
    """Jitter in m/s³, and how far the zero-moment point lies from the line between the feet."""
    joints, up = skeleton.positions(clip.rotations) + clip.root[:, None], torch.tensor(skeleton.up)
    jitter = (joints[:, skeleton.body].diff(n=3, dim=0) * FPS**3).norm(dim=-1)

    centers = torch.stack([joints[:, amid].mean(1) for amid, _ in segments(skeleton)], dim=1)
    masses = torch.tensor([share for _, share in segments(skeleton)])[:, None]
    forces = masses * (centers.diff(n=2, dim=0) * FPS**2 + GRAVITY * up)
    centers, feet = centers[1:-1], joints[1:-1, skeleton.feet]

    def level(points: Tensor) -> Tensor:
        return points - (points @ up)[..., None] * up

    heights, lift = (centers @ up - (feet @ up).amin(1, keepdim=True))[..., None], (forces @ up)[..., None]
    is_supported = lift.sum((1, 2)) > GRAVITY / 4  # in flight there is no such point
    point = (level(centers) * lift - heights * level(forces)).sum(1) / lift.sum(1)
    left, right = level(feet).unbind(1)
    between = (((point - left) * (right - left)).sum(1) / (right - left).square().sum(1).clamp(min=1e-9)).clamp(0, 1)
    balance = (point - torch.lerp(left, right, between[:, None])).norm(dim=1)
    return {"jitter": _tally(jitter), "balance_cm": _tally(100 * balance[is_supported])}
