"""What the recipes that learn from posed images have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train import Data, Image, Media, Task, UserError
from accel_train.recipes.scenes.bounds import find_bounds
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.scenes.orbit import find_orbit
from accel_train.recipes.scenes.quality import depth_map, heat_map, psnr, ssim
from accel_train.recipes.scenes.shapes import built_in_scene
from accel_train.recipes.scenes.views import RayDataset, Rays, View, composite


@dataclass
class SceneTask(Task):
    """Trains on rays and is judged on whole images. Its model has `render(camera, background)`."""

    data: Path | None = None
    """A folder with transforms.json, transforms_train.json or a COLMAP model. None: a small built-in scene."""
    downscale: float = 1
    """Shrink the images by this factor."""
    val_views: int = 4
    """Training views to hold out where there is no val split; at most one in eight."""
    background: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Red, green and blue, from 0 to 1, behind transparent pixels and in renders."""

    def __post_init__(self) -> None:
        if not all(0 <= value <= 1 for value in self.background):
            raise UserError(f"--task.background takes three values from 0 to 1, not {self.background}.")
        if not self.downscale >= 1 or self.val_views < 0:
            raise UserError("--task.downscale must be 1 or more, and --task.val-views 0 or more.")

    def build_data(self) -> Data:
        scene = load_scene(self.data, self.downscale, self.val_views) if self.data else built_in_scene(self.downscale)
        bounds, cameras = find_bounds(scene.train, scene.points), [view.camera for view in scene.train]
        scales = [c.fx / (c.position - torch.tensor(bounds.center)).norm() for c in cameras]
        info = {
            "bounds": bounds,
            "orbit": find_orbit(cameras, bounds.center),
            "pixels_per_unit": torch.stack(scales).median(),
        }
        self.rays = RayDataset(scene.train)
        seen = [(view.camera.position, view.points) for view in scene.train if view.points is not None]
        self.sightings = torch.cat([torch.zeros(0, 2, 3), *(torch.stack([at.expand_as(p), p], 1) for at, p in seen)])
        return Data(self.rays, scene.val or None, scene.test or None, info=info)

    def collate_samples(self, samples: list[View]) -> list[View]:
        return samples  # whole images, which may differ in size

    def _truth(self, view: View) -> Tensor:
        return composite(view.rgba / 255, torch.tensor(self.background, device=view.rgba.device))

    def metrics(self, model: Any, batch: list[View]) -> dict[str, list[Tensor]]:
        pairs = [(model.render(view.camera, self.background).rgb, self._truth(view)) for view in batch]
        return {"psnr": [psnr((a - b).square().mean()) for a, b in pairs], "ssim": [ssim(a, b) for a, b in pairs]}

    def predict_outputs(self, model: Any, batch: list[View]) -> dict[str, list[Tensor]]:
        renderings = [model.render(view.camera, self.background) for view in batch]
        return {name: [getattr(rendering, name) for rendering in renderings] for name in ("rgb", "depth", "opacity")}

    def visualize(self, model: Any, batch: Rays | list[View]) -> dict[str, Media]:
        pictures: dict[str, Media] = {}
        for number, view in enumerate([] if isinstance(batch, Rays) else batch):
            seen, truth = model.render(view.camera, self.background), self._truth(view)
            panels = {"render": seen.rgb, "truth": truth, "error": heat_map(4 * (seen.rgb - truth).abs().mean(2))}
            panels |= {
                "depth": depth_map(seen.depth, seen.opacity),
                "opacity": seen.opacity[..., None].expand(-1, -1, 3),
            }
            if seen.normals is not None:
                panels["normals"] = (seen.normals + 1) / 2 * seen.opacity[..., None]
            name = "-".join(panels) + (f"-{number}" if number else "")
            pictures[name] = Image(torch.cat(list(panels.values()), dim=1).permute(2, 0, 1))
        return pictures
