"""`accel-train poses INPUT --out DIR`"""

import shlex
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
from accel_train.recipes.scenes.captures import EXIF_DETAILS, copy_photos, copy_sharp_frames

MOST_FOR_ALL_PAIRS = 150
"""Of more frames of a video, only neighbours are matched."""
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
        out: A new folder, for images/ and a COLMAP model in sparse/0.
        frames: How many sharp frames to take of a video. Of a folder, all photos are taken.
        longest_side: Larger images are shrunk to this many pixels.
        seed: Of the random choices in matching and mapping.
    """
    if not capture.exists():
        raise UserError(f"{capture} does not exist. Give a video, or a folder of photos.")
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(SCRATCH) for path in out.iterdir())):
        raise UserError(f"{out} exists. Choose a new folder as --out.")
    if frames < 3 or longest_side < 100 or not 0 <= seed < 2**31:
        raise UserError("Give --frames 3 or more, --longest-side 100 or more, and a --seed from 0 to 2147483647.")
    colmap = import_extra("pycolmap", "colmap", "accel-train poses")
    with _scratch_in(out) as scratch:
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
        (sparse := scratch / "sparse" / "0").mkdir(parents=True)
        models[0].write(sparse)
        for part in (images, sparse.parent):
            part.replace(out / part.name)
    print(account(models, names))
    print(f"Wrote {out}. Train on it: accel-train splat --task.data {shlex.quote(str(out))}")


@contextmanager
def _scratch_in(out: Path) -> Iterator[Path]:
    is_new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=out, prefix=SCRATCH)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
    try:
        with folder as name:
            yield Path(name)
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _reconstruct(colmap: Any, scratch: Path, images: Path, seed: int, is_long_video: bool) -> list[Any]:
    """The models that COLMAP finds, the largest first."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # importing it has put in a handler that prints a stack
    colmap.logging.minloglevel, colmap.logging.logtostderr = 3, True
    colmap.set_random_seed(seed)
    database, paths = scratch / "database.db", list_images(images)
    is_one_camera = len(set(map(_camera_of, paths))) == 1
    with _stage("1/3 Finding features"), tqdm(paths, leave=False, disable=None) as bar:
        reader = colmap.ImageReaderOptions(camera_model="OPENCV" if is_one_camera else "SIMPLE_RADIAL")
        for path in bar:  # one at a time, so that their numbers do not depend on which thread is done first
            colmap.extract_features(database, images, [path.name], reader_options=reader)
            reader.existing_camera_id = 1 if is_one_camera else -1
    with _stage("2/3 Matching images"):
        verification = colmap.TwoViewGeometryOptions(ransac={"random_seed": seed})
        match = colmap.match_sequential if is_long_video else colmap.match_exhaustive
        match(database, verification_options=verification)
    with _stage("3/3 Placing cameras"), tqdm(total=len(paths), initial=2, leave=False, disable=None) as bar:
        options = colmap.IncrementalPipelineOptions(random_seed=seed, num_threads=1, min_model_size=3)
        models = colmap.incremental_mapping(database, images, scratch, options, next_image_callback=bar.update)
    return sorted(models.values(), key=lambda model: -model.num_reg_images())


def _camera_of(path: Path) -> tuple[Any, ...]:
    """Its size, and the model and focal length that its EXIF states."""
    with opened(path) as image:
        return image.size, image.getexif().get(0x0110), image.getexif().get_ifd(EXIF_DETAILS).get(0x920A)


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
