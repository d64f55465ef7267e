"""How far a rendering is from its photo."""

import torch
from torch import Tensor

from accel_train.recipes.scenes.quality import ssim
from accel_train.recipes.scenes.views import composite


def compare(image: Tensor, rgba: Tensor, mask: Tensor | None, background: Tensor) -> Tensor:
    """The mean absolute error, SSIM and the mean squared error of the rasteriser's image, with both on a background."""
    colors, light = image.permute(1, 2, 0).split(3, dim=2)
    seen, truth = colors + light * background, composite(rgba / 255, background)
    if mask is not None:
        seen = seen.where(mask[..., None], truth)
    return torch.stack([(seen - truth).abs().mean(), ssim(seen, truth), (seen - truth).detach().square().mean()])
