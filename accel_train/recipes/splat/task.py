"""The `splat` recipe: 3D Gaussian splatting (Kerbl et al., 2023) from posed images."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel_train import Data, Media, Progress, UserError
from accel_train.recipes.constants import beside
from accel_train.recipes.scenes.cameras import Camera
from accel_train.recipes.scenes.orbit import Orbit
from accel_train.recipes.scenes.quality import psnr
from accel_train.recipes.scenes.task import SceneTask
from accel_train.recipes.splat import kernels
from accel_train.recipes.splat.data import Photo, undistorted
from accel_train.recipes.splat.densification import densify
from accel_train.recipes.splat.model import Picture, Splats
from accel_train.recipes.splat.ply import read_splats, write_splats
from accel_train.recipes.splat.spz import write_spz
from accel_train.recipes.splat.start import MOST_VIEWS, empty_balls, first_points, info_without_photos, round_splats

log = logging.getLogger(__name__)
FULL_AT, SETTLES_AT = 0.4, 0.55
"""The shares of the run at which the budget is reached, and at which densification ends."""
RANDOM_UNTIL = 0.15
"""The share of the run that trains on random backgrounds. The rest fits the one that is shown, unless the
photos are opaque."""
FIRST_SHARE = 1 / 8
"""Of the budget."""


@dataclass
class Splat(SceneTask):
    """3D Gaussian splats from posed images."""

    budget: int | None = None
    """The most splats, which bounds memory and time per step. None: one per pixel of a photo, up to a million."""
    degree: int = 3
    """Of the spherical harmonics, from 0 to 3. 0: a splat has one colour from all sides."""
    exposure: bool = False
    """Learn a gain and an offset per photo and colour, for a camera that chose its exposure itself."""
    densify_every: int = 80
    """The fewest photos between two rounds of pruning and splitting, which come at the starts of epochs."""
    turntable_frames: int = 40
    """Frames of the closing video. 0: none."""
    antialias: bool | None = field(default=None, kw_only=True)
    """Train splats that look right at any size. None: yes, unless the stored weights were trained without."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.degree <= 3 or (self.budget is not None and self.budget < 100) or self.densify_every < 1:
            raise UserError("Give --task.degree from 0 to 3, --task.budget 100 or more, and densify-every 1 or more.")

    def default_settings(self) -> dict[str, Any]:
        rates = {"means": 0.01, "log_scales": 1.5, "rotations": 0.6, "opacity_logits": 5, "colors": 0.4}
        rates |= {"harmonics": 0.15, "exposures": 0.1} if self.exposure else {"harmonics": 0.15}
        groups = {name: {"lr_scale": scale} for name, scale in rates.items()}
        return {
            "steps": 3000 if self.data else 800,
            "batch_size": 2,
            "optim": {"name": "adam", "lr": 0.017, "groups": groups, "options": {"betas": [0.9, 0.99], "eps": 1e-15}}
            | {"schedule": "wsd", "decay_share": 0.5, "final": 0.05}
            | {"schedules": {"lr/means": {"name": "cosine", "final": 0.01}}},
            "loss_weights": {"l1": 0.8, "dssim": 0.2, "psnr": 0, "splats": 0},
            "eval": {"every": 1000 if self.data else 400, "batch_size": 1, "samples": 8},
            "checkpoint": {"every": 1000, "keep": 2},
            "log": {"every": 50},
            "media": {"samples": 1},
            "distributed": {"broadcast_buffers": False},  # the statistics are alike everywhere
        }

    def build_data(self) -> Data:
        scene, info = self.read_scene()
        train, val, test = ([undistorted(view) for view in views] for views in (scene.train, scene.val, scene.test))
        self.held_out = {"val": val, "test": test}
        pixels = train[0].camera.width * train[0].camera.height
        info["budget"] = min(max(1000, pixels), 1_000_000)
        info["first_splats"] = int(FIRST_SHARE * (self.budget or info["budget"]))
        if info["first_splats"] == len(train) != self.data_info.get("first_splats"):
            info["first_splats"] += 1  # or a subclass's parameter with a row per photo would pass for one per splat
        info["has_filter"], info["focal"] = self._has_filter(), min(view.camera.fy for view in train)
        # Stored weights that were fitted to the background go on with it.
        info["covers_opaque_photos"] = self.data_info.get("covers_opaque_photos", not self.data_info)
        self.is_opaque = info["covers_opaque_photos"] and all(bool((view.rgba[..., 3] == 255).all()) for view in train)
        self.filter_cameras = [view.camera for view in train[:: math.ceil(len(train) / MOST_VIEWS)]]
        self.epoch_seen = 0
        self.empty_balls = empty_balls(train, scene.points)
        self.start = first_points(train, scene.points, info["bounds"], info["first_splats"])
        return Data([Photo(*pair) for pair in enumerate(train)], val or None, test or None, info=info)

    def _has_filter(self) -> bool:
        if not self.data_info:
            return self.antialias is not False
        stored = self.data_info.get("has_filter", False)
        if self.antialias not in (None, stored):
            raise UserError(
                f"The stored weights were trained with --task.antialias {stored}. Leave that flag out, or start a new "
                "run with --init-from their splats.ply."
            )
        return stored

    def build_model(self) -> Splats:
        info, count = self.data_info, self.data_info["first_splats"]
        center, unit = info["bounds"]["center"], math.hypot(*info["orbit"]["start"])
        points, colors = getattr(self, "start", torch.zeros(2, 0, 3))
        if len(points) != count:  # stored weights follow
            points = colors = torch.rand(count, 3)
        start = round_splats((points - torch.tensor(center)) / unit, colors, self.degree)
        has_filter = info.get("has_filter", False)
        focal = info.get("focal") if has_filter else None
        return Splats(start, center, unit, info["photos"], self.exposure, has_filter, focal)

    def import_weights(self, path: Path) -> dict[str, Tensor]:
        """Any trainer's splats, in the coordinates of the scene's files."""
        splats, up, is_antialiased = read_splats(path)
        if not self.data_info:
            self.data_info.update(info_without_photos(splats.means, up))  # type: ignore[attr-defined]
        model, count = self.build_model(), len(splats.means)
        splats = splats._replace(
            means=((splats.means - self.origin - torch.tensor(model.center)) / model.unit).float(),
            log_scales=splats.log_scales - math.log(model.unit),
            harmonics=F.pad(splats.harmonics, (0, 0, 0, (self.degree + 1) ** 2 - 1 - splats.harmonics.shape[1])),
        )
        model.pull.reset(count)
        model.sightings.reset(count)
        state, rows = model.state_dict(), torch.arange(count) % len(model)
        state |= {name: state[name][rows] for name in model.per_splat if name in state}
        if model.has_filter:
            state["antialiased"] = torch.tensor(is_antialiased)
        return state | splats._asdict()

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_seen": self.epoch_seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch_seen = state["epoch_seen"]

    def before_step(self, model: Splats, progress: Progress) -> None:
        if progress.step == 0:
            self._fit_filter(model)
        # At an epoch's start, so that every photo has had its turn since the last round.
        if progress.epoch == self.epoch_seen or progress.fraction >= SETTLES_AT:
            return
        self.epoch_seen = progress.epoch
        if model.photos.total.sum() >= self.densify_every:
            share = FIRST_SHARE + (1 - FIRST_SHARE) * min(1, progress.fraction / FULL_AT)
            densify(model, round(share * (self.budget or self.data_info["budget"])), self.empty_balls)
            self._fit_filter(model)

    def _fit_filter(self, model: Splats) -> None:
        if model.has_filter:
            model.fit_filter(self.filter_cameras)

    def after_step(self, model: Splats, progress: Progress) -> None:
        if model.has_filter and model.log_scales.requires_grad:
            model.log_scales.clamp_(min=model.least_log_scales)

    def losses(self, model: Splats, batch: list[Photo], progress: Progress) -> dict[str, Any]:
        pictures = self.draw(model, [photo.view.camera for photo in batch], progress)
        return self.compare(model, batch, pictures, progress)

    @torch.compiler.disable  # its kernels are compiled already
    def draw(
        self,
        model: Splats,
        cameras: Sequence[Camera],
        progress: Progress,
        channels: Tensor | None = None,
        with_depth: bool = False,
    ) -> list[Picture]:
        """What each camera sees, with the harmonics that the run has reached."""
        return model(cameras, int(10 * progress.fraction), channels, with_depth)

    @torch.compiler.disable
    def compare(
        self, model: Splats, batch: list[Photo], pictures: Sequence[Picture], progress: Progress
    ) -> dict[str, Any]:
        """The recipe's terms, for a picture of each photo."""
        each = []
        for photo, picture in zip(batch, pictures, strict=True):
            # A random background leaves splats no way to match a transparent pixel, or a solid one, but to be so too.
            background = torch.rand(3) if self.is_opaque or progress.fraction < RANDOM_UNTIL else self.background
            planes = model.exposed(picture.planes, photo.number)
            each.append(kernels.compare(planes, photo.view, beside(planes, background).float()))
        numbers = torch.tensor([photo.number for photo in batch])
        model.photos.add(beside(each[0], numbers.bincount(minlength=len(model.photos.total))))
        l1, ssim, mse = torch.stack(each).unbind(1)
        return {"l1": l1.mean(), "dssim": 1 - ssim.mean(), "psnr": psnr(mse.detach()).mean(), "splats": len(model)}

    def visualize(self, model: Splats, batch: Any) -> dict[str, Media]:
        return super().visualize(model, [item.view if isinstance(item, Photo) else item for item in batch])

    def model_metrics(self, model: Splats) -> dict[str, int]:
        return {"splats": len(model)}

    def export_files(self, model: Splats, folder: Path) -> dict[str, Media]:
        orbit = Orbit(**self.data_info["orbit"])
        write_splats(folder / "splats.ply", model, self.origin, list(orbit.up))
        try:
            write_spz(folder / "splats.spz", model, orbit)
        except UserError as error:
            log.warning(f"There is no splats.spz. {error}")
        return self.turntable(model, self.turntable_frames, size=256)
