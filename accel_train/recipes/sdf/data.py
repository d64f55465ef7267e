"""Points around a mesh that fits the cube from -1 to 1, with their signed distances."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from accel_train.recipes.meshes.solid import Solid

MARGIN = 1.1  # of the field's cube over the mesh's bounding cube
SPREADS = (0.001, 0.004, 0.015, 0.06)  # from on the surface to near it; a fifth of the points is anywhere


class NearPoints:
    def __init__(self, solid: Solid, count: int) -> None:
        self.solid, self.count = solid, count

    def __len__(self) -> int:
        return self.count

    def set_epoch(self, epoch: int) -> None:
        # Even those on the surface are moved a little and then measured: a face may lie inside another part.
        spreads = torch.tensor(SPREADS).repeat_interleave(self.count // (len(SPREADS) + 1))[:, None]
        near = self.solid.surface_points(len(spreads)).float() + spreads * torch.randn(len(spreads), 3)
        self.points = torch.cat([near, torch.rand(self.count - len(near), 3) * 2 - 1]).clamp(-1, 1)
        self.distances = self.solid.signed_distance(self.points)

    def __getitems__(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = torch.tensor(indices)
        return self.points.index_select(0, rows), self.distances.index_select(0, rows)


def uniform_blocks(solid: Solid) -> TensorDataset:
    """Uniform in the mesh's bounding cube, and whether they are inside."""
    points = (torch.rand(16, 2**14, 3) * 2 - 1) / MARGIN
    return TensorDataset(points, solid.contains(points.flatten(0, 1)).view(points.shape[:2]))
