"""`splat` with pose refinement, an appearance code per photo, and a depth term.

accelerate launch train.py docs/examples/refined_splats.py --task.data path/to/lego
"""

from dataclasses import dataclass, replace

import torch
from torch import nn

from accel_train.recipes.splat import Splat

CODE_SIZE = 2


@dataclass
class RefinedSplats(Splat):
    refine_poses: bool = True
    """Learn a turn and a shift of each training camera."""
    appearance: bool = True
    """Learn how each photo's lighting differs from the mean, which other views get."""
    align_steps: int = 10
    """The refined scene drifts as a whole, so a held-out camera is fitted to it before it is scored, as in BARF."""

    def default_settings(self):
        settings = super().default_settings()
        settings["loss_weights"]["depth"] = 0.01
        if self.refine_poses:
            settings["optim"]["groups"]["poses"] = {"lr_scale": 0.03}
            settings["optim"]["schedules"]["lr/poses"] = {"name": "exponential", "final": 0.03}
        if self.appearance:
            settings["optim"]["groups"]["codes"] = {"lr_scale": 0.05}
        return settings

    def build_model(self):
        model, photos = super().build_model(), self.data_info["photos"]
        if self.refine_poses:
            model.poses = nn.Parameter(torch.zeros(photos, 6))
        if self.appearance:
            # A photo's code turns the features that it sees into a gain for each colour.
            model.codes = nn.Parameter(torch.zeros(photos, 3, CODE_SIZE))
            # With a row per splat, it follows splitting and pruning.
            model.features = nn.Parameter(torch.randn(len(model), CODE_SIZE) / 4)
        return model

    def losses(self, model, batch, progress):
        cameras = [photo.view.camera for photo in batch]
        if self.refine_poses:
            cameras = [camera.moved(model.poses[photo.number]) for camera, photo in zip(cameras, batch, strict=True)]
        features = model.features if self.appearance else None
        pictures = self.draw(model, cameras, progress, channels=features, with_depth=True)
        if self.appearance:
            codes = model.codes - model.codes.mean(0)
            pictures = [lit(picture, codes[photo.number]) for picture, photo in zip(pictures, batch, strict=True)]
        roughness = torch.stack([depth_roughness(picture) for picture in pictures])
        return self.compare(model, batch, pictures, progress) | {"depth": roughness.mean()}

    def metrics(self, model, batch):
        return super().metrics(model, [self.aligned(model, view) for view in batch] if self.align_steps else batch)

    def aligned(self, model, view):
        correction = torch.zeros(6, device=view.rgba.device, requires_grad=True)
        optimizer = torch.optim.LBFGS([correction], max_iter=self.align_steps, line_search_fn="strong_wolfe")

        def error():
            seen = model.render(view.camera.moved(correction / 100), self.background).rgb
            value = (seen - self.on_background(view)).square().mean().log()
            [correction.grad] = torch.autograd.grad(value, correction)
            return value

        optimizer.step(error)
        return replace(view, camera=view.camera.moved(correction.detach() / 100))


def lit(picture, code):
    log_gain = torch.einsum("ck,khw->chw", code, picture.channels)
    return picture.with_colors(picture.colors * log_gain.exp())


def depth_roughness(picture):
    """The mean relative step in depth from a solid pixel to the next."""
    is_solid, log_depth = picture.opacity > 0.9, picture.depth.clamp(min=1e-3).log()
    across = log_depth.diff(dim=1).abs() * (is_solid[:, 1:] & is_solid[:, :-1])
    down = log_depth.diff(dim=0).abs() * (is_solid[1:] & is_solid[:-1])
    return across.mean() + down.mean()
