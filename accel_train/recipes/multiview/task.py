"""The `multiview` recipe: cameras, depth and points from a few images, in one forward pass."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import Data, Image, Media, Progress, Task, UserError
from accel_train.recipes.multiview.budget import AllScenes, ByImageBudget
from accel_train.recipes.multiview.data import GAP, Frames, TrainingSets, ValidationSets, jitter_colors, split_point
from accel_train.recipes.multiview.geometry import abs_rel, auc30, normalized_targets, pair_errors
from accel_train.recipes.multiview.losses import count_terms, loss_terms
from accel_train.recipes.multiview.model import HEAD_WIDTH, PATCH, GeometryTransformer
from accel_train.recipes.multiview.recordings import read_recordings
from accel_train.recipes.multiview.rooms import made_up_room
from accel_train.recipes.scenes.quality import depth_map, heat_map


@dataclass
class Multiview(Task):
    """Cameras, depth and points from a few images. Each scene is a named training set, for --data.weights."""

    data: Path | None = None
    """RGB-D frames as 7-Scenes, ScanNet or TUM have them, or a folder of such. None: two made-up rooms."""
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

    def __post_init__(self) -> None:
        is_whole = all(side > 0 and side % PATCH == 0 for side in self.size) and self.width % HEAD_WIDTH == 0
        if not is_whole or min(self.width, self.layers) < 1 or not 2 <= self.frames[0] <= self.frames[1]:
            raise UserError(
                "--task.size takes multiples of 8, --task.width a multiple of 32, --task.layers 1 or more, and "
                "--task.frames two numbers in order, from 2."
            )
        if self.image_budget is not None and self.image_budget < self.frames[1]:
            raise UserError(
                f"--task.image-budget {self.image_budget} has no room for one set of {self.frames[1]} frames. "
                "Raise it, or lower --task.frames."
            )

    def default_settings(self) -> dict[str, Any]:
        clips = {"encoder": 1.0, "blocks": 1.0, "camera_head": 1.0, "depth_head": 1.0, "point_head": 1.0}
        optim = {"name": "muon", "lr": 3e-3, "weight_decay": 0.05, "schedule": "cosine", "warmup": 100}
        return {
            "steps": 3000 if self.data else 1000,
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
        scenes = (
            read_recordings(self.data, kept) if self.data else {f"room{n}": made_up_room(n, kept) for n in range(2)}
        )
        train = {
            name: TrainingSets(scene, split_point(name, scene) - GAP, self.size, self.frames, self.turn_degrees)
            for name, scene in scenes.items()
        }
        val = ValidationSets(scenes, self.size)
        if self.image_budget is None:
            return Data(train, val)
        return Data(AllScenes(train), val, batch_sampler=ByImageBudget(train, self.frames, self.image_budget))

    def build_model(self) -> GeometryTransformer:
        return GeometryTransformer(self.size, self.width, self.layers, self.encoder)

    def counts(self, batch: Frames) -> dict[str, Tensor]:
        return count_terms(batch.depth)  # repeating every set doubles every count, which leaves the shares as they are

    def augment_batch(self, batch: Frames, progress: Progress) -> Frames:
        if self.repeat_reversed:
            batch = Frames(*(torch.cat([values, values.flip(1)]) for values in vars(batch).values()))
        return Frames(
            jitter_colors(batch.images, self.color_jitter), batch.depth, batch.T_world_camera, batch.intrinsics
        )

    def losses(self, model: GeometryTransformer, batch: Frames, progress: Progress) -> dict[str, Tensor]:
        return loss_terms(model(batch.images), normalized_targets(batch.T_world_camera, batch.intrinsics, batch.depth))

    def metrics(self, model: GeometryTransformer, batch: Frames) -> dict[str, Tensor]:
        """The baseline is a constant depth, and cameras that do not move."""
        found, truth = model(batch.images), normalized_targets(batch.T_world_camera, batch.intrinsics, batch.depth)
        at_rest = found.rotations[:, :1].expand_as(found.rotations), torch.zeros_like(found.positions)
        guesses = {
            "": (found.rotations, found.positions, found.depth),
            "_baseline": (*at_rest, torch.ones_like(found.depth)),
        }
        values: dict[str, Tensor] = {}
        for suffix, (rotations, positions, depth) in guesses.items():
            errors = pair_errors(rotations, positions, truth)
            values |= {f"auc30{suffix}": auc30(*errors), f"rotation_deg{suffix}": errors[0].mean(1)}
            values[f"abs_rel{suffix}"] = abs_rel(depth, truth.depth)
        return values

    def predict_outputs(self, model: GeometryTransformer, batch: Frames) -> dict[str, Tensor]:
        return vars(model(batch.images))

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
