"""Whole photos as samples, as a pinhole camera would have taken them."""

import dataclasses
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from accel_train.recipes.scenes.cameras import NO_DISTORTION
from accel_train.recipes.scenes.views import View


@dataclass(frozen=True)
class Photo:
    number: int
    view: View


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
    return View(pinhole, rgba.round().clamp(0, 255).byte().contiguous(), view.points, None if mask.all() else mask)
