"""OpenCV's lens distortion, and its inverse.

A point lies on the plane z = 1 or, for a fisheye, as far from the axis as its angle to it. A row of coefficients holds
the four of the radial numerator, the three of the denominator, and the two tangential ones.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

MOST_ROUNDS, CLOSE_ENOUGH, LONGEST_STEP = 30, 2e-6, 0.5


def coefficients_of(distortion: Sequence[float], is_fisheye: bool) -> tuple[float, ...]:
    """From `Camera.distortion`."""
    if is_fisheye:
        return (*distortion[:4], 0, 0, 0, 0, 0)
    k1, k2, p1, p2, k3, k4, k5, k6, eighth_power = (*distortion, 0)[:9]
    return k1, k2, k3, eighth_power, k4, k5, k6, p1, p2


def _gain(r2: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """The radial factor, and its derivative by the squared radius."""
    a1, a2, a3, a4, b1, b2, b3 = coefficients.unbind(1)[:7]
    above, below = 1 + r2 * (a1 + r2 * (a2 + r2 * (a3 + r2 * a4))), 1 + r2 * (b1 + r2 * (b2 + r2 * b3))
    gain = above / below
    return gain, (a1 + r2 * (2 * a2 + r2 * (3 * a3 + r2 * 4 * a4)) - gain * (b1 + r2 * (2 * b2 + r2 * 3 * b3))) / below


def _distorted(x: Tensor, y: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """With the three entries of the Jacobian, which is symmetric."""
    r2, p1, p2 = x * x + y * y, coefficients[:, 7], coefficients[:, 8]
    gain, slope = _gain(r2, coefficients)
    gain = gain + 2 * (p1 * y + p2 * x)
    jacobian = (
        gain + 2 * x * (slope * x + 2 * p2),
        2 * (slope * x * y + p1 * x + p2 * y),
        gain + 2 * y * (slope * y + 2 * p1),
    )
    return x * gain + p2 * r2, y * gain + p1 * r2, jacobian


def distort(points: Tensor, coefficients: Tensor) -> Tensor:
    return torch.stack(_distorted(points[:, 0], points[:, 1], coefficients)[:2], dim=1)


def undistort(seen: Tensor, coefficients: Tensor, reach: Tensor) -> Tensor:
    """By Newton's method, within the radius `reach`. Dividing by the gain again and again diverges for a wide lens."""
    (wanted_x, wanted_y), radius = seen.unbind(1), seen.norm(dim=1).clamp(min=1e-9)
    x, y = (seen * (0.7 * reach / radius).clamp(max=1)[:, None]).unbind(1)
    for _ in range(MOST_ROUNDS):
        found_x, found_y, (xx, xy, yy) = _distorted(x, y, coefficients)
        miss_x, miss_y = wanted_x - found_x, wanted_y - found_y
        if not len(seen) or torch.maximum(miss_x.abs(), miss_y.abs()).max() < CLOSE_ENOUGH:
            break
        determinant = (xx * yy - xy * xy).clamp(min=1e-4)
        x = x + ((yy * miss_x - xy * miss_y) / determinant).clamp(-LONGEST_STEP, LONGEST_STEP)
        y = y + ((xx * miss_y - xy * miss_x) / determinant).clamp(-LONGEST_STEP, LONGEST_STEP)
        inward = (reach / torch.hypot(x, y).clamp(min=1e-9)).clamp(max=1)
        x, y = x * inward, y * inward
    return torch.stack([x, y], dim=1)


@lru_cache(maxsize=4096)
def reach_of(coefficients: tuple[float, ...], is_fisheye: bool) -> tuple[float, float]:
    """The radius at which the model begins to fold back on itself, before and after the distortion."""
    radii = torch.from_numpy(np.linspace(0, np.pi, 2000) if is_fisheye else np.geomspace(1e-2, 100, 2000))
    gain, slope = _gain(radii**2, radii.new_tensor([coefficients]))
    is_rising = (gain + 2 * radii**2 * slope > 0.05 * gain) & (gain > 0)
    last = max(0, int(is_rising.cumprod(0).sum()) - 1)
    return float(radii[last]), float(radii[last] * gain[last])
