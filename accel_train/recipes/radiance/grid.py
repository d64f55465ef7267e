"""A voxel grid that stores values only at the corners of the cells that are in use."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.recipes.constants import beside
from accel_train.recipes.scenes.interpolation import CORNERS, blend, corner_weights

EMPTY, NEAR_USED = -2, -1
NEAR_CELLS = 2


@dataclass(frozen=True)
class Lookup:
    """Follows from the list of cells, and is too large to be worth storing."""

    resolution: int
    cell_at: Tensor  # (R³,): the cell's number, or NEAR_USED within NEAR_CELLS of a used one, or EMPTY
    corner_rows: Tensor  # (cells, 8)
    vertices: Tensor  # (rows,): each row's place in the (R + 1)³ lattice


def flat_index(coordinates: Tensor, size: int) -> Tensor:
    x, y, z = coordinates.unbind(-1)
    return (x * size + y) * size + z


def coordinates_of(index: Tensor, size: int) -> Tensor:
    return torch.stack([index // (size * size), index // size % size, index % size], dim=-1)


def dilated(mask: Tensor, reach: int) -> Tensor:
    for axis in [0, 1, 2] * reach:
        grown, length = mask.clone(), mask.shape[axis] - 1
        grown.narrow(axis, 1, length).logical_or_(mask.narrow(axis, 0, length))
        grown.narrow(axis, 0, length).logical_or_(mask.narrow(axis, 1, length))
        mask = grown
    return mask


def _mask_of(cells: Tensor, size: int) -> Tensor:
    mask = torch.zeros(size**3, dtype=torch.bool, device=cells.device)
    return mask.index_fill_(0, cells.long(), True).view((size,) * 3)


def _build_lookup(cells: Tensor, size: int) -> Lookup:
    cell_at = torch.where(dilated(_mask_of(cells, size), NEAR_CELLS), NEAR_USED, EMPTY).int().flatten()
    cell_at[cells.long()] = torch.arange(len(cells), dtype=torch.int32, device=cells.device)
    corners = flat_index(coordinates_of(cells, size), size + 1)[:, None] + flat_index(CORNERS.to(cells), size + 1)
    is_vertex = _mask_of(corners.flatten(), size + 1).flatten()
    row_at = is_vertex.cumsum(0, dtype=torch.int32) - 1
    return Lookup(size, cell_at, row_at[corners], is_vertex.nonzero()[:, 0])


class SparseGrid(nn.Module):
    """Spans the cube from -1 to 1. Its whole structure is in its `state_dict`."""

    cells: Tensor
    resolution: Tensor

    def __init__(self, is_used: Tensor, log_density: float, channels: int) -> None:
        super().__init__()
        self.register_buffer("resolution", torch.tensor(len(is_used)))
        self.register_buffer("cells", is_used.flatten().nonzero()[:, 0].int())
        self._lookup: Lookup | None = None
        self.register_load_state_dict_post_hook(_forget_lookup)
        rows = len(self.lookup.vertices)
        self.log_density = nn.Parameter(torch.full((rows, 1), log_density))
        self.features = nn.Parameter(torch.zeros(rows, channels))

    @property
    def lookup(self) -> Lookup:
        if self._lookup is None or self._lookup.cell_at.device != self.cells.device:
            self._lookup = _build_lookup(self.cells, int(self.resolution))
        return self._lookup

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's entry of `cell_at`, and its position in units of cells."""
        size = self.lookup.resolution
        positions = (points * (size / 2) + size / 2).clamp_(0, size - 1e-3)
        return self.lookup.cell_at.index_select(0, flat_index(positions.int(), size).flatten()), positions

    @torch.no_grad()
    def rebuild(self, keep: Tensor, subdivide: bool) -> None:
        """Keep these cells and their neighbours, each split in eight if asked. The field in them stays as it is."""
        old, factor = self.lookup, 2 if subdivide else 1
        mask = dilated(_mask_of(self.cells[keep], old.resolution), 1) & _mask_of(self.cells, old.resolution)
        for axis in range(3):
            mask = mask.repeat_interleave(factor, dim=axis)
        cells = mask.flatten().nonzero()[:, 0].int()
        new = _build_lookup(cells, len(mask))
        # Each new vertex takes its value from an old cell that it lies in: any will do, since they agree on faces.
        owner = torch.zeros(len(new.vertices), dtype=torch.int32, device=cells.device)
        for corner in range(8):
            owner[new.corner_rows[:, corner].long()] = cells
        parents = coordinates_of(owner, new.resolution) // factor
        weights = corner_weights(coordinates_of(new.vertices, new.resolution + 1) / factor - parents)
        rows = old.corner_rows[old.cell_at[flat_index(parents, old.resolution)]]
        for name in ("log_density", "features"):
            table = getattr(self, name)
            setattr(self, name, nn.Parameter(blend(table, rows, weights), table.requires_grad))
        self.cells, self.resolution, self._lookup = cells, self.resolution * factor, new

    def roughness(self, count: int) -> tuple[Tensor, Tensor]:
        """Mean squared steps of density and of features along the edges of `count` random cells."""
        rows = self.lookup.corner_rows[torch.randint(len(self.cells), (count,), device=self.cells.device)]
        edges = torch.stack([rows[:, :1].expand(-1, 3).flatten(), rows[:, beside(rows, [1, 2, 4])].flatten()], dim=1)
        signs = beside(rows, [1.0, -1.0]).repeat(len(edges), 1)
        steps = blend(self.log_density, edges, signs), blend(self.features, edges, signs)
        return F.smooth_l1_loss(steps[0], torch.zeros_like(steps[0])), steps[1].square().mean()


def _forget_lookup(grid: Any, _: Any) -> None:
    grid._lookup = None
