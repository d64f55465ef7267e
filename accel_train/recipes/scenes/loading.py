"""From a folder of posed images to the views of each split."""

import dataclasses
import logging
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.data_folders import is_run_folder
from accel_train.recipes.image_files import list_images, read_rgba, require_room
from accel_train.recipes.scenes import pose_arrays
from accel_train.recipes.scenes.axes import doubt_axes, stated_axes
from accel_train.recipes.scenes.colmap import find_models, read_colmap
from accel_train.recipes.scenes.frames import Capture, Frame
from accel_train.recipes.scenes.masks import MaskFinder, MaskUse, masked
from accel_train.recipes.scenes.transforms import read_transforms
from accel_train.recipes.scenes.views import Scene, View

log = logging.getLogger(__name__)
VIDEOS = (".mp4", ".mov", ".m4v", ".mkv", ".avi", ".webm")
FAR_FROM_ORIGIN = 300
"""In spreads of the cameras. Further out, float32 would round positions by a visible share of a pixel."""


def load_scene(
    path: Path,
    downscale: float,
    val_views: int,
    test_every: int | None = None,
    masks: MaskUse = "auto",
    knows_mask_suffixes: bool = True,
) -> Scene:
    capture = _read_capture(path := path.expanduser(), downscale)
    splits = _split(path, capture, val_views, test_every)
    origin, finder, axes = _origin(splits[0]), MaskFinder(None, knows_mask_suffixes), stated_axes(path)
    names = _names(splits)

    def size_of(frame: Frame) -> tuple[int, int]:
        shrink = max(1, downscale / frame.shrunk)
        return max(1, round(frame.file.size[0] / shrink)), max(1, round(frame.file.size[1] / shrink))

    def moved(points: Tensor | None) -> Tensor | None:
        return None if points is None else (points - origin).float()

    def read(frame: Frame) -> View:
        pose = frame.camera.T_world_camera.clone()
        pose[:3, 3] -= origin
        if axes is not None:
            pose *= axes
        camera = dataclasses.replace(frame.camera.resized(*size_of(frame)), T_world_camera=pose.float())
        rgba = read_rgba(frame.file, size_of(frame))
        view = View(camera, rgba, moved(frame.points), camera.pixels_with_rays(), names[frame.file.path])
        if masks == "off":
            return view
        frame = dataclasses.replace(frame, mask=frame.mask or finder.beside(frame.file.path))
        return masked(view, frame, is_cut_out=masks == "cut-out" or (masks == "auto" and capture.is_cut_out))

    needed = sum(4 * width * height for frames in splits for width, height in map(size_of, frames))
    require_room(needed, path, f"Shrink them with --task.downscale {2 * downscale:g}.")
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        views = [list(pool.map(read, frames)) for frames in splits]
    train, val, test = ([view for view in own if view.mask is None or view.mask.any()] for own in views)
    if len(train) < 2:
        raise UserError(f"The masks of {path} are all black, which passes over every pixel. Add --task.masks off.")
    _describe(path, train, val, test)
    if origin.any():
        log.info(f"The scene lies far from its origin, so the model counts from {origin.tolist()}.")
    faults = list(capture.faults)
    if strays := finder.describe_strays():
        faults.append(strays)
    if axes is None and (doubt := doubt_axes(path, train)):
        faults.append(doubt)
    return Scene(train, val, test, moved(capture.points), capture.region, origin.tolist(), faults)


def _read_capture(path: Path, downscale: float) -> Capture:
    if not path.exists():
        raise UserError(
            f"--task.data {path} does not exist. Give the folder that holds transforms*.json or COLMAP's sparse/."
        )
    if path.is_file() and path.suffix.lower() not in (*VIDEOS, ".npy", ".npz"):
        return read_transforms(path, downscale)
    if (path / "transforms_train.json").is_file():
        val, test = (
            read_transforms(file, downscale).train if file.is_file() else []
            for file in (path / "transforms_val.json", path / "transforms_test.json")
        )
        return dataclasses.replace(read_transforms(path / "transforms_train.json", downscale), val=val, test=test)
    if (path / "transforms.json").is_file():
        return read_transforms(path / "transforms.json", downscale)
    if find_models(path):
        return read_colmap(path, downscale)
    for file in (path, *(path / name for name in (pose_arrays.LLFF, *pose_arrays.DTU))):
        if file.is_file() and file.suffix in (".npy", ".npz"):
            return pose_arrays.read_llff(file, downscale) if file.suffix == ".npy" else pose_arrays.read_dtu(file)

    hint = "Give the folder that holds one."
    if inner := next((file for file in path.glob("*/transforms*.json") if not is_run_folder(file.parent)), None):
        hint = f"Did you mean {inner.parent}?"
    elif path.is_file() or list_images(path) or list_images(path / "images"):
        hint = f"Find the poses first: accel-train poses {shlex.quote(str(path))} --out scene"
    raise UserError(f"--task.data {path} holds neither a transforms*.json, nor a COLMAP, LLFF or DTU model. {hint}")


def _split(path: Path, capture: Capture, val_views: int, test_every: int | None) -> list[list[Frame]]:
    train, val, test = capture.train, capture.val, capture.test
    if test_every and test:
        raise UserError(f"{path} has test views of its own. Leave --task.test-every out.")
    if test_every:  # by name and from the first, as the papers do
        test = sorted(train, key=lambda frame: str(frame.file.path))[::test_every]
        train = [frame for frame in train if not any(frame is other for other in test)]
    if not val:  # evenly spread, and at most one in eight
        count = min(val_views, max(len(train) // 8, len(train) > 2))
        chosen = [int((number + 0.5) * len(train) / count) for number in range(count)]
        train, val = [frame for n, frame in enumerate(train) if n not in chosen], [train[n] for n in chosen]
    if len(train) < 2:
        raise UserError(f"{path} has {len(train)} training image, and a scene needs at least two. Add more.")
    return [train, val, test]


def _names(splits: list[list[Frame]]) -> dict[Path, str]:
    """Each photo's file name. If a split has several folders, as a rig's photos do, with the folders that differ."""
    paths = [frame.file.path for frames in splits for frame in frames]
    if all(len({frame.file.path.parent for frame in frames}) <= 1 for frames in splits):
        return {path: path.name for path in paths}
    common = os.path.commonpath(map(os.path.abspath, paths))
    return {path: os.path.relpath(path, common) for path in paths}


def _origin(frames: list[Frame]) -> Tensor:
    positions = torch.stack([frame.camera.position for frame in frames])
    middle = positions.mean(0)
    spread = float((positions - middle).norm(dim=1).max())
    return middle.round() if middle.norm() > FAR_FROM_ORIGIN * spread > 0 else torch.zeros_like(middle)


def _describe(path: Path, train: list[View], val: list[View], test: list[View]) -> None:
    shares = [1 - float(view.mask.float().mean()) for view in train if view.mask is not None]
    passed = f" Masks or the lens leave {sum(shares) / len(train):.1%} of the pixels out." if shares else ""
    log.info(f"{path}: {len(train)} training, {len(val)} validation and {len(test)} test views.{passed}")
