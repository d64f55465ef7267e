"""Bring clips to one rest pose. Exporters give the same joints a T-pose or an A-pose, and y or z as up."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train.recipes.motion.bvh import Animation
from accel_train.recipes.motion.skeleton import find_up, rise_of
from accel_train.recipes.rotations import degrees_between, nearest_rotation, rotate, swing

log = logging.getLogger(__name__)

LEAST_DEGREES = 15
"""Bones differ by less than this between people."""
SHORT_BONE = 0.05
"""Of the longest one. Its direction says nothing."""


def in_one_rest_pose(
    animations: Mapping[str, Animation], training: Sequence[Animation], sensors: Sequence[int]
) -> dict[str, Animation]:
    """That of the most usual training clip. No joint moves, except that a world with another up is turned."""
    directions = torch.stack([F.normalize(_bones(animation), dim=1) for animation in training])
    usual = (directions - directions.median(0).values).square().sum((1, 2)).argmin()
    rest, up, result = _bones(training[int(usual)]), find_up(training, sensors), dict(animations)
    for name, animation in animations.items():
        turns = _turns(rest, _bones(animation), animation.parents)
        if (degrees_between(turns, torch.eye(3)) > LEAST_DEGREES).any():
            rise = rise_of(animation, sensors)
            is_world_turned = (rise @ turns[0] @ up) > (rise @ up) + 0.5
            result[name] = _retargeted(animation, turns, turns[0].T if is_world_turned else torch.eye(3))
    if changed := [name for name in result if result[name] is not animations[name]]:
        log.info(f"{len(changed)} of the clips, such as {changed[0]}, have another rest pose. They are converted.")
    return result


def _bones(animation: Animation) -> Tensor:
    """(J, 3). A root's offset is a place, and so is that of a pelvis below a root that rests."""
    bones, spread = animation.translations.median(0).values, animation.translations.std(0, correction=0).norm(dim=1)
    is_only_child = (torch.tensor(animation.parents) == 0) & (animation.parents.count(0) == 1)
    bones[0] = 0
    bones[is_only_child | (spread > 0.2 * bones.norm(dim=1))] = 0
    return bones.where(bones.norm(dim=1, keepdim=True) > SHORT_BONE * bones.norm(dim=1).max(), 0)


def _turns(rest: Tensor, own: Tensor, parents: Sequence[int]) -> Tensor:
    """(J, 3, 3): for each joint, the rotation that takes its bones from `rest` to `own`."""
    turns: list[Tensor] = []
    is_bone = (rest.norm(dim=1) > 0) & (own.norm(dim=1) > 0)
    for joint, parent in enumerate(parents):
        children = (torch.tensor(parents) == joint) & is_bone
        starts, ends = F.normalize(rest[children], dim=1), F.normalize(own[children], dim=1)
        inherited = turns[parent] if parent >= 0 else torch.eye(3)
        if len(starts) > 1 and torch.linalg.svdvals(starts)[1] > math.sin(math.radians(LEAST_DEGREES)):
            turns.append(nearest_rotation(ends.T @ starts))
        elif len(starts):  # one direction leaves the twist open, so that is the parent's
            turns.append(swing(inherited @ starts[0], ends[0]) @ inherited)
        else:
            turns.append(inherited)
    if parents.count(0) == 1:  # a root that rests has the axes of the pelvis
        turns[0] = turns[parents.index(0)]
    return torch.stack(turns)


def _retargeted(animation: Animation, turns: Tensor, world: Tensor) -> Animation:
    back = torch.stack([world if parent < 0 else turns[parent].T for parent in animation.parents])
    return dataclasses.replace(
        animation,
        translations=rotate(back, animation.translations),
        rotations=back @ animation.rotations @ turns,
        end_sites=[(joint, (torch.tensor(tip).float() @ turns[joint]).tolist()) for joint, tip in animation.end_sites],
    )
