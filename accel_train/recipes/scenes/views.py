"""Posed images in memory, and their pixels as a dataset of rays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from accel_train.recipes.scenes.cameras import Camera, CameraTable, moved_rays

NO_DATA = {"fingerprint": False}
"""Marks a field that only says where a sample is from. Stored runs have fingerprints without it."""


@dataclass(frozen=True)
class View:
    camera: Camera
    rgba: Tensor  # (H, W, 4) uint8
    points: Tensor | None = None  # (N, 3): the sparse points that it sees
    mask: Tensor | None = None  # (H, W) bool: the pixels that count; None for all
    name: str = field(default="", metadata=NO_DATA)  # of its photo's file

    def restricted_to(self, *masks: Tensor | None) -> "View":
        given = [mask for mask in (self.mask, *masks) if mask is not None]
        return replace(self, mask=reduce(torch.logical_and, given)) if given else self


@dataclass(frozen=True)
class Scene:
    train: list[View]
    val: list[View]
    test: list[View]
    points: Tensor | None = None  # (N, 3), from structure from motion
    region: Sequence[float] | None = None  # the centre and the radius of the subject, if the files state them
    origin: Sequence[float] = (0.0, 0.0, 0.0)  # where all of the above count from, in the files' coordinates
    faults: Sequence[str] = ()  # why no new run may start on it, each with its remedy


@dataclass(frozen=True)
class Rays:
    origins: Tensor  # (N, 3)
    directions: Tensor  # (N, 3), of unit length
    rgba: Tensor  # (N, 4), from 0 to 1
    numbers: Tensor = field(metadata=NO_DATA)  # (N,): of their photos, among those of the training set

    def moved(self, corrections: Tensor) -> "Rays":
        """As if each training photo's camera were `moved` by its row of `corrections` (photos, 6)."""
        origins, directions = moved_rays(self.origins, self.directions, corrections.index_select(0, self.numbers))
        return replace(self, origins=origins, directions=directions)


def composite(rgba: Tensor, background: Tensor) -> Tensor:
    return torch.lerp(background.expand_as(rgba[..., :3]), rgba[..., :3], rgba[..., 3:])


class RayDataset:
    """One sample per pixel that counts. Pixels stay 8-bit, and rays are made when a batch asks for them."""

    def __init__(self, views: Sequence[View]) -> None:
        self.cameras = CameraTable([view.camera for view in views])
        self.pixels = torch.cat([view.rgba.view(-1, 4) for view in views])
        self.starts = torch.tensor([0, *(view.camera.width * view.camera.height for view in views)]).cumsum(0)
        self.counted: Tensor | None = None
        if any(view.mask is not None for view in views):
            masks = [torch.ones_like(v.rgba[..., 0], dtype=torch.bool) if v.mask is None else v.mask for v in views]
            self.counted = torch.cat([mask.flatten() for mask in masks]).nonzero()[:, 0]

    def __len__(self) -> int:
        return len(self.pixels if self.counted is None else self.counted)

    def __getitems__(self, indices: Sequence[int] | Tensor) -> Rays:
        rows = torch.as_tensor(indices) if self.counted is None else self.counted[torch.as_tensor(indices)]
        views = torch.searchsorted(self.starts, rows, right=True) - 1
        origins, directions = self.cameras.rays(views, rows - self.starts[views])
        return Rays(origins, directions, self.pixels.index_select(0, rows) / 255, views)
