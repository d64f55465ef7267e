"""Volume rendering of packed samples: each ray has its own number of them, and they lie in order, ray after ray."""

import torch
from torch import Tensor

MOST_SAMPLES_PER_RAY = 4096


def sum_before(values: Tensor, rays: Tensor, ray_count: int) -> Tensor:
    """For each sample, the sum over the earlier samples of its ray."""
    if values.device.type != "cpu":
        return sum_before_by_doubling(values, rays)
    before = values.double().cumsum(0) - values  # in float64: the sum runs on through all rays
    counts = torch.bincount(rays, minlength=ray_count)
    firsts = (counts.cumsum(0) - counts).index_select(0, rays)
    return (before - before.index_select(0, firsts)).to(values.dtype)


def sum_before_by_doubling(values: Tensor, rays: Tensor) -> Tensor:
    """Without `cumsum`, which has no deterministic form on CUDA, and without float64, which MPS lacks."""
    sums, reach = values, 1
    while reach < min(len(values), MOST_SAMPLES_PER_RAY):  # asking whether any ray is longer would wait for the device
        is_same_ray = rays[reach:] == rays[:-reach]
        sums = torch.cat([sums[:reach], sums[reach:] + sums[:-reach] * is_same_ray])
        reach *= 2
    return sums - values


def sample_weights(optical_depths: Tensor, rays: Tensor, ray_count: int) -> Tensor:
    """The share of its ray's light that each sample gives."""
    return torch.exp(-sum_before(optical_depths, rays, ray_count)) * -torch.expm1(-optical_depths)


def sum_by_ray(values: Tensor, rays: Tensor, ray_count: int) -> Tensor:
    return values.new_zeros(ray_count, *values.shape[1:]).index_add(0, rays, values)


def distortion(weights: Tensor, positions: Tensor, rays: Tensor, ray_count: int) -> Tensor:
    """Mip-NeRF 360's measure of how far each ray's weights are spread along it, summed over the rays."""
    earlier, moment = sum_before(weights, rays, ray_count), sum_before(weights * positions, rays, ray_count)
    return 2 * (weights * (positions * earlier - moment)).sum()


def contract(points: Tensor) -> Tensor:
    """All of space into the ball of radius 2. The unit ball stays as it is."""
    radius = points.norm(dim=-1, keepdim=True).clamp(min=1)
    return points * ((2 - 1 / radius) / radius)


def box_span(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Where rays enter and leave the cube from -1 to 1. For a ray that misses, the two are equal."""
    inverse = 1 / torch.where(directions.abs() < 1e-9, 1e-9, directions)
    first, second = (-1 - origins) * inverse, (1 - origins) * inverse
    near = torch.minimum(first, second).amax(1).clamp(min=0)
    return near, torch.maximum(torch.maximum(first, second).amin(1), near)
