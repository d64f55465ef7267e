"""What exporters put into BVH clips that is not the motion of a rigid skeleton."""

import dataclasses
import logging
import math
from collections.abc import Mapping

import torch

from accel_train.recipes.motion.bvh import Animation
from accel_train.recipes.motion.skeleton import Skeleton

log = logging.getLogger(__name__)

FRAMES_TO_COMPARE = 10
MOST_SMEARED, TIMES_USUAL_IF_SMEARED = 6, 2
"""A filter may have spread the jump over so many frames."""
LEAST_JUMP, TIMES_USUAL = 0.1, 5
"""As a share of the joints' mean distance from their middle, and as a multiple of the steps that follow."""
LEAST_SLIDE_METERS = 0.01


def calibration_frames(animation: Animation, cuts_smears: bool = True) -> int:
    """How many frames at the start hold one pose, like a T-pose at the origin, from which the motion jumps away."""
    positions = animation.in_world()[0]
    size = float((positions[0] - positions[0].mean(0)).norm(dim=1).mean())
    steps = positions.diff(dim=0).norm(dim=2).mean(1)
    held = int((steps <= 1e-5 * size).cumprod(0).sum())
    for smeared in (0, MOST_SMEARED) if cuts_smears else (0,):
        following = steps[held + 1 + smeared :][:FRAMES_TO_COMPARE]
        usual = float(following.quantile(0.8)) if len(following) else math.inf
        if usual < math.inf and steps[held] > max(LEAST_JUMP * size, TIMES_USUAL * usual):
            is_fast = steps[held:][: smeared + 1] > max(1e-3 * size, TIMES_USUAL_IF_SMEARED * usual)
            return held + int(is_fast.cumprod(0).sum())
    return 0


def without_calibration(animations: Mapping[str, Animation], cuts_smears: bool) -> dict[str, Animation]:
    starts = {name: calibration_frames(animation, cuts_smears) for name, animation in animations.items()}
    if found := [name for name, start in starts.items() if start]:
        log.info(f"{len(found)} of the clips, such as {found[0]}, start with a calibration frame. It is left out.")
    return {
        name: dataclasses.replace(
            animation,
            translations=animation.translations[starts[name] :],
            rotations=animation.rotations[starts[name] :],
        )
        for name, animation in animations.items()
    }


def mention_sliding_joints(animations: Mapping[str, Animation], skeleton: Skeleton) -> None:
    slides = []
    for animation in animations.values():
        bones = animation.translations[:, skeleton.joints_in(animation)[1:]]
        slides.append((bones - bones.median(0).values).norm(dim=2).amax(0) * skeleton.meters_per_unit)
    meters, clips = torch.stack(slides).max(0)
    order = [joint for joint in meters.argsort(descending=True).tolist() if meters[joint] > LEAST_SLIDE_METERS]
    if order:
        names = ", ".join(skeleton.names[joint + 1] for joint in order[:6])
        log.warning(
            f"{len(order)} joints slide along position channels ({names}), by up to {100 * meters[order[0]]:.0f} cm in "
            f"{list(animations)[clips[order[0]]]}. Bones are made rigid here, so that part of the motion is lost."
        )
