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


def from_quaternion(quaternions: Tensor) -> Tensor:
    """(..., 4) as w, x, y, z, of any length."""
    w, x, y, z = F.normalize(quaternions, dim=-1).unbind(-1)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    return torch.stack(entries, dim=-1).unflatten(-1, (3, 3))


def to_quaternion(rotations: Tensor) -> Tensor:
    """(..., 4) as w, x, y, z. Each row below is the quaternion times one of its entries; the largest is exact."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (row.unbind(-1) for row in rotations.unbind(-2))
    entries = [
        *(1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        *(zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
        *(xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
        *(yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
    ]
    rows = torch.stack(entries, dim=-1).unflatten(-1, (4, 4))
    best = rows.diagonal(dim1=-2, dim2=-1).argmax(-1)
    return F.normalize(rows.take_along_dim(best[..., None, None], dim=-2)[..., 0, :], dim=-1)


def swing(start: Tensor, end: Tensor) -> Tensor:
    """The smallest rotation that takes the direction of one vector (3,) to that of the other."""
    start, end = F.normalize(start, dim=0), F.normalize(end, dim=0)
    axis = torch.linalg.cross(start, end)
    angle = torch.atan2(axis.norm(), start @ end)
    if axis.norm() < 1e-6:  # parallel or opposite, so any axis across them will do
        axis = torch.linalg.cross(start, torch.eye(3)[start.abs().argmin()])
    return from_axis_angle(angle * F.normalize(axis, dim=0))


def nearest_rotation(matrices: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrices)
    left[..., 2] *= (left @ right).det()[..., None]
    return left @ right
