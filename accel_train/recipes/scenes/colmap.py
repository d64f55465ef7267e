"""Read a COLMAP project: its largest model, binary or text, and the images that go with it."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train import UserError, import_extra
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.images import SUFFIXES, Frame, ImageFinder, inspect_image

log = logging.getLogger(__name__)

PLACES = ("sparse", "sparse/*", "colmap/sparse", "colmap/sparse/*")
PERSPECTIVE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
FISHEYE = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE")


def find_models(root: Path) -> list[Path]:
    folders = [root, *(folder for place in PLACES for folder in sorted(root.glob(place)))]
    return [folder for folder in folders if any((folder / f"cameras.{kind}").is_file() for kind in ("bin", "txt"))]


def read_colmap(root: Path, downscale: float) -> tuple[list[Frame], Tensor, float]:
    """The frames, the sparse points, and how far the chosen folder's images are shrunk already."""
    models = {folder: _read_model(folder) for folder in find_models(root)}
    folder = max(models, key=lambda folder: models[folder].num_reg_images())
    posed = sorted((image for image in models[folder].images.values() if image.has_pose), key=lambda image: image.name)
    images, shrunk = _image_folder(root, downscale)
    finder, frames = ImageFinder(images), []
    points = {number: point.xyz for number, point in sorted(models[folder].points3D.items())}
    for image in posed:
        camera = _camera(image, folder)
        # Shrunk copies are often saved in another format than the model names.
        if path := finder.find(image.name) or finder.find(str(Path(image.name).with_suffix(""))):
            file = inspect_image(path, (camera.width, camera.height))
            seen = [points[spot.point3D_id] for spot in image.get_observation_points2D()]
            frames.append(Frame(camera.resized(*file.size), file, _as_tensor(seen)))
    if not frames:
        raise UserError(f"None of the {len(posed)} posed images of {folder} is in {images}. Put them there.")
    if len(frames) < len(posed):
        log.warning(
            f"{len(posed) - len(frames)} of the {len(posed)} posed images are not in {images}. They are left out."
        )
    present = sum(path.suffix.lower() in SUFFIXES for path in images.rglob("*"))
    choice = f", the largest of {len(models)} models" if len(models) > 1 else ""
    log.info(f"{len(frames)} of the {present} images in {images} have poses in {folder}{choice}.")
    return frames, _as_tensor(list(points.values())), shrunk


def _as_tensor(points: list[Any]) -> Tensor:
    return torch.from_numpy(np.array(points, np.float32)).view(-1, 3)


def _read_model(folder: Path) -> Any:
    pycolmap = import_extra("pycolmap", "colmap", "Reading a COLMAP model")
    try:
        is_binary = all((folder / f"{name}.bin").is_file() for name in ("cameras", "images", "points3D"))
        if is_binary:
            _require_whole_records(folder)
        model = pycolmap.Reconstruction(folder)
        size = 8 + sum(24 + 8 * len(camera.params) for camera in model.cameras.values())
        if is_binary and (folder / "cameras.bin").stat().st_size < size:
            raise ValueError("cameras.bin is cut short")
        return model
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:
        cause = re.sub(r"\[\w+\.\w+:\d+\] ", "", str(error))[:200]
        raise UserError(
            f"Cannot read the COLMAP model {folder} ({cause}). It needs whole cameras, images and points3D files."
        ) from None


def _require_whole_records(folder: Path) -> None:
    """pycolmap reads on past the end of a binary file that is cut short: it then hangs, or makes values up."""
    for name, head_bytes, item_bytes in (("images.bin", 64, 24), ("points3D.bin", 43, 8)):
        data, end = (folder / name).read_bytes(), 8
        for _ in range(int.from_bytes(data[:8], "little")):
            end += head_bytes
            if name == "images.bin":  # its file name ends in a zero byte
                end = data.find(b"\0", end) + 1 or len(data)
            end += 8 + item_bytes * int.from_bytes(data[end : end + 8], "little")
            if end > len(data):
                break
        if end > len(data):
            raise ValueError(f"{name} is cut short")


def _image_folder(root: Path, downscale: float) -> tuple[Path, float]:
    """The smallest images that are still large enough. The user may have named the model's own folder."""
    for project in (root, *root.resolve().parents[:3]):
        named = {
            re.fullmatch(r"images(?:_([1-9]\d*))?", path.name): path
            for path in project.glob("images*")
            if path.is_dir()
        }
        if by_factor := {int(match[1] or 1): path for match, path in named.items() if match}:
            factor = max((factor for factor in by_factor if factor <= downscale), default=min(by_factor))
            return by_factor[factor], factor
    raise UserError(f"{root} has a COLMAP model but no images folder beside it. Put the photos in {root / 'images'}.")


def _camera(image: Any, folder: Path) -> Camera:
    camera, model = image.camera, image.camera.model.name
    if model not in PERSPECTIVE + FISHEYE:
        raise UserError(
            f"{folder} has the camera model {model}, which is not supported. Run `colmap image_undistorter` first, "
            f"or use one of {', '.join(PERSPECTIVE + FISHEYE)}."
        )
    lens = [float(camera.params[index]) for index in camera.extra_params_idxs()]  # COLMAP's order is OpenCV's
    T_world_camera = torch.eye(4)
    T_world_camera[:3] = torch.from_numpy(image.cam_from_world().inverse().matrix())
    focal, center = (camera.focal_length_x, camera.focal_length_y), (camera.principal_point_x, camera.principal_point_y)
    distortion = (*lens, *[0.0] * (8 - len(lens)))
    return Camera(T_world_camera, camera.width, camera.height, *focal, *center, distortion, model in FISHEYE)
