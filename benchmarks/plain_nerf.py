"""A plain MLP NeRF, at a size that two cores can train, to hold the `radiance` recipe against."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from accel_train.recipes.scenes.bounds import Bounds
from accel_train.recipes.scenes.rendering import Rendering, render_image
from accel_train.recipes.scenes.task import SceneTask
from accel_train.recipes.scenes.views import composite
from accel_train.recipes.scenes.volume import box_span

WIDTH, SAMPLES, PLACE_OCTAVES, VIEW_OCTAVES = 128, 64, 8, 4


def encoded(values, octaves):
    angles = (values[..., None] * torch.pi * 2 ** torch.arange(octaves, device=values.device)).flatten(-2)
    return torch.cat([values, angles.sin(), angles.cos()], dim=-1)


class Field(nn.Module):
    def __init__(self, bounds):
        super().__init__()
        self.bounds = bounds
        sizes = [3 + 6 * PLACE_OCTAVES, WIDTH, WIDTH, WIDTH]
        self.body = nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(size, WIDTH), nn.ReLU())))
        self.density = nn.Linear(WIDTH, 1)
        self.color = nn.Sequential(nn.Linear(WIDTH + 3 + 6 * VIEW_OCTAVES, 64), nn.ReLU(), nn.Linear(64, 3))

    def forward(self, origins, directions, background):
        origins = (origins - origins.new_tensor(self.bounds.center)) / self.bounds.radius
        near, far = (end[:, None] for end in box_span(origins, directions))
        offsets = torch.rand(len(origins), SAMPLES, device=origins.device) if self.training else 0.5
        step = (far - near) / SAMPLES
        depths = near + step * (torch.arange(SAMPLES, device=origins.device) + offsets)  # (rays, samples)
        hidden = self.body(encoded(origins[:, None] + depths[..., None] * directions[:, None], PLACE_OCTAVES))
        views = encoded(directions, VIEW_OCTAVES)[:, None].expand(-1, SAMPLES, -1)
        colors = self.color(torch.cat([hidden, views], dim=2)).sigmoid()
        optical_depths = 10 * F.softplus(self.density(hidden)[..., 0] - 2) * step
        weights = (optical_depths - optical_depths.cumsum(1)).exp() * -(-optical_depths).expm1()
        opacity = weights.sum(1)
        rgb = (weights[..., None] * colors).sum(1) + (1 - opacity[:, None]) * background
        return Rendering(rgb, opacity, (weights * depths).sum(1) / opacity.clamp(min=1e-6) * self.bounds.radius)

    def render(self, camera, background):
        return render_image(self, camera, self.density.bias.new_tensor(background))


@dataclass
class PlainNerf(SceneTask):
    def default_settings(self):
        optim = {"name": "adam", "lr": 5e-3, "schedule": "cosine", "warmup": 50, "final": 0.02}
        return {"batch_size": 256, "optim": optim, "eval": {"batch_size": 1}, "media": {"samples": 1}}

    def build_model(self):
        return Field(Bounds(**self.data_info["bounds"]))

    def losses(self, model, batch, progress):
        background = torch.rand_like(batch.origins)
        seen = model(batch.origins, batch.directions, background)
        return {"color": F.mse_loss(seen.rgb, composite(batch.rgba, background))}
