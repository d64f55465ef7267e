"""A scene as 3D Gaussians."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from accel_train import Statistic
from accel_train.recipes.constants import beside
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.rendering import WHITE, Rendering
from accel_train.recipes.splat import kernels
from accel_train.recipes.splat.conventions import BLUE, DEPTH, PULL, RED
from accel_train.recipes.splat.projection import Gaussians


class Splats(nn.Module):
    """Its lengths count from the subject's `center`, in a `unit` of the scene's, so that one rate suits any scene."""

    means: nn.Parameter
    log_scales: nn.Parameter
    rotations: nn.Parameter
    opacity_logits: nn.Parameter
    colors: nn.Parameter
    harmonics: nn.Parameter

    def __init__(
        self, start: Gaussians, center: Sequence[float], unit: float, photos: int, has_exposures: bool
    ) -> None:
        super().__init__()
        self.center, self.unit = list(center), unit
        for name, values in zip(Gaussians._fields, start, strict=True):
            setattr(self, name, nn.Parameter(values.clone()))
        self.exposures = nn.Parameter(torch.zeros(photos, 2, 3)) if has_exposures else None
        # Since the last densification: the pixels' pull at each centre, in how many views, and each photo's turns.
        self.pull, self.sightings, self.photos = Statistic(len(self)), Statistic(len(self)), Statistic(photos)

    def __len__(self) -> int:
        return len(self.means)

    @property
    def gaussians(self) -> Gaussians:
        return Gaussians(*(getattr(self, name) for name in Gaussians._fields))

    def _in_own_unit(self, camera: Camera) -> Camera:
        pose = beside(self.means, camera.T_world_camera).clone()
        pose[:3, 3] = (pose[:3, 3] - beside(pose, self.center)) / self.unit
        return dataclasses.replace(camera, T_world_camera=pose)

    def _footprints(self, cameras: Sequence[Camera], degree: int = 3) -> Tensor:
        used = min((degree + 1) ** 2 - 1, self.harmonics.shape[1])
        return kernels.project(self.gaussians, list(map(self._in_own_unit, cameras)), used)

    def forward(self, cameras: Sequence[Camera], degree: int = 3) -> list[Tensor]:
        """(4, H, W) for each pinhole camera: the colours on black, and the share of light that passes all splats."""
        images = []
        for camera, footprints in zip(cameras, self._footprints(cameras, degree).unbind(), strict=True):
            self.pull.add_gradient(footprints, lambda gradient: gradient[:, PULL])
            self.sightings.add_gradient(footprints, lambda gradient: gradient[:, PULL] > 0)
            images.append(kernels.rasterise(footprints, camera.width, camera.height))
        return images

    def exposed(self, image: Tensor, photo: int) -> Tensor:
        """With that photo's gain and offset. They average to none, which is what other views are rendered with."""
        if self.exposures is None:
            return image
        log_gain, offset = (self.exposures[photo] - self.exposures.mean(0))[..., None, None]
        colors, light = image.split(3)
        return torch.cat([colors * log_gain.exp() + offset * (1 - light), light])

    @torch.no_grad()
    def render(self, camera: Camera, background: Sequence[float] = WHITE) -> Rendering:
        """A whole picture (H, W, ...) for a pinhole camera, with the mean depth of what each pixel shows."""
        [footprints] = self._footprints([camera])
        colors, light = kernels.rasterise(footprints, camera.width, camera.height).permute(1, 2, 0).split(3, dim=2)
        footprints[:, RED : BLUE + 1] = footprints[:, DEPTH, None].clone()
        opacity = 1 - light[..., 0]
        depth = kernels.rasterise(footprints, camera.width, camera.height)[0] / opacity.clamp(min=1e-6)
        x = (torch.arange(camera.width, device=depth.device) + 0.5 - camera.cx) / camera.fx
        y = (torch.arange(camera.height, device=depth.device) + 0.5 - camera.cy) / camera.fy
        along_ray = depth * self.unit * (1 + x**2 + y[:, None] ** 2).sqrt()
        return Rendering((colors + light * beside(light, background)).clamp(0, 1), opacity, along_ray)
