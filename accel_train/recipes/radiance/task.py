"""The `radiance` recipe: a radiance field from posed images."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import Media, Progress, UserError
from accel_train.recipes.constants import beside
from accel_train.recipes.radiance.model import RadianceField
from accel_train.recipes.scenes.bounds import Bounds
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.scenes.quality import psnr
from accel_train.recipes.scenes.rendering import CHUNK_RAYS
from accel_train.recipes.scenes.task import SceneTask
from accel_train.recipes.scenes.views import Rays, composite

REFINEMENTS = ((0.04, False), (0.08, True), (0.16, False), (0.24, True), (0.45, False))
"""At which share of the run the grid is pruned, and whether its cells are then split too."""
SPLITS = sum(subdivide for _, subdivide in REFINEMENTS)
LEAST_STEPS_TO_PRUNE = 60
LEAST_IMPORTANCE = 0.03


@dataclass
class Radiance(SceneTask):
    """A radiance field from posed images."""

    resolution: int | None = None
    """Cells along the finest grid. None: by the size of the images, up to 256."""
    channels: int = 8
    """Features at each corner of a cell."""
    max_cells: int = 1_500_000
    """About how many cells the grid may use, which bounds memory and time per step."""
    turntable_frames: int = 40
    """Frames of the closing video. 0: none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels < 3 or not 16 <= (self.resolution or 16) <= 1024 or self.max_cells < 1000:
            raise UserError("Give --task.channels 3 or more, resolution from 16 to 1024 and max-cells 1000 or more.")

    def default_settings(self) -> dict[str, Any]:
        groups = {"grid.log_density": {"lr_scale": 3.0}, "shader": {"lr_scale": 0.05}}
        return {
            "steps": 2500 if self.data else 1500,
            "batch_size": 4096 if self.data else 2048,
            "optim": {"name": "adam", "lr": 0.1, "groups": groups, "options": {"betas": [0.9, 0.99], "eps": 1e-15}}
            | {"schedule": "cosine", "final": 0.02},
            "loss_weights": {
                "color": 1,
                "distortion": 1e-2,
                "near": 0.1,
                "sparse_depth": 0.05,
                "rough_density": 1e-4,
                "rough_features": 1e-3,
                "psnr": 0,
            },
            "eval": {"every": 1250 if self.data else 500, "batch_size": 1, "samples": 8},
            "checkpoint": {"every": 1000, "keep": 2},
            "log": {"every": 50},
            "media": {"samples": 1},
            "distributed": {"broadcast_buffers": False},  # they change in before_step only, alike everywhere
        }

    def build_model(self) -> RadianceField:
        bounds, orbit = Bounds(**self.data_info["bounds"]), Orbit(**self.data_info["orbit"])
        if not bounds.is_bounded:  # space is contracted beyond this radius, and what surrounds the subject shows too
            bounds = dataclasses.replace(bounds, radius=max(bounds.radius, math.hypot(*orbit.start) / 2))
        # A cell about as wide as a pixel, at the subject. Half of an unbounded grid's width is its surroundings.
        fitting = self.data_info["pixels_per_unit"] * 2 * bounds.radius * (1.1 if bounds.is_bounded else 2)
        resolution = self.resolution or min(256, max(32, fitting))
        field = RadianceField(bounds, orbit, round(resolution / 2**SPLITS), self.channels)
        field.register_buffer("refinements", torch.tensor(0))
        return field

    def before_step(self, model: Any, progress: Progress) -> None:
        done = int(model.refinements)
        if done == len(REFINEMENTS) or progress.fraction < REFINEMENTS[done][0]:
            return
        if progress.step < LEAST_STEPS_TO_PRUNE * (done + 1):  # too early to tell what is empty
            return
        subdivide, device = REFINEMENTS[done][1], model.refinements.device
        importance = torch.zeros(len(model.grid.cells), device=device)
        count = min(len(self.rays), 12 * int(model.grid.resolution) ** 2)
        for indices in torch.randint(len(self.rays), (count,)).split(CHUNK_RAYS):
            rays = self.rays.__getitems__(indices)
            model.raise_importance(importance, rays.origins.to(device), rays.directions.to(device))
        room = self.max_cells // (24 if subdivide else 3)  # a kept cell brings about two neighbours along
        threshold = importance.topk(min(room, len(importance))).values[-1].clamp(min=LEAST_IMPORTANCE)
        model.grid.rebuild(importance >= threshold.clamp(max=importance.max()), subdivide)
        model.refinements += 1

    def losses(self, model: RadianceField, batch: Rays, progress: Progress) -> dict[str, Tensor]:
        # A random background leaves a field no way to match a transparent pixel, or a solid one, but to be so too.
        background = torch.rand_like(batch.origins)
        rendering = model(batch.origins, batch.directions, background)
        mse = (rendering.rgb - composite(batch.rgba, background)).square().mean()
        rough_density, rough_features = model.grid.roughness(len(batch.origins))
        terms = {"color": mse, **rendering.penalties, "psnr": psnr(mse.detach())}
        if len(self.sightings):  # plain floors and far walls give colour alone too little to find their depth by
            # Most points crowd on the subject, so the far ones are drawn more often.
            chances = self.sightings.diff(dim=1).norm(dim=2)[:, 0].clamp(max=10 * model.bounds.radius).pow(3).cumsum(0)
            draws = torch.rand(len(batch.origins) // 8 + 1) * chances[-1]
            chosen = self.sightings[torch.searchsorted(chances, draws)]
            terms["sparse_depth"] = model.depth_error(*beside(background, chosen).unbind(1))
        firmness = 1 if model.bounds.is_bounded else 5  # photos have no outlines to hold the field in shape
        return terms | {"rough_density": firmness * rough_density, "rough_features": firmness * rough_features}

    def export_files(self, model: RadianceField, folder: Path) -> dict[str, Media]:
        return self.turntable(model, self.turntable_frames, size=min(256, 2 * int(model.grid.resolution)))
