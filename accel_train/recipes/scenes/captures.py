"""From a video or a folder of photos to upright images of a size that structure from motion handles well."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from tqdm import tqdm

from accel_train import UserError, import_extra
from accel_train.recipes.image_files import EXIF_ORIENTATION, by_number, list_images, open_upright, opened

JUDGED_AT = 480
"""The longer side at which sharpness is measured: noise is gone there, and blur still shows."""
EXIF_DETAILS, EXIF_FOCAL_PLANE_X_RESOLUTION = 0x8769, 0xA20E


def copy_photos(folder: Path, images: Path, longest_side: int) -> None:
    if not (photos := sorted(list_images(folder), key=by_number)):
        raise UserError(f"{folder} holds no JPEG, PNG, WebP or TIFF images. Convert HEIC and raw files to JPEG first.")
    for number, path in enumerate(tqdm(photos, "Reading photos", leave=False, disable=None)):
        with opened(path) as original:
            exif, is_plain = original.getexif(), original.format in ("JPEG", "PNG") and original.mode == "RGB"
            is_plain &= max(original.size) <= longest_side
            is_plain &= exif.pop(EXIF_ORIENTATION, 1) == 1
            exif.get_ifd(EXIF_DETAILS).pop(EXIF_FOCAL_PLANE_X_RESOLUTION, None)  # it holds for the full size only
            stem = f"{number:04d}-{'_'.join(path.stem.split())}"  # COLMAP's lists end a name at a space
            if is_plain:
                shutil.copyfile(path, images / f"{stem}{'.png' if original.format == 'PNG' else '.jpg'}")
            else:
                _save(open_upright(path), images / f"{stem}.jpg", longest_side, exif=exif)


def copy_sharp_frames(video: Path, images: Path, longest_side: int, count: int) -> None:
    """Cut the video into `count` equal stretches, and take the sharpest frame of each."""
    sharpness = np.array([_sharpness(frame) for frame in _frames(video, "Judging frames")])
    stretches = np.array_split(np.arange(len(sharpness)), max(1, min(count, len(sharpness))))
    chosen = {int(stretch[sharpness[stretch].argmax()]) for stretch in stretches if len(stretch)}
    for number, frame in enumerate(_frames(video, "Saving frames")):
        if number in chosen:  # a phone stores its frames as the sensor lies, with a note of how to turn them
            _save(frame.to_image().rotate(frame.rotation, expand=True), images / f"{number:06d}.jpg", longest_side)
    print(f"Took the {len(chosen)} sharpest of {len(sharpness):,} frames, spread over the video.")


def _frames(video: Path, doing: str) -> Iterator[Any]:
    av = import_extra("av", "video", "Reading a video")
    try:
        # As a file and with no protocols, so that a playlist cannot lead FFmpeg to other files or to the network.
        with video.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
            stream = container.streams.video[0]
            stream.thread_type = "AUTO"
            yield from tqdm(container.decode(stream), doing, stream.frames or None, leave=False, disable=None)
    except (av.FFmpegError, IndexError, OSError) as error:
        reason = getattr(error, "strerror", None) or "it has no picture"
        raise UserError(
            f"Cannot read {video} as a video ({reason}). Give a whole video, or a folder of photos."
        ) from None


def _sharpness(frame: Any) -> float:
    """The variance of the Laplacian."""
    shrink = max(1, max(frame.width, frame.height) / JUDGED_AT)
    small = frame.reformat(int(frame.width / shrink), int(frame.height / shrink), "gray", interpolation="AREA")
    grey = small.to_ndarray().astype(np.float32)
    return float((np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]).var())


def _save(image: PIL.Image.Image, path: Path, longest_side: int, exif: PIL.Image.Exif | bytes = b"") -> None:
    image.thumbnail((longest_side, longest_side), PIL.Image.Resampling.LANCZOS)
    image.save(path, quality=95, subsampling=0, exif=exif)
