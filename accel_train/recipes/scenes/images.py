"""Read photos and renders, as people save them, into 8-bit RGBA."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
import psutil
import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.scenes.cameras import Camera

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
EXIF_ORIENTATION = 0x0112
READ_ERRORS = (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError)


class ImageFinder:
    """Finds a listed image whatever its slashes, its letter case, or the extension that the list left out."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries: dict[Path, dict[str, Path]] = {}

    def find(self, listed: str) -> Path | None:
        path = self.root / listed.replace("\\", "/")
        # A list from another machine may hold absolute paths: then the last folder and the name decide.
        for folder in (path.parent, self.root / path.parent.name):
            if (folder / path.name).is_file():
                return folder / path.name
            if folder not in self._entries:
                self._entries[folder] = {
                    entry.name.lower(): entry for entry in sorted(folder.glob("*")) if entry.is_file()
                }
            for suffix in ("", *SUFFIXES):
                if found := self._entries[folder].get(path.name.lower() + suffix):
                    return found
        return None


@dataclass(frozen=True)
class ImageFile:
    path: Path
    size: tuple[int, int]
    """Width and height, as the poses see the image."""
    is_turned: bool
    """Whether its EXIF orientation applies."""


@dataclass(frozen=True)
class Frame:
    camera: Camera
    """At the size of the file."""
    file: ImageFile
    points: Tensor | None = None
    """(N, 3): the sparse points that structure from motion saw in it."""


def inspect_image(path: Path, stated: tuple[float, float] | None) -> ImageFile:
    """COLMAP poses the pixels as they are stored, so EXIF counts only where the stated shape calls for it."""
    try:
        with PIL.Image.open(path) as image:
            (width, height), is_sideways = image.size, image.getexif().get(EXIF_ORIENTATION, 1) in (5, 6, 7, 8)
    except READ_ERRORS as error:
        raise _unreadable(path, error) from None
    if stated is None or _has_shape((width, height), stated):
        return ImageFile(path, (width, height), False)
    if is_sideways and _has_shape((height, width), stated):
        return ImageFile(path, (height, width), True)
    raise UserError(
        f"{path} is {width}×{height}, but its camera is {stated[0]:g}×{stated[1]:g}: another shape, not only another "
        "size. Was it cropped or turned after the poses were found? Use the images that the poses came from."
    )


def _has_shape(size: tuple[int, int], stated: tuple[float, float]) -> bool:
    scale = max(size) / max(stated)
    return all(abs(have - want * scale) <= 1.5 for have, want in zip(size, stated, strict=True))


def read_rgba(file: ImageFile, size: tuple[int, int]) -> Tensor:
    try:
        with PIL.Image.open(file.path) as opened:
            image = PIL.ImageOps.exif_transpose(opened) if file.is_turned else opened
            if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
                image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            # Pillow weighs colours by alpha as it averages, so no hidden colour bleeds into edges.
            return torch.from_numpy(np.array(image.convert("RGBA").resize(size, PIL.Image.Resampling.BOX)))
    except READ_ERRORS as error:
        raise _unreadable(file.path, error) from None


def read_upright(path: Path, size: tuple[int, int]) -> Tensor:
    """(H, W, 3): a photo without a pose, as a viewer shows it, cropped about its centre to this shape."""
    try:
        with PIL.Image.open(path) as image:
            upright = PIL.ImageOps.exif_transpose(image).convert("RGB")
            return torch.from_numpy(np.array(PIL.ImageOps.fit(upright, size, PIL.Image.Resampling.BOX)))
    except READ_ERRORS as error:
        raise _unreadable(path, error) from None


def require_room(size_bytes: int, folder: Path, fix: str) -> None:
    if size_bytes > psutil.virtual_memory().total / 4:
        raise UserError(
            f"The images of {folder} take {size_bytes / 1e9:.1f} GB, over a quarter of this machine's memory. {fix}"
        )


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read the image {path} ({error}). Replace it, or remove it to go without that frame.")
