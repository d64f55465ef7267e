"""Projection, rasterisation and the losses, each by the code that suits the device."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from accel_train import import_extra
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.views import View
from accel_train.recipes.splat import losses, projection
from accel_train.recipes.splat.projection import Gaussians


def _for_cpu(name: str) -> ModuleType:
    return import_extra(f"accel_train.recipes.splat.cpu.{name}", "splat", "The splat recipe")


def project(splats: Gaussians, cameras: Sequence[Camera], used: int) -> Tensor:
    """The footprints (V, N, 10), coloured by the first `used` harmonics."""
    if not splats.means.is_cpu:
        return torch.stack([projection.project(splats, camera, used) for camera in cameras])
    numbers = [[*c.T_world_camera[:3].T.tolist(), [c.fx, c.cx, c.width], [c.fy, c.cy, c.height]] for c in cameras]
    return _for_cpu("projection").Project.apply(np.array(numbers), used, *splats)


def rasterise(footprints: Tensor, width: int, height: int) -> Tensor:
    """(4, H, W): the colours on black, and the share of light that passes all splats."""
    if footprints.is_cuda:
        from accel_train.recipes.splat.triton_rasteriser import Rasterise  # torch brings Triton only for CUDA

        return Rasterise.apply(footprints, width, height)
    return _for_cpu("rasteriser").Rasterise.apply(footprints.cpu(), width, height).to(footprints.device)


def compare(image: Tensor, view: View, background: Tensor) -> Tensor:
    """The mean absolute error, SSIM and the mean squared error."""
    if image.is_cpu and min(image.shape[1:]) >= _for_cpu("losses").LEAST_SIDE:
        return _for_cpu("losses").Compare.apply(image, view.rgba, view.mask, background)
    return losses.compare(image, view.rgba, view.mask, background)
