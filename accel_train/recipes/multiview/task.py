"""The `multiview` recipe: cameras, depth and points from a few images."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import Data, Image, Media, Progress, Task, UserError
from accel_train.recipes.multiview.baseline import fit_blind_guess
from accel_train.recipes.multiview.budget import AllScenes, ByImageBudget
from accel_train.recipes.multiview.data import (
    GAP,
    VAL_FRAMES,
    VAL_STRIDE,
    Frames,
    TrainingSets,
    ValidationSets,
    jitter_colors,
    split_point,
)
from accel_train.recipes.multiview.geometry import abs_rel, auc30, normalized_targets, pair_errors
from accel_train.recipes.multiview.losses import count_terms, loss_terms
from accel_train.recipes.multiview.matching import match_loss
from accel_train.recipes.multiview.model import HEAD_WIDTH, PATCH, GeometryTransformer
from accel_train.recipes.multiview.recordings import Recording, read_recordings
from accel_train.recipes.multiview.rooms import made_up_room
from accel_train.recipes.scenes.quality import depth_map, heat_map

DEFAULT_ROOMS = (6, 2)
FIRST_HELD_OUT_ROOM = 1_000_000
"""So that the same rooms validate, however many train."""


@dataclass
class Multiview(Task):
    """Cameras, depth and points from a few images. Each scene is a named training set, for --data.weights."""

    data: Path | None = None
    """RGB-D frames as 7-Scenes, ScanNet or TUM have them, or a folder of such. None: made-up rooms."""
    size: tuple[int, int] = (64, 48)
    """Width and height that the model sees: multiples of 8."""
    frames: tuple[int, int] = (2, 4)
    """Fewest and most frames of a training set; drawn for each micro-batch."""
    width: int = 96
    """Channels of a token: a multiple of 32."""
    layers: int = 2
    """Pairs of blocks: one attends within each frame, and one across all."""
    encoder: str | None = None
    """A pretrained DINOv2 as the patch encoder, like facebook/dinov2-small. It is frozen by --freeze's default."""
    repeat_reversed: bool = False
    """Train on each set twice in its step, the second time with its frames reversed."""
    color_jitter: float = 0.2
    """Largest change of brightness, contrast and saturation."""
    turn_degrees: float = 10.0
    """Largest turn of a training camera about each axis; zooming goes with it."""
    image_budget: int | None = None
    """Most images per micro-batch, as in VGGT: more frames, fewer sets. --micro-batches make a step. None: off."""
    rooms: tuple[int, int] | None = field(default=None, kw_only=True)
    """Made-up rooms to train on, and others to validate on. None: 6 and 2, in a shorter run."""

    def __post_init__(self) -> None:
        is_whole = all(side > 0 and side % PATCH == 0 for side in self.size) and self.width % HEAD_WIDTH == 0
        if not is_whole or min(self.width, self.layers) < 1 or not 2 <= self.frames[0] <= self.frames[1]:
            raise UserError(
                "--task.size takes multiples of 8, --task.width a multiple of 32, --task.layers 1 or more, and "
                "--task.frames two numbers in order, from 2."
            )
        if self.rooms and (min(self.rooms) < 1 or self.data):
            raise UserError("--task.rooms takes two numbers from 1, and goes without --task.data.")
        if self.image_budget is not None and self.image_budget < self.frames[1]:
            raise UserError(
                f"--task.image-budget {self.image_budget} has no room for one set of {self.frames[1]} frames. "
                "Raise it, or lower --task.frames."
            )

    def default_settings(self) -> dict[str, Any]:
        clips = {"encoder": 1.0, "blocks": 1.0, "camera_head": 1.0, "depth_head": 1.0, "point_head": 1.0}
        optim = {"name": "muon", "lr": 3e-3, "weight_decay": 0.05, "schedule": "cosine", "warmup": 100}
        return {
            "steps": 3000 if self.data or self.rooms else 1000,
            "batch_size": 8,
            "optim": optim | {"clip_modules": clips, "groups": {"places": {"optimizer": "adamw"}}},
            "freeze": ["encoder.backbone"] if self.encoder else [],
            "loss_weights": {"camera": 5, "depth": 1, "depth_gradient": 1, "points": 1},
            "eval": {"every": 1000},
            "checkpoint": {"leave_out_frozen": True},
            "log": {"every": 50},
            "media": {"samples": 2},
        }

    def build_data(self) -> Data:
        kept = (self.size[0] * 3 // 2, self.size[1] * 3 // 2)  # larger, so that zooming in stays sharp
        # Weights from before the matcher go on without it, and with the two rooms that they were scored on.
        has_matcher = self.data_info.get("has_matcher", not self.has_stored_weights)
        if self.data or not (has_matcher or self.rooms):
            scenes = read_recordings(self.data, kept) if self.data else _made_up_rooms(range(2), kept)
            splits = {name: split_point(name, scene) for name, scene in scenes.items()}
            counts = {name: split - GAP for name, split in splits.items()}
            held_out = [(scene, range(splits[name], len(scene.rgb))) for name, scene in scenes.items()]
        else:
            training, validation = self.rooms or DEFAULT_ROOMS
            scenes = _made_up_rooms(range(training), kept)
            counts = {name: len(scene.rgb) for name, scene in scenes.items()}
            others = _made_up_rooms(range(FIRST_HELD_OUT_ROOM, FIRST_HELD_OUT_ROOM + validation), kept)
            held_out = [(scene, range(0, len(scene.rgb), VAL_STRIDE)) for scene in others.values()]
        train = {
            name: TrainingSets(scene, counts[name], self.size, self.frames, self.turn_degrees)
            for name, scene in scenes.items()
        }
        self.blind_guess = fit_blind_guess(list(train.values()))
        val, info = ValidationSets(held_out, self.size), {"has_matcher": has_matcher}
        if self.image_budget is None:
            return Data(train, val, info=info)
        return Data(
            AllScenes(train), val, info=info, batch_sampler=ByImageBudget(train, self.frames, self.image_budget)
        )

    def build_model(self) -> GeometryTransformer:
        has_matcher = self.data_info.get("has_matcher", False)
        return GeometryTransformer(self.size, self.width, self.layers, self.encoder, has_matcher)

    def counts(self, batch: Frames) -> dict[str, Tensor]:
        return count_terms(batch.depth)  # repeating every set doubles every count, which leaves the shares as they are

    def augment_batch(self, batch: Frames, progress: Progress) -> Frames:
        if self.repeat_reversed:
            batch = Frames(*(torch.cat([values, values.flip(1)]) for values in vars(batch).values()))
        return Frames(
            jitter_colors(batch.images, self.color_jitter), batch.depth, batch.T_world_camera, batch.intrinsics
        )

    def losses(self, model: GeometryTransformer, batch: Frames, progress: Progress) -> dict[str, Tensor]:
        truth = normalized_targets(batch.T_world_camera, batch.intrinsics, batch.depth)
        terms = loss_terms(model(batch.images), truth)
        if model.matcher is not None:
            terms["match"] = match_loss(model.matcher, batch, self.color_jitter)
        return terms

    def metrics(self, model: GeometryTransformer, batch: Frames) -> dict[str, Tensor]:
        found, truth = model(batch.images), normalized_targets(batch.T_world_camera, batch.intrinsics, batch.depth)
        errors = pair_errors(found.rotations, found.positions, truth)
        values = {
            "auc30": auc30(*errors),
            "rotation_deg": errors[0].mean(1),
            "abs_rel": abs_rel(found.depth, truth.depth),
        }
        if not hasattr(self, "blind_guess") or batch.images.shape[1] != VAL_FRAMES:  # not the recipe's own sets
            return values
        return values | {f"{name}_baseline": value for name, value in self.blind_guess.scores(truth).items()}

    def predict_outputs(self, model: GeometryTransformer, batch: Frames) -> dict[str, Tensor]:
        return {name: values for name, values in vars(model(batch.images)).items() if values is not None}

    def visualize(self, model: GeometryTransformer, batch: Frames) -> dict[str, Media]:
        found, truth = model(batch.images), normalized_targets(batch.T_world_camera, batch.intrinsics, batch.depth)
        grids = []
        for images, depth, true, confidence in zip(
            batch.images, found.depth, truth.depth, found.depth_confidence, strict=True
        ):
            both = torch.cat([torch.cat(list(depth), dim=1), torch.cat(list(true), dim=1)])  # one scale of colours
            rows = [torch.cat(list(images), dim=2).permute(1, 2, 0), depth_map(both, (both > 0).float())]
            grids.append(torch.cat([*rows, heat_map(torch.cat(list(1 - 1 / confidence), dim=1))]).permute(2, 0, 1))
        return {"images-depth-truth-confidence": Image(torch.stack(grids))}


def _made_up_rooms(seeds: range, size: tuple[int, int]) -> dict[str, Recording]:
    return {f"room{seed}": made_up_room(seed, size) for seed in seeds}
