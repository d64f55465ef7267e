"""The signed distance field, with derivatives by finite differences that reach as far as its finest cell."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.recipes.constants import beside
from accel_train.recipes.scenes.hash_grid import HashGrid

FEATURES = 15
FIRST_RADIUS = 0.6
TETRAHEDRON = torch.tensor([[1.0, -1, -1], [-1, -1, 1], [-1, 1, -1], [1, 1, 1]]) / 3**0.5


@dataclass(frozen=True)
class Probe:
    distances: Tensor  # (N,)
    features: Tensor  # (N, FEATURES + the grid's)
    gradients: Tensor  # (N, 3)
    laplacians: Tensor  # (N,)


class DistanceField(nn.Module):
    """In the cube from -1 to 1. It starts as a sphere."""

    levels: Tensor

    def __init__(self, grid: HashGrid, width: int) -> None:
        super().__init__()
        self.grid, self.encoded = grid, len(grid.resolutions) * grid.channels
        self.hidden, self.distance = nn.Linear(3 + self.encoded, width), nn.Linear(width, 1)
        self.appearance = nn.Linear(width, FEATURES)
        nn.init.normal_(self.distance.weight, std=0.01), nn.init.zeros_(self.distance.bias)
        self.register_buffer("levels", torch.tensor(len(grid.resolutions)))
        self._levels_on_host: int | None = None
        self.register_load_state_dict_post_hook(DistanceField.forget_levels)

    def set_levels(self, count: int) -> None:
        self.levels.fill_(count)
        self._levels_on_host = count

    @property
    def level_count(self) -> int:
        """`levels`, without a wait for the device."""
        self._levels_on_host = self._levels_on_host or int(self.levels)
        return self._levels_on_host

    def forget_levels(self, _: Any) -> None:
        self._levels_on_host = None

    def _decode(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.autocast(points.device.type, enabled=False):  # differences of half floats would be noise
            encoded = self.grid(points, self.level_count)
            hidden = F.relu(self.hidden(torch.cat([points, encoded], dim=1)))
            return points.norm(dim=1) - FIRST_RADIUS + self.distance(hidden)[:, 0], hidden, encoded

    def forward(self, points: Tensor) -> Tensor:
        return self._decode(points)[0]

    def probe(self, points: Tensor) -> Probe:
        """Four taps around each point. Through them, a normal's gradient reaches the neighbouring cells too."""
        reach, taps = 2 / self.grid.resolutions[self.level_count - 1], beside(points, TETRAHEDRON)
        distances, hidden, encoded = self._decode(points)
        around = self((points[:, None] + reach * taps).flatten(0, 1)).view(len(points), 4)
        gradients = (around[..., None] * taps).sum(1) * (3 / (4 * reach))
        features = torch.cat([self.appearance(hidden).float(), encoded], dim=1)
        return Probe(distances, features, gradients, (around.mean(1) - distances) * (6 / reach**2))
