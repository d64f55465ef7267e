"""A conditional diffusion model of joint rotations and root velocity, convolutional in time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train.recipes.motion.sensors import READING_WIDTH, Sensors, distances_in, sensor_distances
from accel_train.recipes.motion.skeleton import Skeleton
from accel_train.recipes.rotations import from_6d, to_6d

POSE_SPREAD = 0.3  # about that of a rotation's entries around their mean, so that the noise suits them
GUIDING_FRAMES = 7


@dataclass(frozen=True)
class Use:
    """How the model is applied to a recording: the task's settings of the same names."""

    sensors: Sensors
    sampling_steps: int
    smoothing: float
    guidance: float


class Block(nn.Module):
    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.reach, self.norm, self.level = reach, nn.LayerNorm(width), nn.Linear(8, width)
        self.mix, self.back = nn.Linear(3 * width, width), nn.Linear(width, width)
        nn.init.zeros_(self.back.weight)

    def forward(self, x: Tensor, level: Tensor) -> Tensor:  # (B, T, width), (B, 1, 8)
        padded, frames = F.pad(self.norm(x), (0, 0, self.reach, self.reach)), x.shape[1]
        neighbours = torch.cat([padded[:, n * self.reach : n * self.reach + frames] for n in range(3)], dim=2)
        return x + self.back(F.gelu(self.mix(neighbours) + self.level(level)))


class Poser(nn.Module):
    """A state is (B, T, 6 J + 3): each joint's rotation and the root's velocity, in the pelvis sensor's frame."""

    mean_pose: Tensor
    use: Use

    def __init__(self, skeleton: Skeleton, mean_pose: Sequence[Sequence[float]], width: int, layers: int) -> None:
        super().__init__()
        self.skeleton, self.state_width = skeleton, 6 * len(skeleton.names) + 3
        self.register_buffer("mean_pose", torch.tensor(mean_pose))
        self.encoder = nn.Sequential(nn.Linear(READING_WIDTH, width), nn.GELU(), nn.Linear(width, width))
        self.embed, self.head = nn.Linear(self.state_width, width), nn.Linear(width, self.state_width)
        self.blocks = nn.ModuleList(Block(width, reach=2 ** (layer % 4)) for layer in range(layers))
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.embed.weight)

    def to_state(self, rotations: Tensor, velocity: Tensor) -> Tensor:
        return torch.cat([((to_6d(rotations) - self.mean_pose) / POSE_SPREAD).flatten(-2), velocity], dim=-1)

    def from_state(self, state: Tensor) -> tuple[Tensor, Tensor]:
        return from_6d(state[..., :-3].unflatten(-1, (-1, 6)) * POSE_SPREAD + self.mean_pose), state[..., -3:]

    def forward(self, noisy: Tensor, angles: Tensor, readings: Tensor) -> Tensor:
        """The clean state, from `cos(angle) * state + sin(angle) * noise`. `angles` is (B, 1, 1)."""
        waves = angles * torch.arange(1, 5, device=angles.device)
        level = torch.cat([waves.sin(), waves.cos()], dim=2)
        # Scaled by the share of signal in it, so that pure noise does not disturb the first guess.
        x = self.encoder(readings) + self.embed(noisy * angles.cos())
        for block in self.blocks:
            x = block(x, level)
        return self.head(x).float()

    @torch.no_grad()
    def sample(self, readings: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """DDIM, for readings (B, T, READING_WIDTH) of any length: rotations and root velocity."""
        chance = torch.Generator().manual_seed(0)  # so that a recording has one prediction
        noisy = torch.randn(*readings.shape[:2], self.state_width, generator=chance).to(readings.device)
        angles = [math.pi / 2 * (1 - step / steps / 2) for step in range(steps)]  # the last half of the way in one step
        for angle, following in zip(angles, [*angles[1:], 0.0], strict=True):
            clean = self(noisy, noisy.new_full((len(noisy), 1, 1), angle), readings)
            if self.use.guidance and self.use.sensors.uwb:
                clean = self._guided(clean, readings)
            noise = (noisy - math.cos(angle) * clean) / math.sin(angle)
            noisy = math.cos(following) * clean + math.sin(following) * noise
        return self.from_state(noisy)

    def _guided(self, state: Tensor, readings: Tensor) -> Tensor:
        """A step down the slope of the squared gaps between the pose's own distances and the measured ones."""
        measured = distances_in(readings, self.skeleton, self.use.sensors)
        with torch.enable_grad():
            state = state.detach().requires_grad_()
            own = sensor_distances(self.skeleton.positions(self.from_state(state)[0]), self.skeleton)
            # Over a few frames, or the measurements' noise would shake the body.
            gaps = F.avg_pool1d(((own - measured) * (measured > 0)).detach().mT, GUIDING_FRAMES, 1, GUIDING_FRAMES // 2)
            [slope] = torch.autograd.grad(own, state, gaps.mT)
        return state.detach() - self.use.guidance * slope / (POSE_SPREAD * self.skeleton.height) ** 2
