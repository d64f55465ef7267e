"""Whole photos as samples, as a pinhole camera would have taken them."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from accel_train.recipes.scenes.cameras import NO_DISTORTION
from accel_train.recipes.scenes.views import View

LEAST_FREE_SHARE = 2 / 3
"""Of a GPU's memory. The splats will grow."""


@dataclass(frozen=True)
class Photo:
    """A training sample."""

    number: int
    """Among the photos of the training set."""
    view: View

    @property
    def name(self) -> str:
        return self.view.name

    @cached_property
    def _cache_by_device(self) -> dict[torch.device, "Photo"]:
        return {}

    def to(self, device: torch.device) -> "Photo":
        """It stays on a GPU for the next epochs, while most of that one's memory is free."""
        if self.view.rgba.device == device:
            return self
        if (moved := self._cache_by_device.get(device)) is None:
            moved = Photo(self.number, _on_device(self.view, device))
            free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 1)
            if free > LEAST_FREE_SHARE * total:
                self._cache_by_device[device] = moved
        return moved


def _on_device(view: View, device: torch.device) -> View:
    def move(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(device, non_blocking=device.type == "cuda")

    camera = dataclasses.replace(view.camera, T_world_camera=move(view.camera.T_world_camera))
    return View(camera, move(view.rgba), move(view.points), move(view.mask), view.name)


def undistorted(view: View) -> View:
    """With the same size and focal length. Pixels that the lens did not see are masked."""
    lens = view.camera
    if not lens.has_lens:
        return view
    pinhole = dataclasses.replace(lens, distortion=NO_DISTORTION, is_fisheye=False)
    at_origin = torch.eye(4)
    _, directions = dataclasses.replace(pinhole, T_world_camera=at_origin).rays()
    pixels, is_seen = dataclasses.replace(lens, T_world_camera=at_origin).project(directions)
    grid = (2 * pixels / torch.tensor([lens.width, lens.height]) - 1).nan_to_num().view(1, lens.height, lens.width, 2)
    planes = view.rgba.permute(2, 0, 1)[None].float()
    rgba = F.grid_sample(planes, grid, mode="bicubic", padding_mode="border", align_corners=False)[0].permute(1, 2, 0)
    mask = is_seen.view(lens.height, lens.width)
    if view.mask is not None:
        mask = mask & (F.grid_sample((~view.mask)[None, None].float(), grid, align_corners=False)[0, 0] == 0)
    rgba = rgba.round().clamp(0, 255).byte().contiguous()
    return View(pinhole, rgba, view.points, None if mask.all() else mask, view.name)
