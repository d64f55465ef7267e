"""A camera path around a scene, near where its photos were taken."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from accel_train import Viewpoint
from accel_train.recipes.scenes.cameras import Camera, look_at


@dataclass(frozen=True)
class Orbit:
    center: Sequence[float]
    up: Sequence[float]
    start: Sequence[float]
    """From the centre to the first camera."""
    sweep: float
    """Radians. Less than a full turn where the photos cover only one side; the path then swings back and forth."""
    fov_x: float
    aspect: float

    def camera(self, turn: float, size: int = 200) -> Camera:
        """`turn` goes from 0 to 1, and `size` is the image's longer side."""
        center, up, start = (torch.tensor(vector) for vector in (self.center, self.up, self.start))
        angle = 2 * math.pi * turn if self.sweep >= 2 * math.pi else self.sweep / 2 * math.sin(2 * math.pi * turn)
        rise = up * (start @ up)
        offset = rise + (start - rise) * math.cos(angle) + torch.linalg.cross(up, start) * math.sin(angle)
        width, height = round(size * min(1, self.aspect)), round(size * min(1, 1 / self.aspect))
        return look_at(center + offset, center, up, max(1, width), max(1, height), self.fov_x)

    def viewpoints(self, count: int = 72) -> list[Viewpoint]:
        """Once round, ending where they start."""
        cameras = [self.camera(number / count, size=640) for number in range(count + 1)]
        fov_y, distance = 2 * math.atan(cameras[0].height / 2 / cameras[0].fy), math.hypot(*self.start)
        return [Viewpoint(c.T_world_camera, c.width, c.height, fov_y, distance) for c in cameras]


def find_orbit(cameras: Sequence[Camera], center: Sequence[float]) -> Orbit:
    poses = torch.stack([camera.T_world_camera for camera in cameras])
    # People hold a camera level, but tilt it at will: of the cameras' own up, what is square to their right axes.
    rights = poses[:, :3, 0]
    up = torch.linalg.solve(rights.T @ rights / len(poses) + 0.01 * torch.eye(3), -0.01 * poses[:, :3, 1].mean(0))
    up = F.normalize(up if up.norm() > 1e-3 else -poses[0, :3, 1], dim=0)
    offsets = poses[:, :3, 3] - torch.tensor(center)
    level = offsets - (offsets @ up)[:, None] * up
    east = F.normalize(level[level.norm(dim=1).argmax()], dim=0)
    north = torch.linalg.cross(up, east)
    azimuths = torch.atan2(level @ north, level @ east).sort().values
    gap, before_gap = azimuths.diff(append=azimuths[:1] + 2 * math.pi).max(0)
    middle = azimuths[before_gap] + gap / 2 + math.pi
    distance, elevation = offsets.norm(dim=1).median(), torch.atan2(offsets @ up, level.norm(dim=1)).median()
    start = distance * (elevation.cos() * (east * middle.cos() + north * middle.sin()) + elevation.sin() * up)
    sweep = 2 * math.pi if gap < 2 * math.pi / 3 else 0.8 * (2 * math.pi - float(gap))
    first = cameras[0]
    fov_x = 2 * math.atan(first.width / 2 / first.fx)
    return Orbit(center, up.tolist(), start.tolist(), sweep, fov_x, first.width / first.height)
