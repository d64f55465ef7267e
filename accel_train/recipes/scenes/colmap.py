"""Read a COLMAP project: its largest model, and the images that go with it."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.data_folders import search
from accel_train.recipes.image_files import SUFFIXES, inspect_image
from accel_train.recipes.rotations import from_quaternion
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.colmap_files import PosedImage, read_model
from accel_train.recipes.scenes.frames import Capture, Frame, ImageFinder, choose_images
from accel_train.recipes.text_files import iconv_command

log = logging.getLogger(__name__)
PLACES = ("sparse", "sparse/*", "colmap/sparse", "colmap/sparse/*")
MODELS = {
    "SIMPLE_PINHOLE": (1, 0),
    "PINHOLE": (2, 0),
    "SIMPLE_RADIAL": (1, 1),
    "RADIAL": (1, 2),
    "OPENCV": (2, 4),
    "FULL_OPENCV": (2, 8),
    "SIMPLE_FISHEYE": (1, 0),
    "FISHEYE": (2, 0),
    "SIMPLE_RADIAL_FISHEYE": (1, 1),
    "RADIAL_FISHEYE": (1, 2),
    "OPENCV_FISHEYE": (2, 4),
}
"""How many focal lengths stand before the centre, and how many of OpenCV's coefficients after it."""


def find_models(root: Path) -> list[Path]:
    folders = [root, *(folder for place in PLACES for folder in sorted(root.glob(place)))]
    return [folder for folder in folders if any((folder / f"cameras.{kind}").is_file() for kind in ("bin", "txt"))]


def read_colmap(root: Path, downscale: float) -> Capture:
    models = _whole_models(root)
    folder = max(models, key=lambda folder: len(models[folder].images))
    posed, points = sorted(models[folder].images, key=lambda image: image.name), models[folder].points
    images, shrunk = _image_folder(root, downscale)
    if shrunk > 1 and not any(ImageFinder(images).claim(image.name, may_be_converted=True) for image in posed[:8]):
        images, shrunk = _image_folder(root, 1)  # LLFF's shrunk copies have other names than COLMAP saw
    finder, frames = ImageFinder(images), []
    for image in posed:
        camera = _camera(image, folder)
        if path := finder.claim(image.name, may_be_converted=True):
            file = inspect_image(path, (camera.width, camera.height))
            seen = [points[number] for number in image.point_ids if number in points]
            frames.append(Frame(camera.resized(*file.size), file, _as_tensor(seen), shrunk=shrunk))
        elif (spelt := os.fsencode(image.name).decode(errors="backslashreplace")) != image.name:
            raise UserError(
                f"{folder} names the image {spelt}, which is not UTF-8, and no file in {images} has those bytes. "
                f"Put a UTF-8 copy in place of images.txt: {iconv_command(folder / 'images.txt', 'WINDOWS-1252')}"
            )

    if not frames:
        raise UserError(f"None of the {len(posed)} posed images of {folder} is in {images}. Put them there.")
    if len(frames) < len(posed):
        log.warning(
            f"{len(posed) - len(frames)} of the {len(posed)} posed images are not in {images}. They are left out."
        )
    present = sum(path.suffix.lower() in SUFFIXES for path in search(images))
    choice = f", the largest of {len(models)} models" if len(models) > 1 else ""
    log.info(f"{len(frames)} of the {present} images in {images} have poses in {folder}{choice}.")
    return Capture(frames, points=_as_tensor(list(points.values())))


def _whole_models(root: Path) -> dict[Path, Any]:
    models, errors = {}, []
    for folder in find_models(root):
        try:
            models[folder] = read_model(folder)
        except UserError as error:
            errors.append(error)
    if not models:
        raise errors[0]
    for broken in errors:
        log.warning(f"One of the models in {root} is passed over. {broken}")
    return models


def _as_tensor(points: list[Any]) -> Tensor:
    return torch.from_numpy(np.array(points, np.float64)).view(-1, 3)


def _image_folder(root: Path, downscale: float) -> tuple[Path, float]:
    """The user may have named the model's own folder."""
    for project in (root, *root.resolve().parents[:3]):
        if chosen := choose_images(project, downscale):
            return chosen
    raise UserError(f"{root} has a COLMAP model but no images folder beside it. Put the photos in {root / 'images'}.")


def _camera(image: PosedImage, folder: Path) -> Camera:
    model, values = image.intrinsics.model, image.intrinsics.parameters
    if model not in MODELS:
        raise UserError(
            f"{folder} has the camera model {model}, which is not supported. Run `colmap image_undistorter` first, "
            f"or use one of {', '.join(MODELS)}."
        )
    focals, coefficients = MODELS[model]
    pose = torch.tensor(image.pose, dtype=torch.float64)
    if len(values) != focals + 2 + coefficients or min(*values[:focals], *image.intrinsics.size, pose[:4].norm()) <= 0:
        raise UserError(
            f"{folder}: the camera of {image.name} needs a size, a rotation and {focals + 2 + coefficients} parameters "
            f"for {model}, with a focal length above 0. Export the model again."
        )
    T_world_camera = torch.eye(4, dtype=torch.float64)
    T_world_camera[:3, :3] = from_quaternion(pose[:4]).T
    T_world_camera[:3, 3] = -T_world_camera[:3, :3] @ pose[4:]
    fx, fy, (cx, cy, *lens) = values[0], values[focals - 1], values[focals:]
    distortion = (*lens, *[0.0] * (8 - len(lens)))
    return Camera(T_world_camera, *image.intrinsics.size, fx, fy, cx, cy, distortion, "FISHEYE" in model)
