"""Feature grids per level, and for each level a small decoder of its own features and all coarser ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from accel_train.recipes.scenes.hash_grid import HashGrid


class LevelsOfDetail(nn.Module):
    level: Tensor
    """The finest one that training has reached."""

    def __init__(
        self,
        resolutions: Sequence[int],
        channels: int,
        log2_rows: int,
        width: int,
        center: Sequence[float],
        radius: float,
    ) -> None:
        super().__init__()
        self.center, self.radius = center, radius
        self.grids = HashGrid(resolutions, channels, log2_rows)
        sizes = [3 + channels * (level + 1) for level in range(len(resolutions))]
        self.decoders = nn.ModuleList(nn.Sequential(nn.Linear(n, width), nn.ReLU(), nn.Linear(width, 1)) for n in sizes)
        self.register_buffer("level", torch.tensor(len(resolutions) - 1))

    def distances(self, points: Tensor, levels: Sequence[int]) -> Tensor:
        """(levels, N), for points and in units of the cube from -1 to 1."""
        with torch.autocast(points.device.type, enabled=False):  # half precision is coarser than a cell
            inputs = torch.cat([points, self.grids(points, max(levels) + 1)], dim=1)
            widths = {level: 3 + self.grids.channels * (level + 1) for level in levels}
            return torch.stack([self.decoders[level](inputs[:, :width])[:, 0] for level, width in widths.items()])

    def in_cube(self, points: Tensor, level: int | None = None) -> Tensor:
        return self.distances(points, [int(self.level) if level is None else level])[0]

    def forward(self, points: Tensor, level: int | None = None) -> Tensor:
        """Signed distances (N,) of points (N, 3), both in the mesh's own coordinates. Negative is inside."""
        return self.in_cube(((points - points.new_tensor(self.center)) / self.radius).float(), level) * self.radius
