"""The built-in recordings."""

import math

import torch
import torch.nn.functional as F

from accel_train.recipes.multiview.geometry import pixel_rays
from accel_train.recipes.multiview.recordings import Recording
from accel_train.recipes.rotations import from_axis_angle


def made_up_room(seed: int, size: tuple[int, int], frames: int = 320) -> Recording:
    """A walk, twice around and looking from side to side, in a box with patterned walls and some balls."""
    chance = torch.Generator().manual_seed(seed)
    half = torch.tensor([2.5, 1.3, 2.0]) + torch.rand(3, generator=chance) * 0.5
    balls = F.normalize(torch.randn(14, 3, generator=chance) * torch.tensor([1, 0.3, 1]), dim=1) * half * 0.8
    waves = torch.randn(3, 6, generator=chance) * torch.tensor([0.7] * 3 + [4] * 3)
    phases = torch.rand(6, generator=chance) * 6
    turn = torch.linspace(0, 4 * math.pi, frames)
    poses = torch.eye(4).repeat(frames, 1, 1)
    nod = from_axis_angle(0.2 * (2.3 * turn).sin()[:, None] * torch.eye(3)[0])
    poses[:, :3, :3] = from_axis_angle(turn.sin()[:, None] * torch.eye(3)[1]) @ nod
    poses[:, :3, 3] = torch.stack([0.8 * (turn + 2).sin(), 0.2 * (1.3 * turn).sin(), 0.6 * (turn + 2).cos()], dim=1)
    intrinsics = torch.tensor([0.9, 0.9 * size[0] / size[1], 0.5, 0.5])
    rgb, depths, local = [], [], pixel_rays(intrinsics, size[1], size[0])
    for pose in poses:
        rays, origin = local @ pose[:3, :3].T, pose[:3, 3]
        walls = ((half - origin * rays.sign()) / rays.abs().clamp(min=1e-9)).amin(-1)
        along, squared = rays @ (balls - origin).T, rays.square().sum(-1, keepdim=True)
        hits = (along - (along**2 - squared * ((balls - origin).square().sum(1) - 0.4**2)).sqrt()) / squared
        depth = torch.minimum(walls, hits.where(hits > 0, math.inf).amin(-1))
        pattern = ((origin + depth[..., None] * rays) @ waves + phases).sin()
        light = torch.where(depth < walls, 0.6, 1)[..., None]
        shade = (0.5 + 0.3 * pattern[..., :3] + 0.15 * pattern[..., 3:].sign()) * light
        rgb.append((255 * shade).byte().permute(2, 0, 1))
        depths.append(depth.half())
    return Recording(torch.stack(rgb), torch.stack(depths), poses, intrinsics)
