"""The one reader of images: photos, renders, masks and depth maps, in any of Pillow's modes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
import psutil
import torch
from torch import Tensor

from accel_train import UserError

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".ppm", ".pgm")
EXIF_ORIENTATION = 0x0112


@dataclass(frozen=True)
class ImageFile:
    path: Path
    size: tuple[int, int]
    """Width and height, as the poses see the image."""
    is_turned: bool
    """Whether its EXIF orientation applies."""


def by_number(path: Path) -> str:
    """A key for sorting, so that frame-9 comes before frame-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


def list_images(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)


@contextmanager
def opened(path: Path) -> Iterator[PIL.Image.Image]:
    """Up to Pillow's limit of 179 million pixels."""
    try:
        with PIL.Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path} ({error}). Save it as PNG or JPEG, or remove it.") from None


def inspect_image(path: Path, stated: tuple[float, float] | None) -> ImageFile:
    """COLMAP poses the pixels as they are stored, so EXIF counts only where the stated shape calls for it."""
    with opened(path) as image:
        (width, height), is_sideways = image.size, image.getexif().get(EXIF_ORIENTATION, 1) in (5, 6, 7, 8)
    if stated is None or has_shape((width, height), stated):
        return ImageFile(path, (width, height), False)
    if is_sideways and has_shape((height, width), stated):
        return ImageFile(path, (height, width), True)
    raise UserError(
        f"{path} is {width}×{height}, but its camera is {stated[0]:g}×{stated[1]:g}: another shape, not only another "
        "size. Was it cropped or turned after the poses were found? Use the images that the poses came from."
    )


def has_shape(size: tuple[int, int], stated: tuple[float, float]) -> bool:
    scale = max(size) / max(stated)
    return all(abs(have - want * scale) <= 1.5 for have, want in zip(size, stated, strict=True))


def as_rgba(image: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's own conversion would clip grey of 16 bits to white, and floats to black."""
    if image.mode == "LAB":
        return image.convert("RGB").convert("RGBA")
    if not image.mode.startswith(("I", "F")):
        return image.convert("RGBA")
    values, white = np.asarray(image).astype(np.float32), 1 if image.mode == "F" else 65535
    if not (values.min() >= -0.01 * white and values.max() <= 1.01 * white):
        raise ValueError(f"its values go from {values.min():g} to {values.max():g}, and 0 to {white} is expected")
    grey = (values * (255 / white)).round().clip(0, 255)
    alpha = 255 * (values != image.info.get("transparency", -1))
    return PIL.Image.fromarray(np.stack([grey, grey, grey, alpha], axis=-1).astype(np.uint8))


def read_rgba(file: ImageFile, size: tuple[int, int]) -> Tensor:
    """(H, W, 4) uint8."""
    with opened(file.path) as image:
        turned = PIL.ImageOps.exif_transpose(image) if file.is_turned else image
        # Pillow weighs colours by alpha as it averages, so no hidden colour bleeds into edges.
        return torch.from_numpy(np.array(as_rgba(turned).resize(size, PIL.Image.Resampling.BOX)))


def open_upright(path: Path) -> PIL.Image.Image:
    """A photo without a pose, as a viewer shows it: turned by its EXIF, and on white."""
    with opened(path) as image:
        upright = as_rgba(PIL.ImageOps.exif_transpose(image))
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def read_upright(path: Path, size: tuple[int, int]) -> Tensor:
    """(H, W, 3) uint8, cropped about its centre to this shape."""
    return torch.from_numpy(np.array(PIL.ImageOps.fit(open_upright(path), size, PIL.Image.Resampling.BOX)))


def read_coverage(file: ImageFile, size: tuple[int, int]) -> Tensor:
    """(H, W) uint8: how much of each pixel a mask covers. It may hold 0 and 1, labels, or only an alpha channel."""
    with opened(file.path) as image:
        turned = PIL.ImageOps.exif_transpose(image) if file.is_turned else image
        if turned.mode.startswith(("I", "F")):
            values = np.asarray(turned) > 0
        else:
            rgba = np.asarray(as_rgba(turned))
            grey = rgba[..., 3] if rgba[..., 3].min() < rgba[..., 3].max() else rgba[..., :3].max(2)
            values = grey > (127 if grey.max() > 200 else 0)  # JPEG leaves faint values around a white shape
        shrunk = PIL.Image.fromarray(values.astype(np.uint8) * 255).resize(size, PIL.Image.Resampling.BOX)
        return torch.from_numpy(np.array(shrunk))


def require_depth_map(path: Path) -> None:
    """From its header alone."""
    with opened(path) as image:
        if not image.mode.startswith("I"):
            raise ValueError("a depth map must be 16-bit grey")


def read_depth(path: Path, units_per_meter: float) -> Tensor:
    """(H, W) in metres, and 0 where there is none."""
    with opened(path) as image:
        values = torch.from_numpy(np.array(image, np.float32))
    return values.where(values < 65535, 0) / units_per_meter


def require_room(size_bytes: int, folder: Path, fix: str) -> None:
    if size_bytes > psutil.virtual_memory().total / 4:
        raise UserError(
            f"The images of {folder} take {size_bytes / 1e9:.1f} GB, over a quarter of this machine's memory. {fix}"
        )
