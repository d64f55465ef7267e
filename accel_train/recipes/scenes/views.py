"""Posed images in memory, and their pixels as a dataset of rays."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accel_train.recipes.scenes.cameras import Camera, CameraTable


@dataclass(frozen=True)
class View:
    camera: Camera
    rgba: Tensor  # (H, W, 4) uint8
    points: Tensor | None = None  # (N, 3): the sparse points that it sees


@dataclass(frozen=True)
class Scene:
    train: list[View]
    val: list[View]
    test: list[View]
    points: Tensor | None = None  # (N, 3), from structure from motion


@dataclass(frozen=True)
class Rays:
    origins: Tensor  # (N, 3)
    directions: Tensor  # (N, 3), of unit length
    rgba: Tensor  # (N, 4), from 0 to 1


def composite(rgba: Tensor, background: Tensor) -> Tensor:
    return torch.lerp(background.expand_as(rgba[..., :3]), rgba[..., :3], rgba[..., 3:])


class RayDataset:
    """One sample per pixel. Pixels stay 8-bit, and rays are made when a batch asks for them."""

    def __init__(self, views: Sequence[View]) -> None:
        self.cameras = CameraTable([view.camera for view in views])
        self.pixels = torch.cat([view.rgba.view(-1, 4) for view in views])
        self.starts = torch.tensor([0, *(view.camera.width * view.camera.height for view in views)]).cumsum(0)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitems__(self, indices: Sequence[int] | Tensor) -> Rays:
        rows = torch.as_tensor(indices)
        views = torch.searchsorted(self.starts, rows, right=True) - 1
        return Rays(*self.cameras.rays(views, rows - self.starts[views]), self.pixels.index_select(0, rows) / 255)
