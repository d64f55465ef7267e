"""`accel-train poses INPUT --out DIR`"""

import os
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

from accel_train import UserError, import_extra
from accel_train.recipes.image_files import list_images, opened
from accel_train.recipes.scenes.captures import EXIF_DETAILS, copy_photos, write_feature_masks
from accel_train.recipes.scenes.videos import copy_sharp_frames

MOST_FOR_ALL_PAIRS = 150
"""Of more frames of a video, only neighbours are matched."""
EXIF_MODEL, EXIF_FOCAL_LENGTH, EXIF_FOCAL_LENGTH_IN_35MM, EXIF_DIGITAL_ZOOM = 0x0110, 0x920A, 0xA405, 0xA404
ENOUGH = 0.8
SCRATCH = ".partial-"
ADVICE = (
    "Photos need sharp, textured, still surfaces, and each should share two thirds of its picture with the next. Walk "
    "around the subject instead of turning on the spot, and keep the zoom fixed. For a video, try more --frames."
)


def poses(capture: Path, /, out: Path, frames: int = 80, longest_side: int = 1600, seed: int = 0) -> None:
    """Find the camera poses of a video or a folder of photos, and write a scene for splat, radiance and surface.

    Args:
        capture: A video, or a folder of photos.
        out: A new folder, for images/, any masks/, and a COLMAP model in sparse/0.
        frames: How many sharp frames to take of a video. Of a folder, all photos are taken.
        longest_side: Larger images are shrunk to this many pixels.
        seed: Of the random choices in matching and mapping.
    """
    if not capture.exists():
        raise UserError(f"{capture} does not exist. Give a video, or a folder of photos.")
    _require_unused(out)
    if frames < 3 or longest_side < 100 or not 0 <= seed < 2**31:
        raise UserError("Give --frames 3 or more, --longest-side 100 or more, and a --seed from 0 to 2147483647.")
    colmap = import_extra("pycolmap", "colmap", "accel-train poses")
    with _scratch_near(out) as scratch_name:
        scratch = Path(scratch_name)
        (images := scratch / "images").mkdir(parents=True)
        if capture.is_dir():
            has_inner = not list_images(capture) and (capture / "images").is_dir()
            copy_photos(capture / "images" if has_inner else capture, images, longest_side)
        else:
            copy_sharp_frames(capture, images, longest_side, frames)
        names = [path.name for path in list_images(images)]
        if len(names) < 3:
            raise UserError(f"{capture} has {len(names)} of the 3 images that are the least. About 50 are good.")
        models = _reconstruct(colmap, scratch, images, seed, capture.is_file() and len(names) > MOST_FOR_ALL_PAIRS)
        if not models or models[0].num_reg_images() < 3:
            raise UserError(f"No poses were found for the {len(names)} images of {capture}. {ADVICE}")
        (largest := scratch / "largest").mkdir()
        models[0].write(largest)
        _copy_scene(images, largest, out)
    print(account(models, names))
    print(f"Wrote {out}. Train on it: accel-train splat --task.data {shlex.quote(str(out))}")


def _require_unused(out: Path) -> None:
    if os.path.lexists(out) and (not out.is_dir() or any(not path.name.startswith(SCRATCH) for path in out.iterdir())):
        raise UserError(f"{out} exists. Choose a new folder as --out.")


def _scratch_near(out: Path) -> tempfile.TemporaryDirectory[str]:
    """In the nearest folder that exists: that proves that `out` can be written, and a failure leaves no empty one."""
    try:
        nearest = next(folder for folder in (out, *out.absolute().parents) if os.path.lexists(folder))
        return tempfile.TemporaryDirectory(dir=nearest, prefix=SCRATCH)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None


