"""The best guess that sees no image: one motion of the camera and one depth map, fitted on the training frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accel_train.recipes.constants import beside
from accel_train.recipes.multiview.data import VAL_FRAMES, VAL_STRIDE, TrainingSets, fixed_set
from accel_train.recipes.multiview.geometry import Geometry, abs_rel, auc30, normalized_targets, pair_errors

MOST_SETS, MOST_DEPTH_MAPS = 400, 64


@dataclass(frozen=True)
class BlindGuess:
    rotations: Tensor  # (S, 3, 3), with `positions` the best for auc30
    positions: Tensor  # (S, 3)
    typical_rotations: Tensor  # (S, 3, 3), the best for rotation_deg
    depth: Tensor  # (H, W)

    def scores(self, truth: Geometry) -> dict[str, Tensor]:
        def for_each(values: Tensor, like: Tensor) -> Tensor:
            return beside(like, values).expand_as(like)

        positions = for_each(self.positions, truth.positions)
        return {
            "auc30": auc30(*pair_errors(for_each(self.rotations, truth.rotations), positions, truth)),
            "rotation_deg": pair_errors(for_each(self.typical_rotations, truth.rotations), positions, truth)[0].mean(1),
            "abs_rel": abs_rel(for_each(self.depth, truth.depth), truth.depth),
        }


def fit_blind_guess(scenes: Sequence[TrainingSets]) -> BlindGuess:
    """Of the motions in training sets that are spaced like the validation sets, the one that fits all others best."""
    stride = math.ceil(sum(map(len, scenes)) / MOST_SETS)
    firsts = [(scene, first) for scene in scenes for first in range(0, len(scene), stride)]
    steps = VAL_STRIDE * torch.arange(VAL_FRAMES)
    sets = [(scene, first + steps) for scene, first in firsts if first + int(steps[-1]) < len(scene)]
    sets = sets or [(scene, torch.linspace(0, len(scene) - 1, VAL_FRAMES).long()) for scene in scenes]
    poses = torch.stack([scene.recording.T_world_camera[frames] for scene, frames in sets])
    truth = normalized_targets(poses, torch.ones(*poses.shape[:2], 4), torch.ones(*poses.shape[:2], 1, 1))

    # Each motion also with less of its turning, down to none.
    at_rest = torch.eye(3).expand_as(truth.rotations)
    halfway = torch.linalg.svd(truth.rotations + at_rest)
    rotations = torch.cat([truth.rotations, halfway.U @ halfway.Vh, at_rest])
    positions = truth.positions.repeat(3, 1, 1)
    areas, degrees = torch.zeros(2, len(rotations))
    for number, (turns, places) in enumerate(zip(rotations, positions, strict=True)):
        errors = pair_errors(turns[None], places[None], truth)
        areas[number], degrees[number] = auc30(*errors).mean(), errors[0].mean()

    some = sets[:: math.ceil(len(sets) / MOST_DEPTH_MAPS)]
    maps = torch.cat([fixed_set(scene.recording, frames[:1], scene.size).depth for scene, frames in some])
    maps = maps.where(maps > 0, torch.nan)
    depth = (maps / maps.flatten(1).nanmedian(1).values[:, None, None]).nanmedian(0).values.nan_to_num(1)
    return BlindGuess(rotations[areas.argmax()], positions[areas.argmax()], rotations[degrees.argmin()], depth)
