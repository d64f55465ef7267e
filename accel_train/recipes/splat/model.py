"""A scene as 3D Gaussians."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel_train import Statistic, UserError
from accel_train.recipes.constants import beside
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.rendering import WHITE, Rendering, gradients_if_asked
from accel_train.recipes.splat import kernels
from accel_train.recipes.splat.conventions import BLUE, LEAST_VARIANCE, PULL, RED
from accel_train.recipes.splat.projection import Gaussians

NO_LIMIT = -30.0
"""A log scale below that of any splat."""
MOST_SUPERSAMPLING = 4


@dataclass(frozen=True)
class Picture:
    """What one camera sees of the splats."""

    planes: Tensor
    """(4, H, W): the colours on black, and the share of light that passes all splats."""
    depth: Tensor | None = None
    """(H, W): the mean over what each pixel shows, along its ray and in the scene's unit."""
    channels: Tensor | None = None
    """(C, H, W): further values of the splats, blended like colours on black."""

    @property
    def colors(self) -> Tensor:
        return self.planes[:3]

    @property
    def opacity(self) -> Tensor:
        return 1 - self.planes[3]

    def with_colors(self, colors: Tensor) -> "Picture":
        return dataclasses.replace(self, planes=torch.cat([colors.float(), self.planes[3:]]))


