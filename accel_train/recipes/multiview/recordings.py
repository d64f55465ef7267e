"""Posed RGB-D recordings, from folders in the 7-Scenes layout."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.decoding import decode_text
from accel_train.recipes.scenes.images import READ_ERRORS, ImageFinder, inspect_image, read_rgba, require_room

log = logging.getLogger(__name__)

NO_DEPTH = 65535
MAX_TEXT_BYTES = 2**16


@dataclass(frozen=True)
class Recording:
    rgb: Tensor  # (N, 3, H, W) uint8
    depth: Tensor  # (N, H, W) float16, in metres; 0 where there is none
    T_world_camera: Tensor  # (N, 4, 4)
    intrinsics: Tensor  # (4,), in units of the image's width and height


def read_recordings(root: Path, size: tuple[int, int]) -> dict[str, Recording]:
    """Each folder with frames, at any depth, is a scene. `size` is the width and height to keep them at."""
    root, scenes = root.expanduser(), dict[Path, list[Path]]()
    for path in sorted(root.rglob("[!.]*.pose.txt"), key=_by_number):
        scenes.setdefault(path.parent, []).append(path)
    if not scenes:
        raise UserError(
            f"--task.data {root} holds no frames: files like frame-000000.color.jpg, .depth.png and .pose.txt."
        )
    require_room(5 * size[0] * size[1] * sum(map(len, scenes.values())), root, "Lower --task.size.")
    names = {folder: folder.relative_to(root).as_posix() for folder in scenes} | {root: root.resolve().name}
    return {names[folder]: _read_scene(folder, poses, size) for folder, poses in scenes.items()}


def _by_number(path: Path) -> str:
    """So that frame-9 comes before frame-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


def _read_matrix(path: Path, side: int) -> Tensor | None:
    with path.open("rb") as file:
        text = decode_text(file.read(MAX_TEXT_BYTES))
    try:
        values = torch.tensor([float(word) for word in re.sub(r"#.*|[,;\[\]]", " ", text).split()])
    except ValueError:
        return None
    return values.view(side, side) if len(values) == side * side and values.isfinite().all() else None


def _read_scene(folder: Path, pose_files: list[Path], size: tuple[int, int]) -> Recording:
    camera_file = next(
        (f for place in (folder, folder.parent) if (f := place / "camera-intrinsics.txt").is_file()), None
    )
    if not camera_file or (camera := _read_matrix(camera_file, 3)) is None or camera[:2, :2].diag().min() <= 0:
        raise UserError(f"{folder} needs a camera-intrinsics.txt that holds the 3×3 camera matrix, in pixels.")
    finder, frames = ImageFinder(folder), []
    for path in pose_files:
        pose, stem = _read_matrix(path, 4), path.name.removesuffix(".pose.txt")
        color, depth = finder.find(f"{stem}.color"), finder.find(f"{stem}.depth")
        is_rigid = pose is not None and (pose[:3, :3] @ pose[:3, :3].T - torch.eye(3)).abs().max() < 0.02
        if pose is not None and is_rigid and color and depth:
            frames.append((pose, inspect_image(color, None), depth))
    if not frames:
        raise UserError(f"No frame in {folder} has a colour image, a depth image and a valid 4×4 pose.")
    if len(frames) < len(pose_files):
        log.warning(
            f"{len(pose_files) - len(frames)} of the {len(pose_files)} frames in {folder} have an invalid "
            "pose or lack an image. They are left out."
        )
    poses, colors, depths = zip(*frames, strict=True)
    width, height = colors[0].size
    if odd := next((file for file in colors if file.size != (width, height)), None):
        raise UserError(f"{odd.path} has another size than the frames before it. A scene has one camera.")
    intrinsics = torch.stack([camera[0, 0] / width, camera[1, 1] / height, camera[0, 2] / width, camera[1, 2] / height])
    if (intrinsics[2:] - 0.5).abs().max() > 0.25:
        raise UserError(
            f"{camera_file} does not fit images of {width}×{height}. If they were resized, scale it to match."
        )
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        rgb = torch.stack(list(pool.map(lambda file: read_rgba(file, size)[..., :3].permute(2, 0, 1), colors)))
        depth_maps = torch.stack(list(pool.map(lambda path: _read_depth(path, size), depths)))
    return Recording(rgb, depth_maps, torch.stack(poses), intrinsics)


def _read_depth(path: Path, size: tuple[int, int]) -> Tensor:
    try:
        with PIL.Image.open(path) as image:
            if not image.mode.startswith("I"):
                raise ValueError("it is not 16-bit grey, in millimetres")
            shrunk = image.resize(size, PIL.Image.Resampling.NEAREST)  # a mean would invent depths
            millimetres = np.array(shrunk, np.float32)
    except READ_ERRORS as error:
        raise UserError(f"Cannot read the depth image {path} ({error}). Replace it, or remove it.") from None
    return torch.from_numpy(np.where(millimetres < NO_DEPTH, millimetres / 1000, 0)).half()
