"""Clips at one rate on one skeleton, from BVH files or made up."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from accel_train import UserError
from accel_train.recipes.motion.bvh import Animation, read_bvh
from accel_train.recipes.motion.skeleton import Skeleton
from accel_train.recipes.rotations import from_6d, from_axis_angle, to_6d

FPS = 30
LEAST_FRAMES = 8


@dataclass(frozen=True)
class Clip:
    """In the world, in metres. With more leading dimensions, a batch of windows."""

    rotations: Tensor  # (T, J, 3, 3), global
    root: Tensor  # (T, 3)


def read_folder(folder: Path, flag: str) -> dict[str, Animation]:
    folder = folder.expanduser()
    paths = sorted(
        path for path in folder.rglob("*") if path.suffix.lower() == ".bvh" and not path.name.startswith(".")
    )
    if not paths:
        raise UserError(f"{flag} {folder} is not a folder with .bvh files. Check the path.")
    return {path.relative_to(folder).with_suffix("").as_posix(): read_bvh(path) for path in paths}


def require_one_skeleton(animations: Mapping[str, Animation]) -> None:
    (first_name, first), *others = animations.items()
    for name, animation in others:
        if (animation.names, animation.parents) != (first.names, first.parents):
            odd = ", ".join(sorted(set(first.names) ^ set(animation.names))[:4])
            raise UserError(
                f"The clips {first_name} and {name} have different skeletons: {len(first.names)} and "
                f"{len(animation.names)} joints{f', and only one has {odd}' * bool(odd)}. "
                "Retarget them to one skeleton, or train on each kind in a folder of its own."
            )


def to_clip(animation: Animation, skeleton: Skeleton) -> Clip:
    joints = [animation.names.index(name) for name in skeleton.names]
    positions, rotations = animation.in_world()
    last = len(positions) - 1
    times = (
        torch.arange(int(last * animation.frame_seconds * FPS + 0.01) + 1) / (animation.frame_seconds * FPS)
    ).clamp(max=last)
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
    return Animation(
        list(skeleton.names), list(skeleton.parents), translations / skeleton.meters_per_unit, local, 1 / FPS
    )


def split_names(names: list[str]) -> tuple[list[str], list[str], list[str]]:
    """Whole clips: a tenth to choose the best model and another tenth to test, by their names and not by the seed."""
    if len(names) < 3:
        raise UserError(f"There are {len(names)} clips, and training, validation and test need one each. Add more.")
    shuffled, tenth = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest()), max(1, len(names) // 10)
    return shuffled[2 * tenth :], shuffled[:tenth], shuffled[tenth : 2 * tenth]


def made_up_walks(count: int = 60, frames: int = 180) -> dict[str, Animation]:
    """A stick figure that walks in curves, each time with another pace, stride and way of holding its arms."""
    joints: list[tuple[str, int, tuple[float, ...]]]
    joints = [("Hips", -1, (0, 0, 0)), ("Spine", 0, (0, 0.2, 0)), ("Neck", 1, (0, 0.3, 0)), ("Head", 2, (0, 0.15, 0))]
    for side, x in (("Left", 1), ("Right", -1)):
        for parent, bones in (
            (1, {"Arm": (0.2 * x, 0.25, 0), "ForeArm": (0, -0.28, 0), "Hand": (0, -0.25, 0)}),
            (0, {"UpLeg": (0.1 * x, -0.05, 0), "Leg": (0, -0.42, 0), "Foot": (0, -0.42, 0)}),
        ):
            for number, (bone, offset) in enumerate(bones.items()):
                joints.append((side + bone, len(joints) - 1 if number else parent, offset))
    names, parents, offsets = (list(column) for column in zip(*joints, strict=True))
    chance, seconds, walks = torch.Generator().manual_seed(0), torch.arange(frames) / FPS, {}
    for number in range(count):
        pace, stride, lean, lift, bend, turn = torch.rand(6, generator=chance).tolist()
        phase, vectors = 2 * math.pi * (0.7 + 0.5 * pace) * seconds, torch.zeros(frames, len(names), 3)
        vectors[:, 0, 1], vectors[:, 1, 0] = (turn - 0.5) * seconds + number, 0.4 * lean + 0.03 * (2 * phase).sin()
        for side, sign in (("Left", 1), ("Right", -1)):
            swing, arm, leg = (
                sign * (0.2 + 0.35 * stride) * phase.sin(),
                names.index(f"{side}Arm"),
                names.index(f"{side}UpLeg"),
            )
            vectors[:, leg, 0], vectors[:, leg + 1, 0] = -swing, (0.5 + 0.6 * stride) * (sign * phase.cos()).relu() ** 2
            vectors[:, arm, 0], vectors[:, arm, 2], vectors[:, arm + 1, 0] = swing, sign * 1.2 * lift, -1.5 * bend
        walk = Animation(names, parents, torch.tensor(offsets).repeat(frames, 1, 1), from_axis_angle(vectors), 1 / FPS)
        # The root moves so that the standing foot stays where it is, on the ground.
        feet = walk.in_world()[0][:, [names.index("LeftFoot"), names.index("RightFoot")]]
        standing = torch.softmax(8 * phase.cos()[:, None, None] * torch.tensor([[-1], [1]]), dim=1)
        walk.translations[:, 0] = -(feet.diff(dim=0, prepend=feet[:1]) * standing).sum(1).cumsum(0)
        walk.translations[:, 0, 1] = -(feet * standing).sum(1)[:, 1]
        walks[f"walk-{number}"] = walk
    return walks
