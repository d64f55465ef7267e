"""From a folder of posed images to the views of each split."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from accel_train import UserError
from accel_train.recipes.scenes.colmap import find_models, read_colmap
from accel_train.recipes.scenes.images import Frame, read_rgba, require_room
from accel_train.recipes.scenes.transforms import read_transforms
from accel_train.recipes.scenes.views import Scene, View

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")


def load_scene(path: Path, downscale: float, val_views: int) -> Scene:
    path, points, shrink = path.expanduser(), None, downscale
    if (frames := _find_transforms(path)) is None:
        posed, points, shrunk = read_colmap(path, downscale)
        frames, shrink = {"train": posed, "val": [], "test": []}, max(1, downscale / shrunk)
    if not frames["val"]:
        frames["train"], frames["val"] = _hold_out(frames["train"], val_views)
    if len(frames["train"]) < 2:
        raise UserError(f"{path} has {len(frames['train'])} training image, and a scene needs at least two. Add more.")

    def size_of(frame: Frame) -> tuple[int, int]:
        return max(1, round(frame.file.size[0] / shrink)), max(1, round(frame.file.size[1] / shrink))

    needed = sum(4 * width * height for split in frames.values() for width, height in map(size_of, split))
    require_room(needed, path, f"Shrink them with --task.downscale {2 * downscale:g}.")

    def read(frame: Frame) -> View:
        return View(frame.camera.resized(*size_of(frame)), read_rgba(frame.file, size_of(frame)), frame.points)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        train, val, test = (list(pool.map(read, frames[split])) for split in SPLITS)
    log.info(f"{path}: {len(train)} training, {len(val)} validation and {len(test)} test views.")
    return Scene(train, val, test, points)


def _find_transforms(path: Path) -> dict[str, list[Frame]] | None:
    """None for a COLMAP project."""
    if not path.exists():
        raise UserError(
            f"--task.data {path} does not exist. Give the folder that holds transforms*.json or COLMAP's sparse/."
        )
    if path.is_file():
        return read_transforms(path)
    if (path / "transforms_train.json").is_file():
        files = {split: path / f"transforms_{split}.json" for split in SPLITS}
        return {split: read_transforms(file)["train"] if file.is_file() else [] for split, file in files.items()}
    if (path / "transforms.json").is_file():
        return read_transforms(path / "transforms.json")
    if find_models(path):
        return None
    inner = next(path.glob("*/transforms*.json"), None)
    hint = f"Did you mean {inner.parent}?" if inner else "Give the folder that holds one."
    raise UserError(f"--task.data {path} holds neither a transforms*.json nor a COLMAP model. {hint}")


def _hold_out(frames: list[Frame], wanted: int) -> tuple[list[Frame], list[Frame]]:
    """Evenly spread, and at most one in eight."""
    count = min(wanted, max(len(frames) // 8, len(frames) > 2))
    chosen = {int((number + 0.5) * len(frames) / count) for number in range(count)}
    return [f for i, f in enumerate(frames) if i not in chosen], [f for i, f in enumerate(frames) if i in chosen]
