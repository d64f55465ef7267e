"""Projection, rasterisation and the losses, each by the code that suits the device."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from accel_train import import_extra
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.views import View
from accel_train.recipes.splat import losses, projection
from accel_train.recipes.splat.projection import Gaussians


def _for_cpu(name: str) -> ModuleType:
    return import_extra(f"accel_train.recipes.splat.cpu.{name}", "splat", "The splat recipe")


def project(splats: Gaussians, cameras: Sequence[Camera], used: int, is_antialiased: bool = False) -> Tensor:
    """The footprints (V, N, 10), coloured by the first `used` harmonics."""
    if not splats.means.is_cpu:
        return torch.stack([projection.project(splats, camera, used, is_antialiased) for camera in cameras])
    numbers = torch.stack([_as_rows(camera) for camera in cameras])
    return _for_cpu("projection").Project.apply(numbers, used, is_antialiased, *splats)


def _as_rows(camera: Camera) -> Tensor:
    """(6, 3): its three axes, its position, and the focal length, centre and size along x and along y."""
    intrinsics = camera.intrinsics(torch.float64)
    lens = torch.cat([intrinsics, intrinsics.new_tensor([camera.width, camera.height])]).view(3, 2).T
    return torch.cat([camera.T_world_camera[:3].T.double(), lens])


def rasterise(footprints: Tensor, width: int, height: int) -> Tensor:
    """(4, H, W): the colours on black, and the share of light that passes all splats."""
    if footprints.is_cuda:
        from accel_train.recipes.splat.triton_rasteriser import Rasterise  # torch brings Triton only for CUDA

        return Rasterise.apply(footprints, width, height)
    return _for_cpu("rasteriser").Rasterise.apply(footprints.cpu(), width, height).to(footprints.device)


def compare(image: Tensor, view: View, background: Tensor) -> Tensor:
    """The mean absolute error, SSIM and the mean squared error."""
    if image.is_cpu and not background.requires_grad and min(image.shape[1:]) >= _for_cpu("losses").LEAST_SIDE:
        return _for_cpu("losses").Compare.apply(image, view.rgba, view.mask, background)
    return losses.compare(image, view.rgba, view.mask, background)
