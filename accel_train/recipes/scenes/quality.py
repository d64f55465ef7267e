"""Image quality as the view-synthesis papers measure it. Images are (H, W, 3), from 0 to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

SSIM_WINDOW, SSIM_SIGMA = 11, 1.5


def psnr(mse: Tensor) -> Tensor:
    return -10 * mse.clamp(min=1e-10).log10()


def ssim(first: Tensor, second: Tensor, mask: Tensor | None = None) -> Tensor:
    """Wang et al.'s, with a Gaussian window, over the places where the window fits and `mask` (H, W) holds."""
    if mask is not None:
        first = first.where(mask[..., None], second)
    size = min(SSIM_WINDOW, *first.shape[:2])
    window = torch.softmax(-((torch.arange(size, device=first.device) - (size - 1) / 2) ** 2) / (2 * SSIM_SIGMA**2), 0)

    def blur(image: Tensor) -> Tensor:
        with torch.autocast(image.device.type, enabled=False):
            planes = image.float().permute(2, 0, 1)[:, None]
            return F.conv2d(F.conv2d(planes, window.view(1, 1, -1, 1)), window.view(1, 1, 1, -1))

    mean_1, mean_2 = blur(first), blur(second)
    variances = blur(first * first + second * second) - mean_1**2 - mean_2**2
    covariance = blur(first * second) - mean_1 * mean_2
    luminance = (2 * mean_1 * mean_2 + 0.01**2) / (mean_1**2 + mean_2**2 + 0.01**2)
    similarity = luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)
    if mask is None:
        return similarity.mean()
    weights = blur(mask[..., None])
    return (similarity * weights).mean() / weights.mean()


def heat_map(values: Tensor) -> Tensor:
    """(H, W) from 0 to 1, as colours from dark violet over red to pale yellow."""
    stops = values.new_tensor(
        [[0.0, 0.0, 0.02], [0.34, 0.06, 0.43], [0.74, 0.22, 0.33], [0.98, 0.56, 0.04], [1, 1, 0.65]]
    )
    scaled = values.nan_to_num().clamp(0, 1) * (len(stops) - 1)
    below = scaled.long().clamp(max=len(stops) - 2)
    return torch.lerp(stops[below], stops[below + 1], (scaled - below)[..., None])


def depth_map(depth: Tensor, opacity: Tensor) -> Tensor:
    """Near is bright. The range is that of the solid pixels, without outliers."""
    solid = depth[opacity > 0.5].sort().values
    near, far = (solid[len(solid) // 50], solid[-1 - len(solid) // 50]) if len(solid) else (0, 1)
    return heat_map(1 - 0.85 * (depth - near) / (far - near + 1e-9)) * opacity[..., None]
