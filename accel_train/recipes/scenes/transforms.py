"""Read `transforms*.json` as Blender's NeRF scenes, Instant-NGP and nerfstudio write them."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.images import Frame, ImageFinder, inspect_image

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 256 * 2**20
PERSPECTIVE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "PERSPECTIVE")
OPENCV_FROM_OPENGL = torch.tensor([1.0, -1.0, -1.0, 1.0])


def read_transforms(path: Path) -> dict[str, list[Frame]]:
    """The frames by split: all are `train`, unless the file has nerfstudio's lists of names."""
    content, finder = _read_json(path), ImageFinder(path.parent)
    frames, missing = [], []
    for number, entry in enumerate(content["frames"]):
        where = f"{path}, frame {number}"
        if not isinstance(entry, dict) or not isinstance(entry.get("file_path"), str):
            raise UserError(f'{where} has no "file_path". Each frame needs that and a "transform_matrix".')
        if (image := finder.find(entry["file_path"])) is None:
            missing.append(entry["file_path"])
        else:
            frames.append(_frame(content | entry, image, where))
    if not frames:
        raise UserError(
            f"None of the {len(missing)} images that {path} lists exists, such as {path.parent / missing[0]}. "
            "Put the images beside it."
        )
    if missing:
        log.warning(
            f"{len(missing)} of the {len(content['frames'])} frames in {path} have no image, such as {missing[0]}. "
            "They are left out."
        )
    held_out: dict[str, set[Any]] = {
        split: {finder.find(str(name)) for name in content.get(f"{split}_filenames") or ()}
        for split in ("train", "val", "test")
    }
    others = held_out["val"] | held_out["test"]
    held_out["train"] = held_out["train"] or {frame.file.path for frame in frames} - others
    return {split: [frame for frame in frames if frame.file.path in paths] for split, paths in held_out.items()}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UserError(f"{path} is over 256 MiB, the limit for a list of frames. Is it the right file?")
        raw = path.read_bytes()
        try:
            content = json.loads(raw)  # from bytes, so that it sees a byte-order mark or UTF-16
        except UnicodeDecodeError:
            content = json.loads(raw.decode("cp1252"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a list of frames. Is it the right file?") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend that place, or export it again.") from None
    if not isinstance(content, dict) or not isinstance(content.get("frames"), list) or not content["frames"]:
        raise UserError(f'{path} lists no frames. It needs "frames": [{{"file_path": ..., "transform_matrix": ...}}].')
    return content


def _frame(values: Mapping[str, Any], image: Path, where: str) -> Frame:
    def number(key: str, is_positive: bool = False) -> float | None:
        if values.get(key) is None:
            return None
        try:
            value = float(values[key])
        except (TypeError, ValueError):
            value = math.nan
        if not math.isfinite(value) or (is_positive and value <= 0):
            raise UserError(f'{where}: "{key}" must be a number{" above 0" * is_positive}, not {values[key]!r}.')
        return value

    def focal(axis: str, extent: float) -> float | None:
        angle = number(f"camera_angle_{axis}", is_positive=True)
        if length := number(f"fl_{axis}", is_positive=True):
            return length
        if angle and angle >= math.pi:
            raise UserError(f'{where}: "camera_angle_{axis}" is {angle:g}. Give it in radians, not degrees.')
        return angle and extent / 2 / math.tan(angle / 2)

    width, height = number("w", is_positive=True), number("h", is_positive=True)
    file = inspect_image(image, (width, height) if width and height else None)
    width, height = (width, height) if width and height else file.size
    fx, fy = focal("x", width), focal("y", height)
    if not (fx or fy):
        raise UserError(f'{where} has no focal length. Give "camera_angle_x" or "fl_x", at the top or in each frame.')
    cx, cy = (extent / 2 if (c := number(key)) is None else c for key, extent in (("cx", width), ("cy", height)))
    if "w" not in values and (cx > 0.9 * width or cy > 0.9 * height):
        raise UserError(f'{where}: cx and cy do not fit {image}. If it was shrunk, add the full size as "w" and "h".')

    model = str(values.get("camera_model") or "OPENCV").upper()
    is_fisheye = model == "OPENCV_FISHEYE" or bool(values.get("is_fisheye"))
    if not is_fisheye and (model not in PERSPECTIVE_MODELS or number("k4")):
        raise UserError(
            f"{where}: the camera model {model}{' with k4' * bool(number('k4'))} is not supported. "
            "Undistort the images first."
        )
    keys = ("k1", "k2", "k3", "k4") if is_fisheye else ("k1", "k2", "p1", "p2", "k3")
    distortion = (*(number(key) or 0.0 for key in keys), *[0.0] * (8 - len(keys)))
    pose = _pose(values.get("transform_matrix"), where)
    camera = Camera(pose, round(width), round(height), fx or fy or 0, fy or fx or 0, cx, cy, distortion, is_fisheye)
    return Frame(camera.resized(*file.size), file)


def _pose(given: Any, where: str) -> Tensor:
    try:
        matrix = torch.tensor([[float(value) for value in row] for row in given])
    except (TypeError, ValueError):
        matrix = torch.zeros(0)
    if matrix.shape not in ((3, 4), (4, 4)) or not matrix.isfinite().all() or matrix[:3, :3].det().abs() < 1e-12:
        raise UserError(f'{where}: "transform_matrix" must be a 4×4 or 3×4 camera-to-world matrix of finite numbers.')
    pose = torch.eye(4)
    pose[:3] = matrix[:3] * OPENCV_FROM_OPENGL
    pose[:3, :3] /= pose[:3, :3].norm(dim=0)  # a scaled camera object in Blender scales its axes
    return pose
