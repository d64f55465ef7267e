"""Score a `splat` run at several sizes, on black and on white, and as a plain renderer shows it."""

from pathlib import Path

import torch
import torch.nn.functional as F
import tyro

import accel_train
from accel_train.recipes.scenes.quality import psnr
from accel_train.recipes.scenes.views import View, composite
from accel_train.recipes.splat import Splat

SCALES = (0.5, 1, 2, 4)


def score(model: torch.nn.Module, view: View, scale: float, grey: float) -> float:
    """The larger of the picture and the photo is averaged down to the other's size."""
    camera = view.camera.resized(round(view.camera.width * scale), round(view.camera.height * scale))
    seen, truth = model.render(camera, (grey,) * 3).rgb, composite(view.rgba / 255, torch.full((3,), grey))
    size = min(seen.shape[:2], truth.shape[:2])
    seen, truth = (F.adaptive_avg_pool2d(image.permute(2, 0, 1), size) for image in (seen, truth))
    return float(psnr((seen - truth).square().mean()))


def main(run: Path, /, data: Path, downscale: float = 1) -> None:
    """`data` and `downscale` are the run's. It scores the validation views."""
    views, model = Splat(data=data, downscale=downscale).build_data().val, accel_train.load_model(run)
    plain = accel_train.load_model(run)
    plain.focal = None
    plain.load_state_dict(model.state_dict() | {"antialiased": torch.tensor(False)})
    for name, renderer, grey in (("ours, on white", model, 1.0), ("ours, on black", model, 0.0), ("plain", plain, 1.0)):
        means = {scale: sum(score(renderer, view, scale, grey) for view in views) / len(views) for scale in SCALES}
        print(f"{name:16}" + "".join(f"  ×{scale}: {value:.1f} dB" for scale, value in means.items()))


if __name__ == "__main__":
    tyro.cli(main)
