"""What the recipes that learn from posed images have in common."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import Data, Image, Media, Task, UserError, Video, Viewpoint
from accel_train.recipes.scenes.bounds import find_bounds
from accel_train.recipes.scenes.cameras import camera_at
from accel_train.recipes.scenes.loading import load_scene
from accel_train.recipes.scenes.masks import MaskUse
from accel_train.recipes.scenes.orbit import Orbit, find_orbit
from accel_train.recipes.scenes.quality import depth_map, heat_map, psnr, ssim
from accel_train.recipes.scenes.shapes import built_in_scene
from accel_train.recipes.scenes.views import RayDataset, Rays, Scene, View, composite

log = logging.getLogger(__name__)
MOST_CAMERAS = 300
"""So many poses are stored with the weights, for the viewer and for videos."""
MOST_PHOTOS_IN_MEAN = 32


@dataclass
class SceneTask(Task):
    """Trains on rays and is judged on whole images. Its model has `render(camera, background)`."""

    data: Path | None = None
    """A folder with transforms*.json, or a COLMAP, LLFF or DTU model. None: a small built-in scene."""
    downscale: float = 1
    """Shrink the images by this factor."""
    val_views: int = 4
    """Training views to hold out where there is no val split; at most one in eight."""
    background: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """Red, green and blue, from 0 to 1, behind transparent pixels and in renders."""
    test_every: int | None = field(default=None, kw_only=True)
    """Test on one view in so many, by name and from the first. The papers take 8."""
    masks: MaskUse = field(default="auto", kw_only=True)
    """Black in a mask is left out (ignore), empty space (cut-out) or unused (off). auto: as the layout's tool does."""
    region: tuple[float, float, float, float] | None = field(default=None, kw_only=True)
    """The subject's centre x y z and its radius. None: as the files state it, or else found from the views."""

    def __post_init__(self) -> None:
        if not all(0 <= value <= 1 for value in self.background):
            raise UserError(f"--task.background takes three values from 0 to 1, not {self.background}.")
        if not self.downscale >= 1 or self.val_views < 0:
            raise UserError("--task.downscale must be 1 or more, and --task.val-views 0 or more.")
        if self.test_every is not None and (self.test_every < 2 or not self.data):
            raise UserError("--task.test-every must be 2 or more, and needs --task.data.")
        if self.region and not (self.region[3] > 0 and all(map(math.isfinite, self.region))):
            raise UserError(f"--task.region takes a centre x y z and a radius above 0, not {self.region}.")

    def read_scene(self) -> tuple[Scene, dict[str, Any]]:
        """The views, and what a model must know of them without its data."""
        # Weights that were trained while masks like a_mask.png were passed over go on without those.
        knows_suffixes = self.data_info.get("knows_mask_suffixes", not self.data_info)
        if self.data:
            scene = load_scene(self.data, self.downscale, self.val_views, self.test_every, self.masks, knows_suffixes)
        else:
            scene = built_in_scene(self.downscale)
        self.photo_names = [view.name for view in scene.train]
        self.held_out = {"val": scene.val, "test": scene.test}
        some = scene.train[:: math.ceil(len(scene.train) / MOST_PHOTOS_IN_MEAN)]
        self.mean_photo = sum(_resized(self.on_background(view), some[0]) for view in some) / len(some)
        cameras = [view.camera for view in scene.train]
        poses = [camera.T_world_camera[:3] for camera in cameras[:: math.ceil(len(cameras) / MOST_CAMERAS)]]
        if scene.faults and not self._has_begun_on(poses):
            raise UserError(" ".join(scene.faults))
        for fault in scene.faults:
            log.warning(f"The stored weights were trained on this scene as it is, so the run goes on. {fault}")
        if region := self.region or scene.region:
            region = [value - origin for value, origin in zip(region, (*scene.origin, 0), strict=True)]
        bounds = find_bounds(scene.train, scene.points, region)
        scales = [c.fx / (c.position - torch.tensor(bounds.center)).norm() for c in cameras]
        return scene, {
            "bounds": bounds,
            "orbit": find_orbit(cameras, bounds.center),
            "pixels_per_unit": torch.stack(scales).median(),
            "origin": scene.origin,
            "cameras": poses,
            "photos": len(cameras),
            "knows_mask_suffixes": knows_suffixes,
        }

    def _has_begun_on(self, poses: list[Tensor]) -> bool:
        """Whether this launch goes on from weights that were trained on these cameras."""
        if "cameras" not in self.data_info:  # early runs stored none
            return bool(self.data_info)
        stored, found = torch.tensor(self.data_info["cameras"]), torch.stack(poses)
        return stored.shape == found.shape and torch.allclose(stored, found, atol=1e-4)

    @property
    def origin(self) -> Tensor:
        """Where the model's coordinates count from, in those of the files."""
        return torch.tensor(self.data_info.get("origin", (0, 0, 0)), dtype=torch.float64)

    def build_data(self) -> Data:
        scene, info = self.read_scene()
        self.rays = RayDataset(scene.train)
        seen = [(view.camera.position, view.points) for view in scene.train if view.points is not None]
        self.sightings = torch.cat([torch.zeros(0, 2, 3), *(torch.stack([at.expand_as(p), p], 1) for at, p in seen)])
        return Data(self.rays, scene.val or None, scene.test or None, info=info)

    def collate_samples(self, samples: list[View]) -> list[View]:
        return samples  # whole images, which may differ in size

    def on_background(self, view: View) -> Tensor:
        """(H, W, 3): its photo on the background."""
        return composite(view.rgba / 255, torch.tensor(self.background, device=view.rgba.device))

    def metrics(self, model: Any, batch: list[View]) -> dict[str, list[Any]]:
        """The baseline is the mean training photo, whatever the camera."""
        values = defaultdict[str, list[Any]](list, name=[view.name for view in batch])
        for view in batch:
            truth = self.on_background(view)
            guesses = {"": model.render(view.camera, self.background).rgb}
            if hasattr(self, "mean_photo"):  # unless a subclass has read the views itself
                guesses["_baseline"] = _resized(self.mean_photo, view)
            for suffix, seen in guesses.items():
                errors = (seen - truth).square()
                values[f"psnr{suffix}"].append(psnr((errors if view.mask is None else errors[view.mask]).mean()))
                values[f"ssim{suffix}"].append(ssim(seen, truth, view.mask))
        return dict(values)

    def predict_outputs(self, model: Any, batch: list[View]) -> dict[str, list[Tensor]]:
        renderings = [model.render(view.camera, self.background) for view in batch]
        return {name: [getattr(rendering, name) for rendering in renderings] for name in ("rgb", "depth", "opacity")}

    def export_evaluation(self, model: Any, folder: Path) -> None:
        for split, views in getattr(self, "held_out", {}).items():
            for view in views:
                path = folder / "renders" / split / view.name
                path = path.with_name(f"{path.name}.png") if path.with_suffix(".png").exists() else path
                path.parent.mkdir(parents=True, exist_ok=True)
                pixels = model.render(view.camera, self.background).rgb.clamp(0, 1).mul(255).round().byte()
                PIL.Image.fromarray(pixels.cpu().numpy()).save(path.with_suffix(".png"))

    def turntable(self, model: Any, frames: int, size: int) -> dict[str, Media]:
        """The closing video, unless it has no frames."""
        cameras = [Orbit(**self.data_info["orbit"]).camera(frame / frames, size) for frame in range(frames)]
        pictures = [model.render(camera, self.background).rgb.permute(2, 0, 1) for camera in cameras]
        return {"turntable": Video(torch.stack(pictures))} if pictures else {}

    def visualize(self, model: Any, batch: Rays | list[View]) -> dict[str, Media]:
        pictures: dict[str, Media] = {}
        for number, view in enumerate([] if isinstance(batch, Rays) else batch):
            seen, truth = model.render(view.camera, self.background), self.on_background(view)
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

    def render_view(self, model: Any, viewpoint: Viewpoint) -> dict[str, Tensor]:
        seen = model.render(camera_at(viewpoint), self.background)
        layers = {"colour": seen.rgb, "depth": depth_map(seen.depth, seen.opacity)}
        if seen.normals is not None:
            layers["normals"] = (seen.normals + 1) / 2 * seen.opacity[..., None]
        return {name: layer.permute(2, 0, 1) for name, layer in layers.items()}

    def viewpoints(self, model: Any) -> dict[str, list[Viewpoint]]:
        orbit = Orbit(**self.data_info["orbit"])
        around = orbit.viewpoints()
        poses = [torch.tensor([*pose, [0, 0, 0, 1]]) for pose in self.data_info.get("cameras", ())]
        return {"orbit": around, "cameras": [replace(around[0], T_world_camera=pose) for pose in poses]}


def _resized(image: Any, view: View) -> Tensor:
    """(H, W, 3) in the size of the view's photo, and on its device."""
    planes = F.interpolate(image.permute(2, 0, 1)[None], view.rgba.shape[:2], mode="bilinear")
    return planes[0].permute(1, 2, 0).to(view.rgba.device)
