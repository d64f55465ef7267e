"""Projection, rasterisation and SSIM, each by the code that suits the device."""

from types import ModuleType

from torch import Tensor

from accel_train import import_extra
from accel_train.recipes.scenes import quality
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.splat import projection
from accel_train.recipes.splat.projection import Gaussians


def _for_cpu(name: str) -> ModuleType:
    return import_extra(f"accel_train.recipes.splat.cpu.{name}", "splat", "The splat recipe")


def project(splats: Gaussians, camera: Camera, used: int) -> Tensor:
    """The footprints (N, 10), coloured by the first `used` harmonics."""
    if not splats.means.is_cpu:
        return projection.project(splats, camera, used)
    *axes, position = map(tuple, camera.T_world_camera[:3].T.tolist())
    lenses = (camera.fx, camera.cx, camera.width), (camera.fy, camera.cy, camera.height)
    numbers = tuple(axes), position, tuple(tuple(map(float, lens)) for lens in lenses)
    return _for_cpu("projection").Project.apply(numbers, used, *splats)


def rasterise(footprints: Tensor, width: int, height: int) -> Tensor:
    """(4, H, W): the colours on black, and the share of light that passes all splats."""
    if footprints.is_cuda:
        from accel_train.recipes.splat.triton_rasteriser import Rasterise  # torch brings Triton only for CUDA

        return Rasterise.apply(footprints, width, height)
    return _for_cpu("rasteriser").Rasterise.apply(footprints.cpu(), width, height).to(footprints.device)


def ssim(seen: Tensor, truth: Tensor) -> Tensor:
    """Of two pictures (3, H, W)."""
    if seen.is_cpu and min(seen.shape[1:]) >= _for_cpu("ssim").LEAST_SIDE:
        return _for_cpu("ssim").Ssim.apply(seen, truth)
    return quality.ssim(seen.permute(1, 2, 0), truth.permute(1, 2, 0))
