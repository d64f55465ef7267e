"""Posed RGB-D recordings: read from folders in the 7-Scenes layout, or rendered from made-up rooms."""

import logging
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.decoding import decode_text
from accel_train.recipes.multiview.geometry import pixel_rays
from accel_train.recipes.rotations import from_axis_angle
from accel_train.recipes.scenes.images import READ_ERRORS, ImageFinder, inspect_image, read_rgba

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
    for path in sorted(
        root.rglob("[!.]*.pose.txt"), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path))
    ):
        scenes.setdefault(path.parent, []).append(path)
    if not scenes:
        raise UserError(
            f"--task.data {root} holds no frames: files like frame-000000.color.jpg, .depth.png and .pose.txt."
        )
    needed = 5 * size[0] * size[1] * sum(map(len, scenes.values()))
    if needed > psutil.virtual_memory().total / 4:
        raise UserError(f"The frames take {needed / 1e9:.1f} GB, over a quarter of the memory. Lower --task.size.")
    return {
        (folder.relative_to(root).as_posix() if folder != root else root.resolve().name): _read_scene(
            folder, poses, size
        )
        for folder, poses in scenes.items()
    }


def _read_matrix(path: Path, side: int) -> Tensor | None:
    with path.open("rb") as file:
        raw = file.read(MAX_TEXT_BYTES)
    text = decode_text(raw)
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
        return Recording(
            rgb,
            torch.stack(list(pool.map(lambda path: _read_depth(path, size), depths))),
            torch.stack(poses),
            intrinsics,
        )


def _read_depth(path: Path, size: tuple[int, int]) -> Tensor:
    try:
        with PIL.Image.open(path) as image:
            if not image.mode.startswith("I"):
                raise ValueError("it is not 16-bit grey, in millimetres")
            millimetres = np.array(
                image.resize(size, PIL.Image.Resampling.NEAREST), np.float32
            )  # a mean would invent depths
    except READ_ERRORS as error:
        raise UserError(f"Cannot read the depth image {path} ({error}). Replace it, or remove it.") from None
    return torch.from_numpy(np.where(millimetres < NO_DEPTH, millimetres / 1000, 0)).half()


def made_up_room(seed: int, size: tuple[int, int], frames: int = 320) -> Recording:
    """A walk, twice around and looking from side to side, in a box with patterned walls and some balls."""
    chance = torch.Generator().manual_seed(seed)
    half = torch.tensor([2.5, 1.3, 2.0]) + torch.rand(3, generator=chance) * 0.5
    balls = F.normalize(torch.randn(14, 3, generator=chance) * torch.tensor([1, 0.3, 1]), dim=1) * half * 0.8
    waves, phases = (
        torch.randn(3, 6, generator=chance) * torch.tensor([0.7] * 3 + [4] * 3),
        torch.rand(6, generator=chance) * 6,
    )
    turn = torch.linspace(0, 4 * math.pi, frames)
    poses = torch.eye(4).repeat(frames, 1, 1)
    nod = from_axis_angle(0.2 * (2.3 * turn).sin()[:, None] * torch.eye(3)[0])
    poses[:, :3, :3] = from_axis_angle(turn.sin()[:, None] * torch.eye(3)[1]) @ nod
    poses[:, :3, 3] = torch.stack([0.8 * (turn + 2).sin(), 0.2 * (1.3 * turn).sin(), 0.6 * (turn + 2).cos()], dim=1)
    intrinsics = torch.tensor([0.9, 0.9 * size[0] / size[1], 0.5, 0.5])
    rgb, depths, local = [], [], pixel_rays(intrinsics, size[1], size[0])
    for pose in poses:
        rays, origin = local @ pose[:3, :3].T, pose[:3, 3]
        walls = ((half - origin * rays.sign()) / rays.abs().clamp(min=1e-9)).amin(-1)
        along, squared = rays @ (balls - origin).T, rays.square().sum(-1, keepdim=True)
        hits = (along - (along**2 - squared * ((balls - origin).square().sum(1) - 0.4**2)).sqrt()) / squared
        depth = torch.minimum(walls, hits.where(hits > 0, math.inf).amin(-1))
        pattern = ((origin + depth[..., None] * rays) @ waves + phases).sin()
        shade = (0.5 + 0.3 * pattern[..., :3] + 0.15 * pattern[..., 3:].sign()) * torch.where(depth < walls, 0.6, 1)[
            ..., None
        ]
        rgb.append((255 * shade).byte().permute(2, 0, 1))
        depths.append(depth.half())
    return Recording(torch.stack(rgb), torch.stack(depths), poses, intrinsics)
