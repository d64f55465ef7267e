"""The files of a COLMAP model, binary or text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from accel_train import UserError, import_extra
from accel_train.recipes.text_files import read_text

NAMES = ("cameras", "images", "points3D")
MOST_MIB = 2048


@dataclass(frozen=True)
class Intrinsics:
    model: str
    size: tuple[int, int]
    parameters: list[float]


@dataclass(frozen=True)
class PosedImage:
    name: str
    intrinsics: Intrinsics
    pose: list[float]
    """World to camera: a quaternion (w, x, y, z), and a translation."""
    point_ids: list[int]


@dataclass(frozen=True)
class Model:
    images: list[PosedImage]
    points: dict[int, Any]


def read_model(folder: Path) -> Model:
    try:
        is_binary = (folder / "cameras.bin").is_file() and not (folder / "images.txt").is_file()
        is_binary |= all((folder / f"{name}.bin").is_file() for name in NAMES)
        return _read_binary(folder) if is_binary else _read_text(folder)
    except (ValueError, RuntimeError, IndexError, MemoryError, OSError) as error:
        cause = re.sub(r"\[\w+\.\w+:\d+\] ", "", str(error))[:200]
        raise UserError(
            f"Cannot read the COLMAP model {folder} ({cause}). It needs whole cameras, images and points3D files."
        ) from None


def _read_binary(folder: Path) -> Model:
    pycolmap = import_extra("pycolmap", "colmap", "Reading a binary COLMAP model")
    _require_whole_records(folder)
    model, images = pycolmap.Reconstruction(folder), []
    if (folder / "cameras.bin").stat().st_size < 8 + sum(24 + 8 * len(c.params) for c in model.cameras.values()):
        raise ValueError("cameras.bin is cut short")
    for image in (image for image in model.images.values() if image.has_pose):
        camera, pose = image.camera, image.cam_from_world()
        intrinsics = Intrinsics(camera.model.name, (camera.width, camera.height), camera.params.tolist())
        seen = [spot.point3D_id for spot in image.get_observation_points2D()]
        images.append(PosedImage(image.name, intrinsics, [*np.roll(pose.rotation.quat, 1), *pose.translation], seen))
    return Model(images, {number: point.xyz for number, point in sorted(model.points3D.items())})


def _require_whole_records(folder: Path) -> None:
    """pycolmap reads on past the end of a binary file that is cut short: it then hangs, or makes values up."""
    if (folder / "cameras.bin").stat().st_size < 8:
        raise ValueError("cameras.bin is cut short")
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


def _read_text(folder: Path) -> Model:
    """pycolmap ends a name at its first space, and loses its place where a converter left the blank lines out."""
    cameras: dict[int, Intrinsics] = {}
    images: list[PosedImage] = []
    points = {}
    if not (folder / "images.txt").is_file():
        raise ValueError("images.txt is missing")
    for name in (name for name in NAMES if (folder / f"{name}.txt").is_file()):
        for number, line in _lines(folder / f"{name}.txt"):
            words = line.split()
            try:
                if name == "cameras":
                    size = int(float(words[2])), int(float(words[3]))
                    cameras[int(words[0])] = Intrinsics(words[1].upper(), size, _finite(words[4:]))
                elif name == "points3D":
                    points[int(words[0])] = _finite([words[1], words[2], words[3]])
                elif len(words) % 3 == 0 and re.fullmatch(r"-?\d+(\.0*)?", words[-1]):  # x, y and a point, many times
                    images[-1].point_ids.extend(int(float(word)) for word in words[2::3])
                else:
                    file = line.split(maxsplit=9)[9].strip('"')
                    images.append(PosedImage(file, cameras[int(words[8])], _finite(words[1:8]), []))
            except KeyError:
                raise ValueError(f"line {number} of {name}.txt names a camera that cameras.txt lacks") from None
            except (ValueError, IndexError, OverflowError):
                raise ValueError(f"line {number} of {name}.txt, {line[:50]!r}, is not whole") from None
    return Model(images, dict(sorted(points.items())))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    text = read_text(path, MOST_MIB, "a text file of COLMAP", errors="surrogateescape")
    for number, line in enumerate(text.splitlines(), 1):
        if (line := line.strip(" \t\x1a")) and not line.startswith("#"):
            yield number, line


def _finite(words: list[str]) -> list[float]:
    if not np.isfinite(values := [float(word) for word in words]).all():
        raise ValueError
    return values
