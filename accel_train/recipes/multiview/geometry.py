"""Pinhole geometry of sets of frames. Intrinsics are (fx, fy, cx, cy) in units of the image's width and height."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.rotations import degrees_between, rotate


@dataclass(frozen=True)
class Geometry:
    """Of (B, S) frames, in the frame of each set's first camera."""

    rotations: Tensor  # (B, S, 3, 3), camera to first camera
    positions: Tensor  # (B, S, 3)
    fov: Tensor  # (B, S, 2), across and down, in radians
    depth: Tensor  # (B, S, H, W)
    points: Tensor  # (B, S, H, W, 3)


def pixel_rays(intrinsics: Tensor, height: int, width: int) -> Tensor:
    """(..., H, W, 3), each with z = 1."""
    fx, fy, cx, cy = intrinsics[..., None, None].unbind(-3)
    x = ((torch.arange(width, device=intrinsics.device) + 0.5) / width - cx) / fx
    y = ((torch.arange(height, device=intrinsics.device)[:, None] + 0.5) / height - cy) / fy
    return torch.stack(torch.broadcast_tensors(x, y, torch.ones_like(x)), dim=-1)


def centred_intrinsics(fov: Tensor) -> Tensor:
    return F.pad(0.5 / (fov / 2).tan(), (0, 2), value=0.5)


def from_first_camera(rotations: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    R_first_world = rotations[:, :1].transpose(-1, -2)
    return R_first_world @ rotations, rotate(R_first_world, positions - positions[:, :1])


def moved(points: Tensor, rotations: Tensor, positions: Tensor) -> Tensor:
    return (points.flatten(2, 3) @ rotations.transpose(-1, -2) + positions[:, :, None]).view_as(points)


def normalized_targets(T_world_camera: Tensor, intrinsics: Tensor, depth: Tensor) -> Geometry:
    """Scaled so that the valid points lie at a mean distance of 1 from the first camera."""
    with torch.autocast(depth.device.type, enabled=False):
        rotations, positions = from_first_camera(T_world_camera[..., :3, :3], T_world_camera[..., :3, 3])
        points = moved(pixel_rays(intrinsics, *depth.shape[2:]) * depth[..., None], rotations, positions)
        count = (depth > 0).sum((1, 2, 3))
        total = (points.norm(dim=-1) * (depth > 0)).sum((1, 2, 3))
        scale = torch.where(count > 0, total / count.clamp(min=1), 1).view(-1, 1, 1)
        fov = 2 * (0.5 / intrinsics[..., :2]).atan()
        return Geometry(rotations, positions / scale, fov, depth / scale[..., None], points / scale[..., None, None])


def pair_errors(rotations: Tensor, positions: Tensor, truth: Geometry) -> tuple[Tensor, Tensor]:
    """In degrees, (B, pairs): of the relative rotation, and between the translations' lines. No motion is 90° off."""
    first, second = torch.triu_indices(rotations.shape[1], rotations.shape[1], offset=1, device=rotations.device)

    def relative(rotations: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        inverse = rotations[:, first].transpose(-1, -2)
        way = rotate(inverse, positions[:, second] - positions[:, first])
        return inverse @ rotations[:, second], F.normalize(way, dim=-1)

    with torch.autocast(rotations.device.type, enabled=False):
        (turn, way), (true_turn, true_way) = relative(rotations, positions), relative(truth.rotations, truth.positions)
    return degrees_between(turn, true_turn), (way * true_way).sum(-1).abs().clamp(max=1).acos().rad2deg()


def auc30(rotation_errors: Tensor, translation_errors: Tensor) -> Tensor:
    """(B,): the share of pairs whose larger error is under a threshold, averaged over 1°, 2°, ... 30°."""
    worst = torch.maximum(rotation_errors, translation_errors)
    return (worst[..., None] < torch.arange(1, 31, device=worst.device)).float().mean((1, 2))


def abs_rel(depth: Tensor, truth: Tensor) -> Tensor:
    """(B,), over the valid pixels, after scaling each set by the ratio of the medians."""
    errors = []
    for found, true in zip(depth, truth, strict=True):
        found, true = found[true > 0], true[true > 0]
        errors.append(((found * true.median() / found.median() - true).abs() / true).mean())
    return torch.stack(errors)
