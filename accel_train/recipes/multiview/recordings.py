"""Posed RGB-D recordings. Their frames are read from the disk as they are needed."""

import logging
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.image_files import (
    ImageFile,
    inspect_image,
    read_depth,
    read_rgba,
    require_depth_map,
)
from accel_train.recipes.multiview.layouts import Listing, Pinhole, find_recordings

log = logging.getLogger(__name__)
FAR_FROM_ORIGIN_METERS = 100

CACHE_BYTES = 64 * 2**20
"""For the frames that were read last, in each process."""
Reader = Callable[[int], Tensor]


class Stack:
    """Frames on the disk, indexed by a tensor of numbers like a tensor of them."""

    def __init__(self, count: int, read: Reader, cached: Callable[[Reader, int], Tensor]) -> None:
        self._count, self._read = count, partial(cached, read)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, frames: Tensor) -> Tensor:
        return torch.stack([self._read(frame) for frame in frames.tolist()])


@dataclass(frozen=True)
class Recording:
    rgb: Tensor | Stack  # (N, 3, H, W) uint8
    depth: Tensor | Stack  # (N, H, W) float16, in metres; 0 where there is none
    T_world_camera: Tensor  # (N, 4, 4)
    intrinsics: Tensor  # (4,), in units of the image's width and height


def read_recordings(root: Path, size: tuple[int, int]) -> dict[str, Recording]:
    """Each folder with frames, at any depth, is a scene. `size` is the width and height to keep them at."""
    root, scenes = root.expanduser(), {}
    cached = lru_cache(2 * CACHE_BYTES // (5 * size[0] * size[1]))(operator.call)
    for folder, listing in find_recordings(root):
        name = root.resolve().name if folder == root else folder.relative_to(root).as_posix()
        scenes[name] = _read_scene(folder, listing, size, cached)
    if not scenes:
        raise UserError(
            f"--task.data {root} holds no frames: files like frame-000000.color.jpg, .depth.png and .pose.txt, "
            "ScanNet's color/, depth/ and pose/, or TUM's rgb.txt."
        )
    return scenes


def _read_scene(
    folder: Path, listing: Listing, size: tuple[int, int], cached: Callable[[Reader, int], Tensor]
) -> Recording:
    frames = [
        (pose, inspect_image(color, None), depth)
        for pose, color, depth in listing.frames
        if pose is not None and _is_rigid(pose) and color and depth
    ]
    if not frames:
        raise UserError(f"No frame in {folder} has a colour image, a depth image and a valid 4×4 pose.")
    if len(frames) < len(listing.frames):
        log.warning(
            f"{len(listing.frames) - len(frames)} of the {len(listing.frames)} frames in {folder} have an invalid "
            "pose or lack an image. They are left out."
        )
    poses, colors, depths = zip(*frames, strict=True)
    if odd := next((file for file in colors if file.size != colors[0].size), None):
        raise UserError(f"{odd.path} has another size than the frames before it. A scene has one camera.")
    intrinsics = _in_shares(listing.camera, colors[0].size, folder)

    for path in depths:  # now, and not in the middle of the run
        require_depth_map(path)
    # A large set has millions of frames, so only their names stay in memory, in two arrays.
    color_names, depth_names = (
        np.array([os.fsencode(path).removeprefix(os.fsencode(folder) + b"/") for path in paths])
        for paths in ([file.path for file in colors], depths)
    )
    full_size, depth_camera, units = colors[0].size, listing.depth_camera, listing.units_per_meter

    def read_color(frame: int) -> Tensor:
        file = ImageFile(folder / os.fsdecode(color_names[frame]), full_size, is_turned=False)
        return read_rgba(file, size)[..., :3].permute(2, 0, 1).contiguous()

    def read_one_depth(frame: int) -> Tensor:
        depth = read_depth(folder / os.fsdecode(depth_names[frame]), units)
        own = _in_shares(depth_camera, (depth.shape[1], len(depth)), folder) if depth_camera else intrinsics
        return _resampled(depth, own, intrinsics, size).half()

    read_one_depth(0)  # which refuses a depth camera of another size
    rgb, depth_maps = Stack(len(frames), read_color, cached), Stack(len(frames), read_one_depth, cached)
    T_world_camera = torch.stack(poses)
    if T_world_camera[0, :3, 3].norm() > FAR_FROM_ORIGIN_METERS:  # only relative poses count, and float32 follows
        T_world_camera[:, :3, 3] -= poses[0][:3, 3]
    return Recording(rgb, depth_maps, T_world_camera.float(), intrinsics)


def _is_rigid(pose: Tensor) -> bool:
    return len(pose) == 4 and bool((pose[:3, :3] @ pose[:3, :3].T - torch.eye(3)).abs().max() < 0.02)


def _in_shares(camera: Pinhole, size: tuple[int, int], folder: Path) -> Tensor:
    intrinsics = torch.tensor(camera) / torch.tensor(size * 2)
    if (intrinsics[2:] - 0.5).abs().max() > 0.25:
        raise UserError(
            f"The camera matrix of {folder} does not fit images of {size[0]}×{size[1]}. If they were resized, scale "
            "it to match, in camera-intrinsics.txt or intrinsic/."
        )
    return intrinsics


def _resampled(depth: Tensor, own: Tensor, wanted: Tensor, size: tuple[int, int]) -> Tensor:
    """As the camera `wanted` sees it. From the nearest pixel, since a mean would invent depths."""
    for axis, count in enumerate(size):
        rays = ((torch.arange(count) + 0.5) / count - wanted[2 + axis]) / wanted[axis]
        places = ((rays * own[axis] + own[2 + axis]) * depth.shape[1 - axis] + 1e-3).floor().long()
        inside = places.clamp(0, depth.shape[1 - axis] - 1)
        depth = depth.index_select(1 - axis, inside) * (places == inside).unsqueeze(axis)
    return depth
