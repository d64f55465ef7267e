"""From splats to their footprints on a camera's screen."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.constants import beside
from accel_train.recipes.rotations import from_quaternion, rotate
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.splat.conventions import (
    BLUR,
    CONSTANT_HARMONIC,
    LEAST_ALPHA,
    LEAST_DETERMINANT,
    MARGIN,
    NEAR,
    PIXEL_BLUR,
    harmonics_at,
)


class Gaussians(NamedTuple):
    means: Tensor  # (N, 3)
    log_scales: Tensor  # (N, 3): of the deviations along its own axes
    rotations: Tensor  # (N, 4): quaternions w, x, y, z of any length
    opacity_logits: Tensor  # (N,)
    colors: Tensor  # (N, 3): the coefficients of the constant harmonic
    harmonics: Tensor  # (N, K, 3): those of the others


def project(splats: Gaussians, camera: Camera, used: int, is_antialiased: bool = False) -> Tensor:
    """The footprints (N, 10) for a pinhole camera, coloured by the first `used` harmonics."""
    R_world_camera = camera.T_world_camera[:3, :3]
    focal, center = camera.intrinsics(splats.means.dtype).split(2)
    size, blur = beside(focal, [float(camera.width), camera.height]), PIXEL_BLUR if is_antialiased else BLUR
    offsets = splats.means - camera.position
    points = rotate(R_world_camera.T, offsets)
    depth = points[:, 2:].clamp(min=NEAR)
    slopes = points[:, :2] / depth
    held = slopes.clamp(-(center + MARGIN * size) / focal, (size - center + MARGIN * size) / focal)
    jacobian = (focal / depth)[..., None] * (R_world_camera.T[:2] - held[..., None] * R_world_camera.T[2])  # (N, 2, 3)
    axes = from_quaternion(splats.rotations) * splats.log_scales.exp()[:, None]
    across, down = (jacobian[..., None] * axes[:, None]).sum(2).unbind(1)
    xx, xy, yy = across.square().sum(1) + blur, (across * down).sum(1), down.square().sum(1) + blur
    # Not xx yy - xy², which rounds to nothing for a long, thin splat.
    unblurred = torch.linalg.cross(across, down).square().sum(1)
    determinant = unblurred + blur * (xx + yy - blur)
    pixels, log_opacity = slopes * focal + center, F.logsigmoid(splats.opacity_logits)
    if is_antialiased:
        log_opacity = log_opacity + (unblurred.clamp(min=LEAST_DETERMINANT) / determinant).log() / 2

    # A splat does not move to change its colour, but a camera's gradient is whole.
    sights = F.normalize(splats.means.detach() - camera.position, dim=1)
    basis = torch.stack(harmonics_at(*sights.unbind(1)), dim=1)
    colors = 0.5 + CONSTANT_HARMONIC * splats.colors + (basis[:, :used, None] * splats.harmonics[:, :used]).sum(1)
    outside = torch.maximum(-pixels, pixels - size).clamp(min=0)
    reach2 = 2 * (log_opacity - math.log(LEAST_ALPHA))[:, None] * torch.stack([xx, yy], dim=1)
    is_in_sight = (points[:, 2:] > NEAR) & (outside.square() < reach2).all(1, keepdim=True)
    inverse = torch.stack([yy, -xy, xx], dim=1) / determinant[:, None]
    return torch.cat([pixels, inverse, log_opacity[:, None], colors.relu(), depth.detach()], dim=1).where(
        is_in_sight, 0
    )
