"""The built-in scene: a few analytic shapes, rendered by sphere tracing."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.scenes.cameras import Camera, look_at
from accel_train.recipes.scenes.views import Scene, View

COLORS = ((0.90, 0.30, 0.20), (0.20, 0.50, 0.90), (0.95, 0.75, 0.20), (0.75, 0.75, 0.72))
SIZE, SUPERSAMPLING, DISTANCE, EXTENT = 96, 2, 3.2, 1.15
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def part_distances(points: Tensor) -> Tensor:
    """Signed distances (N, 4) to a ball, a rounded box, a standing ring and the plate under them."""
    x, y, z = points.unbind(1)
    ball = (points - points.new_tensor([0.42, -0.3, -0.03])).norm(dim=1) - 0.32
    outside = (points - points.new_tensor([-0.42, -0.25, -0.1])).abs() - 0.2
    box = outside.clamp(min=0).norm(dim=1) + outside.amax(1).clamp(max=0) - 0.05
    ring = torch.hypot(torch.hypot(x, z - 0.15) - 0.4, y - 0.4) - 0.11
    plate = torch.hypot((torch.hypot(x, y) - 0.9).clamp(min=0), z + 0.42) - 0.08
    return torch.stack([ball, box, ring, plate], dim=1)


def signed_distance(points: Tensor) -> Tensor:
    return part_distances(points).amin(1)


def render(camera: Camera) -> Tensor:
    origins, directions = camera.resized(camera.width * SUPERSAMPLING, camera.height * SUPERSAMPLING).rays()
    depth = torch.full((len(origins),), DISTANCE - EXTENT)
    active = torch.arange(len(origins))
    for _ in range(48):
        distance = signed_distance(origins[active] + depth[active, None] * directions[active])
        depth[active] += distance
        active = active[(distance > 1e-3) & (depth[active] < DISTANCE + EXTENT)]
    is_hit = depth < DISTANCE + EXTENT
    points, directions = (origins + depth[:, None] * directions)[is_hit], directions[is_hit]
    slopes = [signed_distance(points + step) - signed_distance(points - step) for step in torch.eye(3) * 1e-3]
    normals, light = F.normalize(torch.stack(slopes, dim=1), dim=1), F.normalize(torch.tensor([0.4, -0.5, 0.8]), dim=0)
    checks = 0.65 + 0.35 * (points * 4 + 0.5).floor().sum(1, keepdim=True).remainder(2)
    diffuse = 0.45 + 0.55 * (normals @ light).clamp(min=0)[:, None]
    shine = 0.25 * (normals * F.normalize(light - directions, dim=1)).sum(1, keepdim=True).clamp(min=0) ** 20
    rgba = torch.zeros(len(origins), 4)
    rgba[is_hit] = F.pad(
        torch.tensor(COLORS)[part_distances(points).argmin(1)] * checks * diffuse + shine, (0, 1), value=1
    )
    rgba = rgba.view(camera.height, SUPERSAMPLING, camera.width, SUPERSAMPLING, 4).mean((1, 3))
    rgba[..., :3] /= rgba[..., 3:].clamp(min=1e-6)
    return (rgba.clamp(0, 1) * 255).round().byte()


def built_in_scene(downscale: float = 1) -> Scene:
    views, count, size = [], 48, max(1, round(SIZE / downscale))
    for number in range(count):
        height, azimuth = -0.9 + 1.8 * (number + 0.5) / count, number * GOLDEN_ANGLE
        ring = math.sqrt(1 - height**2)
        position = DISTANCE * torch.tensor([ring * math.cos(azimuth), ring * math.sin(azimuth), height])
        camera = look_at(position, torch.zeros(3), torch.tensor([0.0, 0.0, 1.0]), size, size, fov_x=0.72)
        views.append(View(camera, render(camera), name=f"{number:02d}.png"))
    held_out = views[-4::-6]
    return Scene(
        [view for view in views if not any(view is other for other in held_out)], held_out[::2], held_out[1::2]
    )
