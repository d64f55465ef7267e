"""A field as sphere tracing sees it, and a slice through it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import Image, Media
from accel_train.recipes.meshes.extraction import Field
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.scenes.quality import depth_map
from accel_train.recipes.scenes.volume import box_span

SIZE, ROUNDS, CLOSE = 256, 96, 1e-3
CLAY = (0.9, 0.78, 0.66)


def sphere_trace(field: Field, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Each ray's depth, and whether it hit."""
    depth, far = box_span(origins, directions)
    active = (depth < far).nonzero()[:, 0]
    for _ in range(ROUNDS):
        if not len(active):
            break
        distance = field(origins[active] + depth[active, None] * directions[active])
        depth[active] += 0.9 * distance  # a learnt distance may be a little too long
        active = active[(distance.abs() > CLOSE) & (depth[active] < far[active])]
    return depth, depth < far


def orbit_of(is_y_up: bool) -> Orbit:
    start, up = ([1.6, 1.1, 3.2], [0.0, 1, 0]) if is_y_up else ([1.2, -2.8, 2.0], [0.0, 0, 1])
    return Orbit([0.0, 0, 0], up, start, sweep=2 * math.pi, fov_x=0.62, aspect=1)


def trace_image(field: Field, camera: Camera, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Depth (H, W), unit normals (H, W, 3), and 1 where a ray has hit (H, W)."""
    origins, directions = (values.to(device) for values in camera.rays())
    depth, is_hit = sphere_trace(field, origins, directions)
    points, shape = origins + depth[:, None] * directions, (camera.height, camera.width)
    slopes = [field(points + step) - field(points - step) for step in torch.eye(3, device=device) * 2e-3]
    normals = F.normalize(torch.stack(slopes, dim=1), dim=1)
    return depth.view(shape), normals.view(*shape, 3), is_hit.float().view(shape)


def view_layers(field: Field, camera: Camera, device: torch.device) -> dict[str, Tensor]:
    depth, normals, hit = trace_image(field, camera, device)
    light = (normals @ -camera.T_world_camera[:3, 2].to(device)).clamp(min=0)[..., None]  # from the camera
    clay = torch.lerp(torch.ones_like(normals), (0.25 + 0.7 * light) * normals.new_tensor(CLAY), hit[..., None])
    layers = {"colour": clay, "depth": depth_map(depth, hit), "normals": (normals + 1) / 2 * hit[..., None]}
    return {name: layer.permute(2, 0, 1) for name, layer in layers.items()}


def draw_field(field: Field, device: torch.device, is_y_up: bool) -> dict[str, Media]:
    depth, normals, hit = trace_image(field, orbit_of(is_y_up).camera(0, SIZE), device)

    ticks = torch.linspace(-1, 1, SIZE, device=device)
    down, right = torch.cartesian_prod(ticks, ticks).unbind(1)
    cut = field(torch.stack([right, -down, torch.zeros_like(down)], dim=1)).view(SIZE, SIZE, 1)
    rings = torch.where(cut < 0, cut.new_tensor([0.3, 0.55, 0.95]), cut.new_tensor([0.95, 0.65, 0.3]))
    rings = rings * (0.85 + 0.15 * (cut * 80).cos()) * (cut.abs() * 150).clamp(max=1)

    panels = [
        depth_map(depth, hit),
        (normals + 1) / 2 * hit[..., None],
        hit[..., None].expand(-1, -1, 3),
        rings,
    ]
    return {"depth-normals-hit-slice": Image(torch.cat(panels, dim=1).permute(2, 0, 1))}
