"""The camera of one frame of a `transforms*.json`. Each key that changes a ray is honoured, or refused by name."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.image_files import ImageFile, inspect_image
from accel_train.recipes.scenes.cameras import Camera

PERSPECTIVE = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "PERSPECTIVE")
FISHEYE = ("OPENCV_FISHEYE", "FISHEYE", "RADIAL_FISHEYE", "SIMPLE_RADIAL_FISHEYE")
MATRIX_KEYS = ("K", "intrinsic_matrix", "intrinsics")
FOCAL_KEYS = ("x_fov", "fl_x", "camera_angle_x", "y_fov", "fl_y", "camera_angle_y")
LENS_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
"""In the order of nerfstudio's `distortion_params`."""
OTHER_CAMERAS = ("latlong", "equirectangular", "orthographic", "ftheta_p0", "normal_mts_args")
"""Instant-NGP changes its camera if one of these is there at all."""
ONLY_IF_ZERO = ("rolling_shutter", "from_mitsuba", "s1", "s2", "s3", "s4", "sx1", "sy1")
SKEWS, MOST_SKEWED_PIXELS = ("sk_x", "sk_y", "skew"), 0.02
"""A factorised projection leaves rounding noise there, which moves no pixel by more."""
OPENCV_FROM_OPENGL = torch.tensor([1.0, -1.0, -1.0, 1.0])


class FrameKeys:
    """The keys of a frame, over those at the top of its file."""

    def __init__(self, top: Mapping[str, Any], own: Mapping[str, Any], where: str) -> None:
        self.where = where
        top, own = (self._spelt_out(keys) for keys in (top, own))
        if own.keys() & FOCAL_KEYS:
            # Instant-NGP takes a frame's focal lengths as a whole. nerfstudio takes fl_x and fl_y each on its own.
            is_by_key = "camera_model" in top and own.keys() & FOCAL_KEYS <= {"fl_x", "fl_y"}
            top = {k: v for k, v in top.items() if k not in FOCAL_KEYS or (is_by_key and k.startswith("fl_"))}
        self.values = top | own

    def _spelt_out(self, given: Mapping[str, Any]) -> dict[str, Any]:
        keys = {key: value for key, value in given.items() if value is not None}
        if "distortion_params" in keys:
            keys |= zip(LENS_KEYS, self.array("distortion_params", keys, (6,)).tolist(), strict=True)
        if name := next((name for name in MATRIX_KEYS if name in keys), None):
            matrix = self.array(name, keys, (3, 3), (4, 4), (9,))
            (fx, skew, cx), (_, fy, cy), last_row = (matrix.view(3, 3) if matrix.ndim == 1 else matrix)[:3, :3].tolist()
            if last_row != [0, 0, 1] or abs(skew) > 1e-4 * fx:
                raise UserError(f'{self.where}: "{name}" must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], row by row.')
            keys = {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy} | keys
        return keys

    def array(self, key: str, keys: Mapping[str, Any], *shapes: tuple[int, ...]) -> Tensor:
        def numbers(value: Any) -> Any:
            return [numbers(item) for item in value] if isinstance(value, list) else float(value)

        try:
            values = torch.tensor(numbers(keys.get(key)), dtype=torch.float64)
        except (TypeError, ValueError, OverflowError, RecursionError):
            values = torch.zeros(0)
        if values.shape not in shapes or not values.isfinite().all():
            sizes = " or ".join("×".join(map(str, shape)) for shape in shapes)
            raise UserError(f'{self.where}: "{key}" must be {sizes} finite numbers.')
        return values

    def number(self, key: str, is_positive: bool = False) -> float | None:
        if key not in self.values:
            return None
        try:
            value = float(self.values[key])
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not math.isfinite(value) or (is_positive and value <= 0):
            wanted = "a number above 0" if is_positive else "a number"
            raise UserError(f'{self.where}: "{key}" must be {wanted}, not {self.values[key]!r:.60}.')
        return value

    def unsupported(self, what: str) -> UserError:
        return UserError(f"{self.where}: {what} is not supported. Undistort the images to a pinhole camera first.")