class Splats(nn.Module):
    """Its lengths count from the subject's `center`, in a `unit` of the scene's, so that one rate suits any scene."""

    means: nn.Parameter
    log_scales: nn.Parameter
    rotations: nn.Parameter
    opacity_logits: nn.Parameter
    colors: nn.Parameter
    harmonics: nn.Parameter
    least_log_scales: Tensor
    antialiased: Tensor

    def __init__(
        self,
        start: Gaussians,
        center: Sequence[float],
        unit: float,
        photos: int,
        has_exposures: bool,
        has_filter: bool = False,
        focal: float | None = None,
    ) -> None:
        super().__init__()
        self.center, self.unit, self.has_filter = list(center), unit, has_filter
        self.focal = focal
        """The photos' least focal length, in pixels."""
        for name, values in zip(Gaussians._fields, start, strict=True):
            setattr(self, name, nn.Parameter(values.clone()))
        self.exposures = nn.Parameter(torch.zeros(photos, 2, 3)) if has_exposures else None
        self.per_splat = list(Gaussians._fields)
        """The names of the parameters and buffers whose rows follow splitting and pruning."""
        # Since the last densification: the pixels' pull at each centre, in how many views, and each photo's turns.
        self.pull, self.sightings, self.photos = Statistic(len(self)), Statistic(len(self)), Statistic(photos)
        self._is_antialiased: bool | None = None
        if has_filter:
            self.register_buffer("least_log_scales", torch.full((len(self), 1), NO_LIMIT))
            self.register_buffer("antialiased", torch.tensor(True))  # not so for a plain trainer's splats
            self.register_load_state_dict_post_hook(Splats._forget_antialiased)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._note_if_per_splat(name, param)
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._note_if_per_splat(name, tensor)
        super().register_buffer(name, tensor, persistent)

    def _note_if_per_splat(self, name: str, values: Tensor | None) -> None:
        """Only as it is first set: later, the splats may happen to be as many as the rows of something else."""
        if values is None or hasattr(self, name) or not hasattr(self, "per_splat"):
            return
        if values.shape[:1] == (len(self),):
            self.per_splat.append(name)

    def __len__(self) -> int:
        return len(self.means)

    @property
    def gaussians(self) -> Gaussians:
        return Gaussians(*(getattr(self, name) for name in Gaussians._fields))

    @property
    def positions(self) -> Tensor:
        """(N, 3), in the scene's coordinates."""
        return self.means * self.unit + beside(self.means, self.center)

    @property
    def is_antialiased(self) -> bool:
        """`antialiased`, without a wait for the device."""
        if self._is_antialiased is None:
            self._is_antialiased = self.has_filter and bool(self.antialiased)
        return self._is_antialiased

    def _forget_antialiased(self, _: Any) -> None:
        self._is_antialiased = None

    @torch.no_grad()
    def fit_filter(self, cameras: Sequence[Camera]) -> None:
        """Find each splat's least size: what the sharpest of these cameras can still tell apart there."""
        squares, axes = torch.full_like(self.opacity_logits, torch.inf), self.means.T.contiguous()
        for camera in map(self._in_own_unit, cameras):
            pixels = (axes - camera.position[:, None]).square().sum(0) / max(camera.fx, camera.fy) ** 2
            squares = squares.minimum(pixels)
        self.least_log_scales = ((LEAST_VARIANCE * squares).log() / 2).clamp(min=NO_LIMIT)[:, None]
        self.antialiased.fill_(True)
        self._is_antialiased = True

    def _in_own_unit(self, camera: Camera) -> Camera:
        pose = beside(self.means, camera.T_world_camera).clone()
        pose[:3, 3] = (pose[:3, 3] - beside(pose, self.center)) / self.unit
        return dataclasses.replace(camera, T_world_camera=pose)

    def forward(
        self, cameras: Sequence[Camera], degree: int = 3, channels: Tensor | None = None, with_depth: bool = False
    ) -> list[Picture]:
        """A picture for each pinhole camera. `channels` (N, C) are further values of the splats to blend."""
        if channels is not None and (channels.ndim != 2 or len(channels) != len(self)):
            raise UserError(
                f"`channels` has the shape {tuple(channels.shape)}, but there are {len(self)} splats. "
                "Only a parameter or buffer of the model itself, with a row per splat when it is set, follows them."
            )
        cameras, used = list(map(self._in_own_unit, cameras)), min((degree + 1) ** 2 - 1, self.harmonics.shape[1])
        projected, pictures = kernels.project(self.gaussians, cameras, used, self.is_antialiased), []
        for camera, footprints in zip(cameras, projected.unbind(), strict=True):
            self.pull.add_gradient(footprints, lambda gradient: gradient[:, PULL])
            self.sightings.add_gradient(footprints, lambda gradient: gradient[:, PULL] > 0)
            planes = kernels.rasterise(footprints, camera.width, camera.height)
            further = [] if channels is None else [channels.float()]
            if with_depth:
                further.append(((self.means - camera.position) * camera.T_world_camera[:3, 2]).sum(1, keepdim=True))
            blended = _blend(footprints, torch.cat(further, dim=1), camera) if further else planes
            depth = self._along_rays(blended[-1] / (1 - planes[3]).clamp(min=1e-6), camera) if with_depth else None
            pictures.append(Picture(planes, depth, None if channels is None else blended[: channels.shape[1]]))
        return pictures

    def _along_rays(self, depth: Tensor, camera: Camera) -> Tensor:
        x = (torch.arange(camera.width, device=depth.device) + 0.5 - camera.cx) / camera.fx
        y = (torch.arange(camera.height, device=depth.device) + 0.5 - camera.cy) / camera.fy
        return depth * self.unit * (1 + x**2 + y[:, None] ** 2).sqrt()

    def exposed(self, image: Tensor, photo: int) -> Tensor:
        """With that photo's gain and offset. They average to none, which is what other views are rendered with."""
        if self.exposures is None:
            return image
        log_gain, offset = (self.exposures[photo] - self.exposures.mean(0))[..., None, None]
        colors, light = image.split(3)
        return torch.cat([colors * log_gain.exp() + offset * (1 - light), light])

    def render(self, camera: Camera, background: Sequence[float] = WHITE) -> Rendering:
        """A whole picture (H, W, ...) for a pinhole camera, on a background."""
        # Splats hide each other as if their places within a pixel were independent, which is wrong in a large pixel.
        # So a picture that is smaller than the photos is drawn at about their size, and averaged.
        factor = min(MOST_SUPERSAMPLING, math.ceil(self.focal / camera.fy - 0.15)) if self.focal else 1
        with gradients_if_asked(self, camera):
            larger = camera.resized(factor * camera.width, factor * camera.height) if factor > 1 else camera
            [picture] = Splats.forward(self, [larger], with_depth=True)
        assert picture.depth is not None
        planes, depth = picture.planes, picture.depth
        if factor > 1:
            planes = F.avg_pool2d(planes, factor)
            depth = F.avg_pool2d((depth * picture.opacity)[None], factor)[0] / (1 - planes[3]).clamp(min=1e-6)
        colors, light = planes.permute(1, 2, 0).split(3, dim=2)
        return Rendering((colors + light * beside(light, background)).clamp(0, 1), 1 - planes[3], depth)


def _blend(footprints: Tensor, values: Tensor, camera: Camera) -> Tensor:
    """(C, H, W) from (N, C). The rasterisers take three values at a time, in the place of the colour."""
    planes = []
    for three in F.pad(values, (0, -values.shape[1] % 3)).split(3, dim=1):
        recoloured = torch.cat([footprints[:, :RED], three, footprints[:, BLUE + 1 :]], dim=1)
        planes.append(kernels.rasterise(recoloured, camera.width, camera.height)[:3])
    return torch.cat(planes)[: values.shape[1]]
