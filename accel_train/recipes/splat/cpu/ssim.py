"""SSIM and its gradient, a row at a time, in about a tenth of the time that convolutions take on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.recipes.scenes.quality import SSIM_SIGMA, SSIM_WINDOW
from accel_train.recipes.splat.cpu.lanes import LANES, load, spread, store
from accel_train.recipes.splat.cpu.threads import Array, as_array, in_parallel, inlined, kernel

RIM = SSIM_WINDOW - 1
LEAST_SIDE = RIM + LANES
_BELL = np.exp(-((np.arange(SSIM_WINDOW) - RIM / 2) ** 2) / (2 * SSIM_SIGMA**2))
WINDOW = (_BELL / _BELL.sum()).astype(np.float32)


class Ssim(torch.autograd.Function):
    """The value of `scenes.quality.ssim` for two pictures (C, H, W). Only the first has a gradient."""

    @staticmethod
    def forward(context: Any, seen: Tensor, truth: Tensor) -> Tensor:
        channels, height, width = seen.shape
        slopes = torch.empty(channels, height - RIM, 3, width - RIM, dtype=torch.float32).numpy()
        totals = np.empty((channels, height - RIM))
        in_parallel(_compare, as_array(seen), as_array(truth), slopes, totals)
        context.slopes, context.count = slopes, totals.size * (width - RIM)
        context.save_for_backward(seen, truth)
        return torch.tensor(totals.sum() / context.count, dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        seen, truth = context.saved_tensors
        result, factor = torch.empty(seen.shape, dtype=torch.float32), float(gradient) / context.count
        in_parallel(_compare_backward, as_array(seen), as_array(truth), context.slopes, factor, result.numpy())
        return result, None


@inlined
def _blurred(lines: Array, offset: int) -> Any:
    total = spread(0)
    for k in range(SSIM_WINDOW):
        total += load(lines, offset + k) * WINDOW[k]
    return total


@kernel
def _compare(worker: int, workers: int, seen: Array, truth: Array, slopes: Array, totals: Array) -> None:
    """`slopes` are the derivatives by the local means of x, x² and xy. A row's last vector overlaps the one before."""
    channels, height, width = seen.shape
    lines, values, inner = np.empty((4, width), np.float32), np.empty(width - RIM, np.float32), width - RIM
    for channel in range(channels):
        for row in range((height - RIM) * worker // workers, (height - RIM) * (worker + 1) // workers):
            for start in range(0, width, LANES):
                column = min(start, width - LANES)
                mean_x = mean_y = squares = product = spread(0)
                for k in range(SSIM_WINDOW):
                    at = (channel * height + row + k) * width + column
                    x, y = load(seen, at), load(truth, at)
                    weighted_x, weighted_y = x * WINDOW[k], y * WINDOW[k]
                    mean_x, mean_y = mean_x + weighted_x, mean_y + weighted_y
                    squares, product = squares + (weighted_x * x + weighted_y * y), product + weighted_x * y
                store(lines, column, mean_x)
                store(lines, width + column, mean_y)
                store(lines, 2 * width + column, squares)
                store(lines, 3 * width + column, product)
            for start in range(0, inner, LANES):
                column = min(start, inner - LANES)
                mean_x, mean_y = _blurred(lines, column), _blurred(lines, width + column)
                both, each = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
                luminance, per_luminance = 2 * both + 0.01**2, 1 / (each + 0.01**2)
                contrast = 2 * (_blurred(lines, 3 * width + column) - both) + 0.03**2
                per_contrast = 1 / (_blurred(lines, 2 * width + column) - each + 0.03**2)
                per_both = per_luminance * per_contrast
                value = luminance * contrast * per_both
                by_mean = mean_y * (contrast - luminance) * per_both + mean_x * value * (per_contrast - per_luminance)
                at = (channel * (height - RIM) + row) * 3 * inner + column
                store(values, column, value)
                store(slopes, at, 2 * by_mean)
                store(slopes, at + inner, -1 * value * per_contrast)
                store(slopes, at + 2 * inner, 2 * luminance * per_both)
            total = 0.0
            for column in range(inner):
                total += values[column]
            totals[channel, row] = total


@kernel
def _compare_backward(
    worker: int, workers: int, seen: Array, truth: Array, slopes: Array, factor: float, result: Array
) -> None:
    channels, height, width = seen.shape
    lines, inner, padded = np.zeros((3, width + RIM), np.float32), width - RIM, width + RIM
    for channel in range(channels):
        for row in range(height * worker // workers, height * (worker + 1) // workers):
            for start in range(0, inner, LANES):
                column = min(start, inner - LANES)
                by_mean = by_square = by_product = spread(0)
                for source in range(max(0, row - RIM), min(row + 1, height - RIM)):
                    at, weight = (channel * (height - RIM) + source) * 3 * inner + column, WINDOW[row - source]
                    by_mean += load(slopes, at) * weight
                    by_square += load(slopes, at + inner) * weight
                    by_product += load(slopes, at + 2 * inner) * weight
                store(lines, RIM + column, by_mean)
                store(lines, padded + RIM + column, by_square)
                store(lines, 2 * padded + RIM + column, by_product)
            for start in range(0, width, LANES):
                column = min(start, width - LANES)
                at = (channel * height + row) * width + column
                total = _blurred(lines, column) + 2 * load(seen, at) * _blurred(lines, padded + column)
                store(result, at, (total + load(truth, at) * _blurred(lines, 2 * padded + column)) * factor)
