"""From a folder of photos to upright images of a size that structure from motion handles well, with their masks."""

import shutil
from pathlib import Path

import PIL.Image
import PIL.ImageChops
import PIL.ImageOps
from tqdm import tqdm

from accel_train import UserError
from accel_train.recipes.image_files import (
    EXIF_ORIENTATION,
    ImageFile,
    as_rgba,
    by_number,
    has_shape,
    inspect_image,
    list_images,
    opened,
    read_coverage,
)
from accel_train.recipes.scenes.masks import MaskFinder

EXIF_DETAILS, EXIF_FOCAL_PLANE_X_RESOLUTION = 0x8769, 0xA20E


def copy_photos(folder: Path, images: Path, longest_side: int) -> None:
    """Any masks go into `masks` beside `images`, under the photos' new names."""
    if not (photos := sorted(list_images(folder), key=by_number)):
        raise UserError(f"{folder} holds no JPEG, PNG, WebP or TIFF images. Convert HEIC and raw files to JPEG first.")
    finder = MaskFinder(folder)
    masks = [finder.beside(path) for path in photos]
    if fault := finder.describe_strays():
        raise UserError(fault)
    for number, path in enumerate(tqdm(photos, "Reading photos", leave=False, disable=None)):
        stem = f"{number:04d}-{'_'.join(path.stem.split())}"  # COLMAP's lists end a name at a space
        copied = _copy_photo(path, images, stem, longest_side)
        if mask := masks[number]:
            images.with_name("masks").mkdir(exist_ok=True)
            _upright_mask(mask, path, copied).save(images.with_name("masks") / f"{copied.name}.png")


def _copy_photo(path: Path, images: Path, stem: str, longest_side: int) -> Path:
    with opened(path) as original:
        is_plain = original.format in ("JPEG", "PNG") and original.mode == "RGB" and not original.has_transparency_data
        if is_plain and max(original.size) <= longest_side and original.getexif().get(EXIF_ORIENTATION, 1) == 1:
            return Path(shutil.copyfile(path, images / f"{stem}{'.png' if original.format == 'PNG' else '.jpg'}"))
        upright, exif = as_rgba(PIL.ImageOps.exif_transpose(original)), original.getexif()
        exif.pop(EXIF_ORIENTATION, None)
        exif.get_ifd(EXIF_DETAILS).pop(EXIF_FOCAL_PLANE_X_RESOLUTION, None)  # it holds for the full size only
        if upright.getchannel("A").getextrema() == (255, 255):
            return save_image(upright.convert("RGB"), images / f"{stem}.jpg", longest_side, exif)
        return save_image(upright, images / f"{stem}.png", longest_side, exif)


def _upright_mask(mask: Path, photo: Path, copied: Path) -> PIL.Image.Image:
    """One of the shape of the photo's stored pixels lies as they do. Another must be upright already."""
    with opened(photo) as original, opened(copied) as upright, opened(mask) as given:
        orientation = original.getexif().get(EXIF_ORIENTATION, 1) if has_shape(given.size, original.size) else 1
        file = ImageFile(mask, given.size, False) if orientation != 1 else inspect_image(mask, upright.size)
        coverage = PIL.Image.fromarray(read_coverage(file, file.size).numpy())
        coverage.getexif()[EXIF_ORIENTATION] = orientation
        return PIL.ImageOps.exif_transpose(coverage).resize(upright.size, PIL.Image.Resampling.BOX)


def save_image(image: PIL.Image.Image, path: Path, longest_side: int, exif: PIL.Image.Exif | bytes = b"") -> Path:
    image.thumbnail((longest_side, longest_side), PIL.Image.Resampling.LANCZOS)
    image.save(path, quality=95, subsampling=0, exif=exif)
    return path


def write_feature_masks(images: Path, folder: Path) -> bool:
    """For COLMAP: black where a photo is masked or transparent. Returns whether any is."""
    is_any_masked = False
    for path in list_images(images):
        with opened(path) as image:
            kept = (
                as_rgba(image).getchannel("A") if image.has_transparency_data else PIL.Image.new("L", image.size, 255)
            )
        if (mask := images.with_name("masks") / f"{path.name}.png").is_file():
            with opened(mask) as given:
                kept = PIL.ImageChops.darker(kept, given)
        kept.point(lambda value: 255 * (value > 127)).save(folder / f"{path.name}.png")
        is_any_masked |= kept.getextrema() != (255, 255)
    return is_any_masked
