"""Features on grids of several resolutions. A grid with more corners than its table has rows is hashed into it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from accel_train.recipes.scenes.interpolation import blend, corner_weights

PRIMES = (73856093, 19349663, 83492791)  # Teschner et al.'s


def geometric_resolutions(coarsest: int, finest: int, levels: int) -> list[int]:
    return [round(coarsest * (finest / coarsest) ** (level / max(1, levels - 1))) for level in range(levels)]


class HashGrid(nn.Module):
    """Spans the cube from -1 to 1. Each level is a parameter of its own, so one that is off costs nothing."""

    def __init__(self, resolutions: Sequence[int], channels: int, log2_rows: int) -> None:
        super().__init__()
        self.resolutions, self.channels = list(resolutions), channels
        rows = [min((cells + 1) ** 3, 2**log2_rows) for cells in resolutions]
        self.tables = nn.ParameterList(torch.empty(count, channels).uniform_(-1e-4, 1e-4) for count in rows)

    def forward(self, points: Tensor, levels: int | None = None) -> Tensor:
        """(N, all levels × channels). Those beyond the first `levels` are 0."""
        axes = (points.float().T.contiguous() / 2 + 0.5).clamp(0, 1 - 1e-6)
        features = [
            self._level(axes, cells, table)
            for cells, table in list(zip(self.resolutions, self.tables, strict=True))[:levels]
        ]
        return torch.cat(
            [*features, axes.new_zeros(len(points), (len(self.tables) - len(features)) * self.channels)], 1
        )

    @staticmethod
    def _level(axes: Tensor, cells: int, table: Tensor) -> Tensor:
        positions = axes * cells
        corners, is_dense = positions.int(), len(table) == (cells + 1) ** 3
        # Only the low bits of a hash are kept, so its int32 products may wrap.
        strides = ((cells + 1) ** 2, cells + 1, 1) if is_dense else PRIMES
        x, y, z = (torch.stack([corner, corner + 1]) * stride for corner, stride in zip(corners, strides, strict=True))
        x, y = x[:, None, None], y[:, None]
        rows = x + y + z if is_dense else (x ^ y ^ z) & (len(table) - 1)
        return blend(table, rows.view(8, -1).T.contiguous(), corner_weights((positions - corners).T))
