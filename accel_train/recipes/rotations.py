"""Rotation matrices (..., 3, 3): making them and measuring them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def from_axis_angle(vectors: Tensor) -> Tensor:
    """Rodrigues' formula. A vector's length is its angle in radians."""
    angles, (x, y, z) = vectors.norm(dim=-1)[..., None, None], vectors.unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], dim=-1).unflatten(-1, (3, 3))
    first, second = torch.sinc(angles / torch.pi), torch.sinc(angles / (2 * torch.pi)) ** 2 / 2
    return torch.eye(3, device=vectors.device) + first * cross + second * cross @ cross


def to_6d(rotations: Tensor) -> Tensor:
    """The first two columns: Zhou et al.'s form, which has no jumps."""
    return rotations[..., :2].transpose(-1, -2).flatten(-2)


def from_6d(values: Tensor) -> Tensor:
    x = F.normalize(values[..., :3], dim=-1)
    z = F.normalize(torch.linalg.cross(x, values[..., 3:]), dim=-1)
    return torch.stack([x, torch.linalg.cross(z, x), z], dim=-1)


def degrees_between(first: Tensor, second: Tensor) -> Tensor:
    """From the chord, since an arc cosine of the trace loses small angles."""
    chords = (first - second).flatten(-2).norm(dim=-1)
    return torch.rad2deg(2 * (chords / 8**0.5).clamp(max=1).asin())


def rotate(rotations: Tensor, vectors: Tensor) -> Tensor:
    """As a sum of products, which stays in float32 under autocast."""
    return (rotations * vectors[..., None, :]).sum(-1)
