"""The background model of real photos: a coarse radiance field of everything outside the cube."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.recipes.constants import beside
from accel_train.recipes.scenes import volume
from accel_train.recipes.scenes.hash_grid import HashGrid

IN_FRONT, BEHIND = 8, 24
GAIN = 20  # its values are logits, which must move further in a step than a network's weights do
NEAREST = 0.4  # of the way from a camera to the cube


class Surroundings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.grid = HashGrid([20, 78], channels=4, log2_rows=19)

    def forward(
        self, origins: Tensor, directions: Tensor, near: Tensor, far: Tensor, rgb: Tensor, opacity: Tensor
    ) -> Tensor:
        """The colours of rays whose part within the cube gave `rgb` and `opacity`."""
        count, total, device = len(origins), IN_FRONT + BEHIND, origins.device
        nearest = (-(origins * directions).sum(1)).clamp(min=0)
        near, far = (torch.where(far > near, end, nearest)[:, None] for end in (near, far))
        shift = torch.rand(count, 1, device=device) if self.training else 0.5
        front = near * (NEAREST + (1 - NEAREST) * (torch.arange(IN_FRONT, device=device) + shift) / IN_FRONT)
        way = (torch.arange(BEHIND, device=device) + shift) / (BEHIND + 0.5)
        depths = torch.cat([front, far + 2 * way / (1 - way)], dim=1)  # even steps in inverse distance
        points = volume.contract((origins[:, None] + depths[..., None] * directions[:, None]).flatten(0, 1) / 2) / 2
        values = GAIN * self.grid(points).view(count, total, -1, 4).sum(2)

        # It starts clear in front and hazy behind, and each ray ends on its last sample.
        optical_depths = F.softplus(values[..., 3] + beside(values, [-8.0] * IN_FRONT + [-3.0] * BEHIND))
        optical_depths = F.pad(optical_depths[:, :-1], (0, 1), value=20.0)
        rays = torch.arange(count, device=device).repeat_interleave(total)
        weights = volume.sample_weights(optical_depths.flatten(), rays, count).view(count, total, 1)
        in_front, behind = (
            part.sum(1) for part in (weights * values[..., :3].sigmoid()).split([IN_FRONT, BEHIND], dim=1)
        )
        return in_front + (1 - weights[:, :IN_FRONT].sum(1)) * rgb + (1 - opacity) * behind
