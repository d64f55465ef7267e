"""Find the frames of RGB-D recordings in the layouts of 7-Scenes, ScanNet and TUM."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.data_folders import walk
from accel_train.recipes.image_files import by_number
from accel_train.recipes.rotations import from_quaternion
from accel_train.recipes.scenes.frames import ImageFinder
from accel_train.recipes.text_files import read_text

CAMERA_FILE = "camera-intrinsics.txt"
TUM_CAMERAS = {
    "1": (517.3, 516.5, 318.6, 255.3),
    "2": (520.9, 521.0, 325.1, 249.7),
    "3": (535.4, 539.2, 320.1, 247.6),
}
"""fx, fy, cx and cy of the three Freiburg sensors, as their makers calibrated them."""
MOST_SECONDS_APART = 0.02

Pinhole = tuple[float, ...]
"""fx, fy, cx and cy in pixels, where the centre of the first pixel is (0.5, 0.5)."""


@dataclass(frozen=True)
class Listing:
    frames: list[tuple[Tensor | None, Path | None, Path | None]]
    """The camera-to-world pose, the colour image and the depth image; None for what is missing."""
    camera: Pinhole
    depth_camera: Pinhole | None = None
    """None if the depth images show what the colour images do."""
    units_per_meter: float = 1000


def find_recordings(root: Path) -> Iterator[tuple[Path, Listing]]:
    """Each folder with frames, at any depth, and one listing at a time."""
    readers = {}
    for folder, names in walk(root):
        if any(name.endswith(".pose.txt") and not name.startswith(".") for name in names):
            readers[folder] = _list_seven_scenes
        elif "pose" in names and (folder / "color").is_dir():
            readers[folder] = _list_scannet
        elif "rgb.txt" in names:
            readers[folder] = _list_tum
    for folder in sorted(readers, key=lambda folder: by_number(folder / "frame")):
        yield folder, readers[folder](folder)


def _list_seven_scenes(folder: Path) -> Listing:
    finder, frames = ImageFinder(folder), []
    for path in sorted(folder.glob("[!.]*.pose.txt"), key=by_number):
        stem = path.name.removesuffix(".pose.txt")
        frames.append((_read_matrix(path), finder.find(f"{stem}.color"), finder.find(f"{stem}.depth")))
    return Listing(frames, _read_camera(_camera_file(folder) or folder / CAMERA_FILE, first_pixel=0.5))


def _list_scannet(folder: Path) -> Listing:
    for path in folder.glob("intrinsic/extrinsic_*.txt"):
        if (matrix := _read_matrix(path)) is None or not np.allclose(matrix, np.eye(len(matrix)), atol=1e-4):
            raise UserError(f"{path} puts the two cameras apart, which is not supported. Register the depth first.")
    finder, poses = ImageFinder(folder), sorted(folder.glob("pose/[!.]*.txt"), key=by_number)
    frames = [(_read_matrix(p), finder.find(f"color/{p.stem}"), finder.find(f"depth/{p.stem}")) for p in poses]
    color, depth = (_read_camera(folder / "intrinsic" / f"intrinsic_{kind}.txt", 0) for kind in ("color", "depth"))
    return Listing(frames, color, depth)


def _list_tum(folder: Path) -> Listing:
    """Colour, depth and poses each have times of their own, so each colour image takes the nearest of the others."""
    (times, colors), (depth_times, depths) = (_read_timed(folder / f"{name}.txt", 1) for name in ("rgb", "depth"))
    pose_times, poses = _read_timed(folder / "groundtruth.txt", 7)
    finder, frames = ImageFinder(folder), []
    for time, [color] in zip(times, colors, strict=True):
        depth, pose = _nearest(time, depth_times, depths), _nearest(time, pose_times, poses)
        frames.append((_tum_pose(pose) if pose else None, finder.find(color), finder.find(depth[0]) if depth else None))
    sensor = re.search(r"(?:freiburg|fr)([123])", folder.resolve().name.lower())
    if sensor and not _camera_file(folder):
        fx, fy, cx, cy = TUM_CAMERAS[sensor[1]]
        return Listing(frames, (fx, fy, cx + 0.5, cy + 0.5), units_per_meter=5000)
    return Listing(frames, _read_camera(_camera_file(folder) or folder / CAMERA_FILE, 0), units_per_meter=5000)


def _read_timed(path: Path, values: int) -> tuple[np.ndarray, list[list[str]]]:
    text = read_text(path, 256, "a list of frames", errors="surrogateescape")
    lines = [line.partition("#")[0].strip() for line in text.splitlines()]
    rows = [re.split(r"[\s,;]+", line, maxsplit=values) for line in lines if line]
    try:
        rows.sort(key=lambda row: float(row[0]))
        if not rows or any(len(row) != 1 + values for row in rows):
            raise ValueError
        if values > 1:
            np.array(rows, np.float64)
    except ValueError:
        raise UserError(f"Each line of {path} must hold a time and {values} more. Fix it, or copy it again.") from None
    return np.array([row[0] for row in rows], np.float64), [row[1:] for row in rows]


def _nearest(time: float, times: np.ndarray, rows: list[list[str]]) -> list[str] | None:
    after = int(np.searchsorted(times, time))
    nearest = min(max(0, after - 1), min(after, len(times) - 1), key=lambda number: abs(times[number] - time))
    return rows[nearest] if abs(times[nearest] - time) <= MOST_SECONDS_APART else None


def _tum_pose(words: list[str]) -> Tensor:
    """From a position and a quaternion as x, y, z, w."""
    values, pose = torch.tensor([float(word) for word in words], dtype=torch.float64), torch.eye(4).double()
    pose[:3, :3], pose[:3, 3] = from_quaternion(values[3:].roll(1)), values[:3]
    return pose


def _camera_file(folder: Path) -> Path | None:
    return next((place / CAMERA_FILE for place in (folder, folder.parent) if (place / CAMERA_FILE).is_file()), None)


def _read_camera(path: Path, first_pixel: float) -> Pinhole:
    """`first_pixel` is where the file has the centre of the first pixel."""
    K = _read_matrix(path) if path.is_file() else None
    if K is None or K[:2, :2].diag().min() <= 0 or K[0, 1].abs() > 1e-4 * K[0, 0]:
        raise UserError(f"{path.parent} needs a {path.name} that holds the 3×3 camera matrix, in pixels, without skew.")
    return float(K[0, 0]), float(K[1, 1]), float(K[0, 2]) + 0.5 - first_pixel, float(K[1, 2]) + 0.5 - first_pixel


def _read_matrix(path: Path) -> Tensor | None:
    """3×3 or 4×4, if it holds one of finite numbers."""
    try:
        words = re.sub(r"#.*|[,;\[\]]", " ", read_text(path, 1, "a matrix")).split()
        values = torch.tensor([float(word) for word in words], dtype=torch.float64)
    except ValueError:
        return None
    return values.view(round(len(values) ** 0.5), -1) if len(values) in (9, 16) and values.isfinite().all() else None
