"""The built-in clips."""

import math

import torch

from accel_train.recipes.motion.bvh import Animation
from accel_train.recipes.motion.clips import FPS
from accel_train.recipes.rotations import from_axis_angle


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
            arm, leg = names.index(f"{side}Arm"), names.index(f"{side}UpLeg")
            swing = sign * (0.2 + 0.35 * stride) * phase.sin()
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
