"""Read the layouts that keep their poses in NumPy files: LLFF's, and DTU's as IDR and NeuS pack it."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel_train import UserError
from accel_train.recipes.image_files import inspect_image, list_images
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.frames import Capture, Frame, choose_images

LLFF, DTU = "poses_bounds.npy", ("cameras_sphere.npz", "cameras.npz")
MOST_BYTES = 64 * 2**20


def read_llff(path: Path, downscale: float) -> Capture:
    """A row for each image, by name: a camera-to-world pose beside (height, width, focal length), and two depths."""
    rows = _load(path)[""]
    if rows.ndim != 2 or rows.shape[1] != 17 or not (rows[:, [4, 9, 14]] > 0).all():
        raise UserError(f"{path} must hold 17 numbers for each image, with a size and a focal length. Write it again.")
    folder, shrunk = choose_images(path.parent, downscale) or (path.parent / "images", 1)
    frames = []
    for row, image in zip(rows, _one_image_each(folder, len(rows), path), strict=True):
        down, right, back, position, (height, width, focal) = row[:15].reshape(3, 5).T
        pose, file = _pose(np.stack([right, down, -back], axis=1), position), inspect_image(image, (width, height))
        camera = Camera(pose, round(width), round(height), float(focal), float(focal), width / 2, height / 2)
        frames.append(Frame(camera.resized(*file.size), file, shrunk=shrunk))
    return Capture(frames)


def read_dtu(path: Path) -> Capture:
    """`world_mat_N` projects the world into image N, and `scale_mat_0` puts the unit sphere around the subject."""
    arrays = _load(path)
    count = next(number for number in range(len(arrays) + 1) if f"world_mat_{number}" not in arrays)
    matrices = [arrays[f"world_mat_{number}"] for number in range(count)]
    if not count or not all(m.shape in ((3, 4), (4, 4)) and np.linalg.det(m[:3, :3]) for m in matrices):
        raise UserError(f"{path} must hold a projection of 4×4 for each image: world_mat_0, world_mat_1 and so on.")
    folder = path.parent / ("image" if (path.parent / "image").is_dir() else "images")
    masks: list[Any] = _one_image_each(path.parent / "mask", count, path) if (path.parent / "mask").is_dir() else []
    frames = []
    for number, (matrix, image) in enumerate(zip(matrices, _one_image_each(folder, count, path), strict=True)):
        (K, R_camera_world), file = _factorised(matrix[:3, :3]), inspect_image(image, None)
        if abs(K[0, 1]) * file.size[1] / K[1, 1] > 0.5:
            raise UserError(f"world_mat_{number} of {path} has skewed pixels, which are not supported.")
        if not (0 < K[0, 2] < 0.9 * file.size[0] and 0 < K[1, 2] < 0.9 * file.size[1]):
            raise UserError(f"world_mat_{number} of {path} does not fit {image}. Use the images at their full size.")
        pose = _pose(R_camera_world.T, -np.linalg.solve(matrix[:3, :3], matrix[:3, 3]))
        fx, fy, cx, cy = map(float, (K[0, 0], K[1, 1], K[0, 2] + 0.5, K[1, 2] + 0.5))  # its first pixel is at 0, 0
        frames.append(Frame(Camera(pose, *file.size, fx, fy, cx, cy), file, mask=masks[number] if masks else None))
    sphere = arrays.get("scale_mat_0")
    region = [*sphere[:3, 3].tolist(), float(sphere[0, 0])] if sphere is not None and sphere.shape == (4, 4) else None
    return Capture(frames, region=region, is_cut_out=True)


def _load(path: Path) -> dict[str, Any]:
    """By name; a single array has the empty one."""
    try:
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
        if (size if path.suffix == ".npz" else path.stat().st_size) > MOST_BYTES:
            raise ValueError("it is over 64 MiB, the limit")
        loaded = np.load(path, allow_pickle=False)
        wanted = {"": loaded} if isinstance(loaded, np.ndarray) else {k: loaded[k] for k in loaded if "_mat_" in k}
        arrays = {name: array.astype(np.float64) for name, array in wanted.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("it has values that are not finite")
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read the poses {path} ({error}). Save them again as plain arrays.") from None
    return arrays


def _one_image_each(folder: Path, count: int, poses: Path) -> list[Path]:
    if len(images := list_images(folder)) != count:
        raise UserError(
            f"{poses} has {count} poses, and {folder} has {len(images)} images. They are paired in the order of "
            "their names, so keep exactly the images that have a pose."
        )
    return images


def _factorised(projection: Any) -> tuple[Any, Any]:
    """The camera matrix and the rotation whose product it is, up to a factor."""
    projection = projection * np.sign(np.linalg.det(projection))
    K = np.linalg.cholesky((projection @ projection.T)[::-1, ::-1])[::-1, ::-1]
    return K / K[2, 2], np.linalg.solve(K, projection)


def _pose(rotation: Any, position: Any) -> torch.Tensor:
    return torch.from_numpy(np.vstack([np.column_stack([rotation, position]), [0, 0, 0, 1]]))