def _copy_scene(images: Path, model: Path, out: Path) -> None:
    """cameras.bin makes a folder a scene, so it comes last: what a kill leaves is never taken for a whole one."""
    _require_unused(out)  # minutes have passed
    try:
        for folder in filter(Path.is_dir, (images, images.with_name("masks"))):
            shutil.copytree(folder, out / folder.name)
        (target := out / "sparse" / "0").mkdir(parents=True)
        for file in sorted(model.iterdir(), key=lambda file: file.name == "cameras.bin"):
            shutil.copyfile(file, target / file.name)
    except OSError as error:
        raise UserError(f"Cannot write all of {out}: {error}. Choose another --out.") from None


def _reconstruct(colmap: Any, scratch: Path, images: Path, seed: int, is_long_video: bool) -> list[Any]:
    """The models that COLMAP finds, the largest first."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # importing it has put in a handler that prints a stack
    colmap.logging.minloglevel, colmap.logging.logtostderr = 3, True
    colmap.set_random_seed(seed)
    database, paths = scratch / "database.db", list_images(images)
    cameras = list(map(_camera_of, paths))
    distinct = list(dict.fromkeys(cameras))  # COLMAP numbers them in this order, from 1
    (masks := scratch / "feature-masks").mkdir()
    with _stage("1/3 Finding features"), tqdm(paths, leave=False, disable=None) as bar:
        reader = colmap.ImageReaderOptions(camera_model="OPENCV" if len(distinct) == 1 else "SIMPLE_RADIAL")
        if write_feature_masks(images, masks):
            reader.mask_path = masks
        # One at a time, so that their numbers do not depend on which thread is done first.
        for number, (path, camera) in enumerate(zip(bar, cameras, strict=True)):
            reader.existing_camera_id = 1 + distinct.index(camera) if camera in cameras[:number] else -1
            colmap.extract_features(database, images, [path.name], reader_options=reader)
    with _stage("2/3 Matching images"):
        verification = colmap.TwoViewGeometryOptions(ransac={"random_seed": seed})
        match = colmap.match_sequential if is_long_video else colmap.match_exhaustive
        match(database, verification_options=verification)
    with _stage("3/3 Placing cameras"), tqdm(total=len(paths), initial=2, leave=False, disable=None) as bar:
        options = colmap.IncrementalPipelineOptions(random_seed=seed, num_threads=1, min_model_size=3)
        models = colmap.incremental_mapping(database, images, scratch, options, next_image_callback=bar.update)
    return sorted(models.values(), key=lambda model: -model.num_reg_images())


def _camera_of(path: Path) -> tuple[Any, ...]:
    """Its size, and what its EXIF states of the camera. A zoom that crops changes only the last two of those."""
    with opened(path) as image:
        details = image.getexif().get_ifd(EXIF_DETAILS)
        zoom = float(details.get(EXIF_DIGITAL_ZOOM) or 1)
        lens = details.get(EXIF_FOCAL_LENGTH), details.get(EXIF_FOCAL_LENGTH_IN_35MM), round(zoom, 3) if zoom > 1 else 1
        return image.size, image.getexif().get(EXIF_MODEL), *map(str, lens)


@contextmanager
def _stage(name: str) -> Iterator[None]:
    print(f"{name} ...", flush=True)
    began = time.monotonic()
    yield
    print(f"    {time.monotonic() - began:.0f} seconds", flush=True)


def account(models: list[Any], names: list[str]) -> str:
    """How many images have a pose, and what to do if few do."""
    model = models[0]
    posed = {model.images[number].name for number in model.reg_image_ids()}
    lines = [
        f"{len(posed)} of {len(names)} images have a pose. {model.num_points3D():,} points fit them to "
        f"{model.compute_mean_reprojection_error():.2f} pixels."
    ]
    if lost := [name for name in names if name not in posed]:
        lines.append(f"Without one: {', '.join(lost[:8])}{f' and {len(lost) - 8} more' if len(lost) > 8 else ''}.")
    if len(posed) < ENOUGH * len(names):
        apart = f"The images fall into {len(models)} groups that share too little. " if len(models) > 1 else ""
        lines.append(f"That is few. {apart}{ADVICE}")
    return "\n".join(lines)


def main(arguments: list[str]) -> None:
    tyro.cli(poses, args=arguments, prog="accel-train poses")
