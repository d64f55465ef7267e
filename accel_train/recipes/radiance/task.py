"""The `radiance` recipe: a radiance field from posed images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import Data, Image, Media, Progress, Task, UserError, Video
from accel_train.recipes.radiance.model import CHUNK_RAYS, RadianceField
from accel_train.recipes.scenes.bounds import Bounds, find_bounds
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.scenes.orbit import Orbit, find_orbit
from accel_train.recipes.scenes.quality import depth_map, heat_map, psnr, ssim
from accel_train.recipes.scenes.shapes import built_in_scene
from accel_train.recipes.scenes.views import RayDataset, Rays, View, composite

REFINEMENTS = ((0.04, False), (0.08, True), (0.16, False), (0.24, True), (0.45, False))
"""At which share of the run the grid is pruned, and whether its cells are then split too."""
SPLITS = sum(subdivide for _, subdivide in REFINEMENTS)
LEAST_STEPS_TO_PRUNE = 60
LEAST_IMPORTANCE = 0.03


@dataclass
class Radiance(Task):
    """A radiance field from posed images."""

    data: Path | None = None
    """A folder with transforms.json or transforms_train.json. None: a small built-in scene."""
    downscale: float = 1
    """Shrink the images by this factor."""
    val_views: int = 4
    """Training views to hold out where there is no val split; at most one in eight."""
    background: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Red, green and blue, from 0 to 1, behind transparent pixels and in renders."""
    resolution: int | None = None
    """Cells along the finest grid. None: by the size of the images, up to 256."""
    channels: int = 8
    """Features at each corner of a cell."""
    max_cells: int = 1_500_000
    """About how many cells the grid may use, which bounds memory and time per step."""
    turntable_frames: int = 40
    """Frames of the closing video. 0: none."""

    def __post_init__(self) -> None:
        if not all(0 <= value <= 1 for value in self.background):
            raise UserError(f"--task.background takes three values from 0 to 1, not {self.background}.")
        if (
            self.channels < 3
            or self.downscale < 1
            or not 16 <= (self.resolution or 16) <= 1024
            or self.max_cells < 1000
        ):
            raise UserError(
                "Give --task.channels 3 or more, --task.downscale 1 or more, --task.resolution from 16 to 1024 "
                "and --task.max-cells 1000 or more."
            )

    def default_settings(self) -> dict[str, Any]:
        groups = {"grid.log_density": {"lr_scale": 3.0}, "shader": {"lr_scale": 0.05}}
        return {
            "steps": 6000 if self.data else 1500,
            "batch_size": 4096 if self.data else 2048,
            "optim": {"name": "adam", "lr": 0.1, "groups": groups, "options": {"betas": [0.9, 0.99], "eps": 1e-15}}
            | {"schedule": "cosine", "final": 0.02},
            "loss_weights": {"color": 1, "distortion": 1e-2, "rough_density": 1e-4, "rough_features": 1e-3, "psnr": 0},
            "eval": {"every": 2000 if self.data else 500, "batch_size": 1, "samples": 8},
            "checkpoint": {"every": 1000, "keep": 2},
            "log": {"every": 50},
            "media": {"samples": 2},
            "distributed": {"broadcast_buffers": False},  # they change in before_step only, alike everywhere
        }

    def build_data(self) -> Data:
        scene = load_scene(self.data, self.downscale, self.val_views) if self.data else built_in_scene(self.downscale)
        bounds, cameras = find_bounds(scene.train), [view.camera for view in scene.train]
        # A cell about as wide as a pixel, where the subject is. Half of an unbounded grid's width is its surroundings.
        across = torch.tensor(
            [2 * bounds.radius * c.fx / (c.position - torch.tensor(bounds.center)).norm() for c in cameras]
        )
        resolution = int((across.median() * (1.1 if bounds.is_bounded else 2)).clamp(32, 256))
        info = {"bounds": bounds, "orbit": find_orbit(cameras, bounds.center), "resolution": resolution}
        self.rays = RayDataset(scene.train)
        return Data(self.rays, scene.val or None, scene.test or None, info=info)

    def collate_samples(self, samples: list[View]) -> list[View]:
        return samples  # whole images, which may differ in size

    def build_model(self) -> RadianceField:
        info, resolution = self.data_info, self.resolution or self.data_info["resolution"]
        field = RadianceField(
            Bounds(**info["bounds"]), Orbit(**info["orbit"]), round(resolution / 2**SPLITS), self.channels
        )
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
        terms = {"color": mse, "distortion": rendering.distortion, "psnr": psnr(mse.detach())}
        return terms | {"rough_density": rough_density, "rough_features": rough_features}

    def _truth(self, view: View) -> Tensor:
        return composite(view.rgba / 255, torch.tensor(self.background, device=view.rgba.device))

    def metrics(self, model: RadianceField, batch: list[View]) -> dict[str, list[Tensor]]:
        pairs = [(model.render(view.camera, self.background).rgb, self._truth(view)) for view in batch]
        return {"psnr": [psnr((a - b).square().mean()) for a, b in pairs], "ssim": [ssim(a, b) for a, b in pairs]}

    def predict_outputs(self, model: RadianceField, batch: list[View]) -> dict[str, list[Tensor]]:
        renderings = [model.render(view.camera, self.background) for view in batch]
        return {name: [getattr(rendering, name) for rendering in renderings] for name in ("rgb", "depth", "opacity")}

    def visualize(self, model: RadianceField, batch: Rays | list[View]) -> dict[str, Media]:
        pictures: dict[str, Media] = {}
        for number, view in enumerate([] if isinstance(batch, Rays) else batch):
            seen, truth = model.render(view.camera, self.background), self._truth(view)
            error, opacity = heat_map(4 * (seen.rgb - truth).abs().mean(2)), seen.opacity[..., None].expand(-1, -1, 3)
            panels = torch.cat([seen.rgb, truth, error, depth_map(seen.depth, seen.opacity), opacity], dim=1)
            pictures[f"render-truth-error-depth-opacity{f'-{number}' if number else ''}"] = Image(
                panels.permute(2, 0, 1)
            )
        return pictures

    def export_files(self, model: RadianceField, folder: Path) -> dict[str, Media]:
        size = min(256, 2 * int(model.grid.resolution))
        cameras = [model.orbit.camera(frame / self.turntable_frames, size) for frame in range(self.turntable_frames)]
        frames = [model.render(camera, self.background).rgb.permute(2, 0, 1) for camera in cameras]
        return {"turntable": Video(torch.stack(frames))} if frames else {}
