"""Clips at one rate on one skeleton."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.data_folders import search
from accel_train.recipes.motion.bvh import Animation, read_bvh
from accel_train.recipes.motion.irregularities import without_calibration
from accel_train.recipes.motion.skeleton import Skeleton
from accel_train.recipes.rotations import from_6d, to_6d

FPS = 30
LEAST_FRAMES = 8


@dataclass(frozen=True)
class Clip:
    """In the world, in metres. With more leading dimensions, a batch of windows."""

    rotations: Tensor  # (T, J, 3, 3), global
    root: Tensor  # (T, 3)


def read_folder(folder: Path, flag: str, cuts_smears: bool = True) -> dict[str, Animation]:
    folder = folder.expanduser()
    paths = [path for path in search(folder) if path.suffix.lower() == ".bvh" and not path.name.startswith(".")]
    if not paths:
        raise UserError(f"{flag} {folder} is not a folder with .bvh files, other than a run's own. Check the path.")
    named = {path.relative_to(folder).with_suffix("").as_posix(): read_bvh(path) for path in paths}
    if len(named) < len(paths):
        raise UserError(f"{flag} {folder} has clips whose names differ in the case of .bvh only. Rename one of each.")
    return without_calibration(named, cuts_smears)


def require_one_skeleton(animations: Mapping[str, Animation]) -> None:
    (first_name, first), *others = animations.items()
    for name, animation in others:
        if (animation.names, animation.parents) != (first.names, first.parents):
            odd = ", ".join(sorted(set(first.names) ^ set(animation.names))[:4])
            raise UserError(
                f"The clips {first_name} and {name} have different skeletons: {len(first.names)} and "
                f"{len(animation.names)} joints{f', and only one has {odd}' if odd else ''}. "
                "Retarget them to one skeleton, or train on each kind in a folder of its own."
            )


def to_clip(animation: Animation, skeleton: Skeleton) -> Clip:
    joints = skeleton.joints_in(animation)
    positions, rotations = animation.in_world()
    last = len(positions) - 1
    stretch = animation.frame_seconds * FPS
    times = (torch.arange(int(last * stretch + 0.01) + 1) / stretch).clamp(max=last)
    before, after, share = times.long(), times.ceil().long(), times.frac()[:, None]
    turned = torch.lerp(to_6d(rotations[before][:, joints]), to_6d(rotations[after][:, joints]), share[..., None])
    root = torch.lerp(positions[before, joints[0]], positions[after, joints[0]], share)
    # A clip in another unit than the set's shows in the length of its bones.
    length = animation.translations.median(0).values[joints[1:]].norm(dim=1).sum()
    return Clip(from_6d(turned), root * torch.tensor(skeleton.offsets).norm(dim=1).sum() / length)


def on_the_ground(clip: Clip, skeleton: Skeleton) -> Clip:
    """Sensors do not tell where a clip begins: this puts its first frame's lowest joint at height 0."""
    up = torch.tensor(skeleton.up)
    return Clip(clip.rotations, clip.root - up * ((skeleton.positions(clip.rotations[0]) + clip.root[0]) @ up).min())


def to_animation(clip: Clip, skeleton: Skeleton) -> Animation:
    parents = clip.rotations[:, list(skeleton.parents)]
    parents[:, 0] = torch.eye(3)
    translations = torch.tensor(skeleton.offsets).repeat(len(clip.root), 1, 1)
    translations[:, 0] = clip.root
    local = parents.transpose(-1, -2) @ clip.rotations
    translations /= skeleton.meters_per_unit
    return Animation(list(skeleton.names), list(skeleton.parents), translations, local, 1 / FPS, skeleton.end_sites)


def split_names(names: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Whole clips: a tenth to choose the best model and another tenth to test, by their names and not by the seed."""
    if len(names) < 3:
        raise UserError(
            f"There are {len(names)} clips, and training, validation and test need one each. Add more, "
            "or only test on them, with --task.test-sets NAME FOLDER."
        )
    shuffled, tenth = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest()), max(1, len(names) // 10)
    return shuffled[2 * tenth :], shuffled[:tenth], shuffled[tenth : 2 * tenth]