def read_camera(keys: FrameKeys, image: Path, shrunk: float) -> tuple[Camera, ImageFile]:
    """At the size of the image, which is `shrunk` times smaller than the one that the keys describe."""
    for key in (*OTHER_CAMERAS, *ONLY_IF_ZERO):
        value = keys.values.get(key, False)
        if value is not False and (key in OTHER_CAMERAS or any(value if isinstance(value, list) else [value])):
            raise keys.unsupported(f'"{key}"')

    width, height = keys.number("w", is_positive=True), keys.number("h", is_positive=True)
    is_size_stated = bool(width or height)
    file = inspect_image(image, (width, height) if width and height else None)
    scale = width / file.size[0] if width else height / file.size[1] if height else shrunk
    width, height = width or file.size[0] * scale, height or file.size[1] * scale

    fx, fy = _focal_length(keys, "x", width), _focal_length(keys, "y", height)
    if not (fx or fy):
        raise UserError(f'{keys.where} has no focal length. Give "camera_angle_x" or "fl_x", at the top or in a frame.')
    for key in SKEWS:
        if abs(keys.number(key) or 0) * max(width, height) / 2 / (fx or fy) > MOST_SKEWED_PIXELS:
            raise keys.unsupported(f'"{key}"')
    cx, cy = (extent / 2 if (c := keys.number(key)) is None else c for key, extent in (("cx", width), ("cy", height)))
    if not is_size_stated and (cx > 0.9 * width or cy > 0.9 * height):
        raise UserError(f'{keys.where}: cx and cy do not fit {image}. If it was shrunk, add the full size as "w", "h".')
    if 0 < max(cx, cy) <= 1 and max(fx, fy) < 10 < min(width, height):
        raise UserError(f"{keys.where}: the focal length and the centre are shares of the image. Give them in pixels.")
    camera = Camera(_pose(keys), round(width), round(height), fx or fy, fy or fx, cx, cy, *_lens(keys))
    return camera.resized(*file.size), file


def _focal_length(keys: FrameKeys, axis: str, extent: float) -> float:
    """By Instant-NGP's precedence; 0 for none."""
    degrees, length = keys.number(f"{axis}_fov", is_positive=True), keys.number(f"fl_{axis}", is_positive=True)
    if length and not degrees:
        return length
    angle = math.radians(degrees) if degrees else keys.number(f"camera_angle_{axis}", is_positive=True)
    if angle and angle >= math.pi:
        raise UserError(f'{keys.where}: the view is over 180° wide. "camera_angle_{axis}" is in radians, not degrees.')
    return extent / 2 / math.tan(angle / 2) if angle else 0


def _lens(keys: FrameKeys) -> tuple[tuple[float, ...], bool]:
    model = str(keys.values.get("camera_model") or "OPENCV").upper()
    if model not in PERSPECTIVE + FISHEYE:
        raise keys.unsupported(f"the camera model {model}")
    k1, k2, k3, k4, p1, p2, k5, k6 = (keys.number(key) or 0.0 for key in (*LENS_KEYS, "k5", "k6"))
    if model in FISHEYE or keys.values.get("is_fisheye"):
        if p1 or p2 or k5 or k6:
            raise keys.unsupported('a fisheye with "p1", "p2", "k5" or "k6"')
        return (k1, k2, k3, k4, 0.0, 0.0, 0.0, 0.0), True
    if model == "FULL_OPENCV" or k5 or k6:
        return (k1, k2, p1, p2, k3, k4, k5, k6), False
    if k4 and "camera_model" not in keys.values:  # nerfstudio multiplies r⁸ by it, and OpenCV divides by it
        raise keys.unsupported('"k4" without a "camera_model" that says what it means')
    return (k1, k2, p1, p2, k3, 0.0, 0.0, 0.0, k4), False


def _pose(keys: FrameKeys) -> Tensor:
    name = "transform_matrix_start" if "transform_matrix_start" in keys.values else "transform_matrix"
    if keys.values.get("transform_matrix_end", keys.values.get(name)) != keys.values.get(name):
        raise UserError(f'{keys.where}: a camera that moves, up to "transform_matrix_end", is not supported.')
    matrix = keys.array(name, keys.values, (4, 4), (3, 4))
    pose = torch.eye(4, dtype=torch.float64)
    pose[:3] = matrix[:3] * OPENCV_FROM_OPENGL
    pose[:3, :3] /= pose[:3, :3].norm(dim=0)  # a scaled camera object in Blender scales its axes
    is_rigid = (pose[:3, :3].T @ pose[:3, :3] - torch.eye(3)).abs().max() < 0.02
    if not is_rigid or (matrix[3:, :3].abs() > 1e-4).any():
        raise UserError(
            f'{keys.where}: "{name}" must be a camera-to-world rotation with the position in its last column. '
            "Is it transposed?"
        )
    return pose
