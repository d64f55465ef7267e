"""Read `transforms*.json` as Blender's NeRF scenes, Instant-NGP, nerfstudio and Neuralangelo write them."""

import json
import logging
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.meshes.ply import read_ply
from accel_train.recipes.scenes.frames import Capture, Frame, ImageFinder, choose_images
from accel_train.recipes.scenes.transforms_camera import FrameKeys, read_camera
from accel_train.recipes.text_files import not_utf8, read_bytes

log = logging.getLogger(__name__)
CHANGING_PIXELS = ("white_transparent", "black_transparent", "fisheye_crop_radius")


def read_transforms(path: Path, downscale: float) -> Capture:
    """All frames train, unless the file has nerfstudio's lists of names."""
    top, finder = _read_json(path), ImageFinder(path.parent)
    entries = top.pop("frames")
    for number, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("file_path"), str):
            raise UserError(f'{path}, frame {number} has no "file_path". It needs that and a "transform_matrix".')
    if key := next((key for key in CHANGING_PIXELS if top.get(key)), None):
        raise UserError(f'{path}: "{key}" is not supported. Take it out, and give masks or an alpha channel.')

    images, shrunk = _find_images(finder, [entry["file_path"] for entry in entries], downscale)
    frames = {}
    for number, (entry, image) in enumerate(zip(entries, images, strict=True)):
        where = f"{path}, frame {number}"
        mask = finder.find(str(entry["mask_path"])) if entry.get("mask_path") else None
        if image and entry.get("mask_path") and not mask:
            mask = _find_images(finder, [str(entry["mask_path"])], downscale)[0][0]
            if not mask:
                raise UserError(f'{where}: its "mask_path", {entry["mask_path"]}, does not exist. Put it there.')
        if image:
            frames[number] = Frame(*read_camera(FrameKeys(top, entry, where), image, shrunk), mask=mask, shrunk=shrunk)

    missing = [entry["file_path"] for entry, image in zip(entries, images, strict=True) if not image]
    if not frames:
        raise UserError(
            f"None of the {len(missing)} images that {path} lists exists, such as {path.parent / missing[0]}. "
            "Put the images beside it."
        )
    if missing:
        log.warning(
            f"{len(missing)} of the {len(entries)} frames in {path} have no image, such as {missing[0]}. "
            "They are left out."
        )
    splits, points, faults = _splits(path, top, entries), _points(path, top), []
    for key, numbers in zip(("val_filenames", "test_filenames"), splits[1:], strict=True):
        if numbers and numbers.isdisjoint(frames):
            faults.append(f'{path}: no image of its "{key}" exists. Put them there, or take that key out.')
    if top.get("ply_file_path") and points is None:
        faults.append(
            f'{path}: its "ply_file_path", {top["ply_file_path"]}, does not exist. Put it there, or take that key out '
            "to train without sparse points."
        )
    train, val, test = ([frames[n] for n in sorted(own) if n in frames] for own in splits)
    return Capture(train, val, test, points, _region(path, top), faults=faults)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path, 256, "a list of frames"))
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a list of frames. Is it the right file?") from None
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Fix that place, or export it again.") from None
    if not isinstance(content, dict) or not isinstance(content.get("frames"), list) or not content["frames"]:
        raise UserError(f'{path} lists no frames. It needs "frames": [{{"file_path": ..., "transform_matrix": ...}}].')
    return content


def _find_images(finder: ImageFinder, listed: list[str], downscale: float) -> tuple[list[Path | None], int]:
    """Those listed or, if none is there, nerfstudio's shrunk copies of them. With their factor."""
    images = [finder.claim(name) for name in listed]
    paths = [PurePosixPath(name.replace("\\", "/")) for name in listed]
    is_one_folder = len({path.parent for path in paths}) == 1
    if any(images) or not is_one_folder or not (chosen := choose_images(finder.root, downscale, paths[0].parent.name)):
        return images, 1
    copies = ImageFinder(chosen[0])
    return [copies.claim(path.name, may_be_converted=True) for path in paths], chosen[1]


def _splits(path: Path, top: dict[str, Any], entries: list[Any]) -> list[set[int]]:
    """The numbers of the frames that train, validate and test."""

    def plain(name: Any) -> PurePosixPath:
        return PurePosixPath(str(name).replace("\\", "/").lower())

    numbers = {plain(entry["file_path"]): number for number, entry in enumerate(entries)}
    finder, splits = ImageFinder(path.parent), []
    by_file = {finder.find(entry["file_path"]): number for number, entry in enumerate(entries)} | {None: None}
    for key in ("train_filenames", "val_filenames", "test_filenames"):
        names = top.get(key) or []
        names = names if isinstance(names, list) else [names]
        found = {str(name): numbers.get(plain(name), by_file.get(finder.find(str(name)))) for name in names}
        if unknown := [name for name, number in found.items() if number is None]:
            raise UserError(f'{path}: "{key}" lists {unknown[0]}, which is the "file_path" of no frame. Fix the list.')
        splits.append({number for number in found.values() if number is not None})
    train, val, test = splits
    return [train or set(range(len(entries))) - val - test, val, test]


def _points(path: Path, top: dict[str, Any]) -> Tensor | None:
    if not top.get("ply_file_path"):
        return None
    if not (file := ImageFinder(path.parent).find(str(top["ply_file_path"]))):
        return None
    vertices = read_ply(file)[0]
    return torch.from_numpy(vertices[np.isfinite(vertices).all(1)])


def _region(path: Path, top: dict[str, Any]) -> list[float] | None:
    keys = FrameKeys({}, {key: top.get(key) for key in ("sphere_center", "sphere_radius")}, str(path))
    radius = keys.number("sphere_radius", is_positive=True)
    return [*keys.array("sphere_center", top, (3,)).tolist(), radius] if radius else None
