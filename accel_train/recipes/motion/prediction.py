"""From a recording to a clip: the one prediction that metrics, pictures and exports all show."""

import math
from pathlib import Path

import torch
from torch import Tensor

from accel_train.recipes.motion.bvh import write_bvh
from accel_train.recipes.motion.clips import FPS, Clip, on_the_ground, to_animation
from accel_train.recipes.motion.model import Poser
from accel_train.recipes.motion.skeleton import Skeleton
from accel_train.recipes.rotations import from_6d, rotate, to_6d


def predict(model: Poser, readings: Tensor, R_world_pelvis: Tensor) -> Clip:
    """On the host, and in float32 under any precision."""
    device = model.mean_pose.device
    with torch.autocast(device.type, enabled=False):
        rotations, velocity = model.sample(readings[None].to(device), model.use.sampling_steps)
        clip = in_world(R_world_pelvis, rotations[0], velocity[0])
        # In the world, not in the pelvis sensor's frame, since that sensor's own noise shakes the whole body.
        frames = model.use.smoothing * FPS
        return Clip(from_6d(smoothed(to_6d(clip.rotations), frames)), smoothed(clip.root, frames))


def in_world(R_world_pelvis: Tensor, rotations: Tensor, velocity: Tensor) -> Clip:
    turn = R_world_pelvis.cpu()
    return Clip(turn[:, None] @ rotations.cpu(), rotate(turn, velocity.cpu()).cumsum(0) / FPS)


def smoothed(values: Tensor, frames: float) -> Tensor:
    """Along the first dimension: each value from a parabola, fitted under a Gaussian of this standard deviation.

    A plain Gaussian would flatten every swing, and bend the clip's ends inwards.
    """
    if frames < 0.3 or len(values) < 4:
        return values
    lags = torch.arange(-(reach := max(2, math.ceil(3 * frames))), reach + 1)
    neighbours = torch.arange(len(values))[:, None] + lags  # (T, K)
    weights = torch.exp(-(lags.double() ** 2) / (2 * frames**2)) * ((neighbours >= 0) & (neighbours < len(values)))
    powers = lags.double()[:, None] ** torch.arange(3)  # (K, 3)
    weighted = (weights[..., None] * powers).transpose(1, 2)
    shares = torch.linalg.solve(weighted @ powers, weighted)[:, 0].float()
    return torch.einsum("tk,tk...->t...", shares, values[neighbours.clamp(0, len(values) - 1)])


def write_prediction(path: Path, clip: Clip, skeleton: Skeleton) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bvh(path, to_animation(on_the_ground(clip, skeleton), skeleton))
