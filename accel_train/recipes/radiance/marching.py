"""Samples along rays, only where the grid has cells: a coarse pass finds the stretches, and a fine one fills them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from accel_train.recipes.radiance.grid import EMPTY, NEAR_CELLS, SparseGrid
from accel_train.recipes.scenes.volume import box_span, contract

STRETCH_CELLS = 2 * NEAR_CELLS  # so that a stretch which touches a used cell has its middle near one
SAMPLES_PER_STRETCH = 6
NEAR = 0.15  # nothing is closer to a camera than this share of its distance from the centre
FAR = 0.99  # of the way to infinity, in contracted space


@dataclass(frozen=True)
class Samples:
    rays: Tensor  # (S,), ascending
    cells: Tensor  # (S,)
    fractions: Tensor  # (S, 3), within the cell
    marks: Tensor  # (S,), the way along the path, in the grid's units

    def select(self, chosen: Tensor) -> "Samples":
        return Samples(
            *(values.index_select(0, chosen) for values in (self.rays, self.cells, self.fractions, self.marks))
        )


class Paths:
    """Rays as the grid sees them. Even steps of a path's mark are about even steps through the grid."""

    def __init__(self, origins: Tensor, directions: Tensor, is_bounded: bool) -> None:
        self.origins, self.directions, self.is_bounded = origins, directions, is_bounded
        if is_bounded:
            self.first, self.last = box_span(origins, directions)
            return
        # The grid holds contracted space at half scale. Marks count from each ray's nearest approach to the centre.
        self.nearest = -(origins * directions).sum(1)
        self.pace = (origins + self.nearest[:, None] * directions).norm(dim=1).clamp(min=1)
        start = (NEAR * origins.norm(dim=1) - self.nearest) / self.pace
        self.first = contract(start[:, None])[:, 0] / 2
        self.last = torch.full_like(self.first, FAR)

    def distances(self, rays: Tensor, marks: Tensor) -> Tensor:
        """(N, K), for the marks (N, K) on `rays` (N,)."""
        if self.is_bounded:
            return marks
        way = 2 * marks.clamp(max=FAR)
        expanded = torch.where(way.abs() <= 1, way, way.sign() / (2 - way.abs()))
        return self.nearest[rays, None] + self.pace[rays, None] * expanded

    def points(self, rays: Tensor, marks: Tensor) -> Tensor:
        """(N, K, 3), laid out axis by axis in memory: a last dimension of 3 would defeat vector instructions."""
        origins, directions = (
            values.index_select(0, rays).T.contiguous()[..., None] for values in (self.origins, self.directions)
        )
        points = torch.addcmul(origins, directions, self.distances(rays, marks))
        if not self.is_bounded:
            radius = points.square().sum(0).sqrt().clamp(min=1)
            points = points * ((1 - 0.5 / radius) / radius)
        return points.permute(1, 2, 0)


def step_length(grid: SparseGrid) -> float:
    return STRETCH_CELLS * 2 / grid.lookup.resolution / SAMPLES_PER_STRETCH


@torch.no_grad()
def march(grid: SparseGrid, paths: Paths, jitter: bool) -> Samples:
    device, step = paths.first.device, step_length(grid)
    stretch = step * SAMPLES_PER_STRETCH
    first = paths.first + step * (torch.rand_like(paths.first) - 0.5) if jitter else paths.first
    hitting = (
        (paths.last > paths.first).nonzero()[:, 0] if paths.is_bounded else torch.arange(len(first), device=device)
    )
    count = int((paths.last - paths.first).max() / stretch) + 1
    starts = first[hitting, None] + stretch * torch.arange(count, device=device)
    states, _ = grid.locate(paths.points(hitting, starts + stretch / 2))
    chosen = ((states != EMPTY) & (starts < paths.last[hitting, None]).flatten()).nonzero()[:, 0]

    rays = hitting.index_select(0, chosen // count)
    marks = starts.flatten()[chosen, None] + step * (torch.arange(SAMPLES_PER_STRETCH, device=device) + 0.5)
    cells, positions = grid.locate(paths.points(rays, marks))
    chosen = ((cells >= 0) & (marks < paths.last[rays, None]).flatten()).nonzero()[:, 0]
    fractions = torch.stack([axis.flatten().index_select(0, chosen) for axis in positions.unbind(2)]).frac().T
    return Samples(
        rays.index_select(0, chosen // SAMPLES_PER_STRETCH),
        cells.index_select(0, chosen),
        fractions,
        marks.flatten().index_select(0, chosen),
    )
