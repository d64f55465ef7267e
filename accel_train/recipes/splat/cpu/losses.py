"""`splat.losses` and its gradient, a row at a time, in a small part of the time that convolutions take on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.recipes.scenes.quality import SSIM_SIGMA, SSIM_WINDOW
from accel_train.recipes.splat.cpu.lanes import LANES, if_above, load, spread, store
from accel_train.recipes.splat.cpu.threads import Array, as_array, in_parallel, inlined, kernel, parallel_kernel, prange

RIM = SSIM_WINDOW - 1
LEAST_SIDE = RIM + LANES
_BELL = np.exp(-((np.arange(SSIM_WINDOW) - RIM / 2) ** 2) / (2 * SSIM_SIGMA**2))
WINDOW = (_BELL / _BELL.sum()).astype(np.float32)


class Compare(torch.autograd.Function):
    """Takes and gives what `splat.losses.compare` does. The squared error has no gradient."""

    @staticmethod
    def forward(context: Any, image: Tensor, rgba: Tensor, mask: Tensor | None, background: Tensor) -> Tensor:
        (height, width, _), behind = rgba.shape, as_array(background)
        pair = torch.empty(2, 3, height, width, dtype=torch.float32).numpy()
        slopes = torch.empty(3, height - RIM, 3, width - RIM, dtype=torch.float32).numpy()
        counted = np.ones((height, width), bool) if mask is None else mask.contiguous().numpy()
        totals = np.zeros((3, height))
        in_parallel(_compose_all, as_array(image), rgba.contiguous().numpy(), counted, behind, pair, totals)
        in_parallel(_compare_all, pair, slopes, totals)
        counts = 3 * np.array([height * width, (height - RIM) * (width - RIM), height * width])
        context.saved = pair, slopes, counted, behind, counts
        return torch.from_numpy(totals.sum(1) / counts).float()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        *arrays, counts = context.saved
        result = torch.empty(4, *arrays[0].shape[2:], dtype=torch.float32)
        in_parallel(_compare_backward_all, *arrays, as_array(gradient) / counts, result.numpy())
        return result, None, None, None


@inlined
def _share(worker: int, workers: int, count: int) -> range:
    return range(count * worker // workers, count * (worker + 1) // workers)


@kernel
def _compose(
    worker: int, workers: int, image: Array, rgba: Array, mask: Array, background: Array, pair: Array, totals: Array
) -> None:
    """The rendering and the photo on the background, and each row's sums of absolute and of squared errors."""
    height, width, to_share = rgba.shape[0], rgba.shape[1], np.float32(1 / 255)
    for row in _share(worker, workers, height):
        absolute = squared = 0.0
        for column in range(width):
            alpha, light = np.float32(rgba[row, column, 3]) * to_share, image[3, row, column]
            errors = squares = np.float32(0)
            for channel in range(3):
                behind = background[channel]
                truth = behind + alpha * (np.float32(rgba[row, column, channel]) * to_share - behind)
                seen = image[channel, row, column] + light * behind if mask[row, column] else truth
                pair[0, channel, row, column], pair[1, channel, row, column] = seen, truth
                errors, squares = errors + abs(seen - truth), squares + (seen - truth) * (seen - truth)
            absolute, squared = absolute + float(errors), squared + float(squares)
        totals[0, row], totals[2, row] = absolute, squared


@inlined
def _blurred(lines: Array, offset: int) -> Any:
    """In two sums, which the processor can work on at once."""
    even, odd = load(lines, offset) * WINDOW[0], spread(0)
    for k in range(1, SSIM_WINDOW, 2):
        odd += load(lines, offset + k) * WINDOW[k]
        even += load(lines, offset + k + 1) * WINDOW[k + 1]
    return even + odd


@kernel
def _compare(worker: int, workers: int, pair: Array, slopes: Array, totals: Array) -> None:
    """SSIM, and its `slopes` by the local means of x, x² and xy. A row's last vector overlaps the one before."""
    _, channels, height, width = pair.shape
    lines, values, inner = np.empty((4, width), np.float32), np.empty(width - RIM, np.float32), width - RIM
    for channel in range(channels):
        for row in _share(worker, workers, height - RIM):
            for start in range(0, width, LANES):
                column = min(start, width - LANES)
                mean_x = mean_y = squares = product = spread(0)
                for k in range(SSIM_WINDOW):
                    at = (channel * height + row + k) * width + column
                    x, y = load(pair, at), load(pair, at + channels * height * width)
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
            totals[1, row] += values.sum()


@kernel
def _compare_backward(
    worker: int, workers: int, pair: Array, slopes: Array, mask: Array, background: Array, factors: Array, result: Array
) -> None:
    _, channels, height, width = pair.shape
    lines, inner, padded = np.zeros((3, width + RIM), np.float32), width - RIM, width + RIM
    of_l1, of_ssim = spread(factors[0]), spread(factors[1])
    for row in _share(worker, workers, height):
        for channel in range(channels):
            for start in range(0, inner, LANES):
                column = min(start, inner - LANES)
                by_mean = by_square = by_product = spread(0)
                for k in range(SSIM_WINDOW):
                    if 0 <= row - k < height - RIM:
                        at = (channel * (height - RIM) + row - k) * 3 * inner + column
                        by_mean += load(slopes, at) * WINDOW[k]
                        by_square += load(slopes, at + inner) * WINDOW[k]
                        by_product += load(slopes, at + 2 * inner) * WINDOW[k]
                store(lines, RIM + column, by_mean)
                store(lines, padded + RIM + column, by_square)
                store(lines, 2 * padded + RIM + column, by_product)
            for start in range(0, width, LANES):
                column = min(start, width - LANES)
                at = (channel * height + row) * width + column
                x, y = load(pair, at), load(pair, at + channels * height * width)
                total = _blurred(lines, column) + 2 * x * _blurred(lines, padded + column)
                total += y * _blurred(lines, 2 * padded + column)
                store(result, at, total * of_ssim + if_above(x, y, of_l1, if_above(y, x, -1 * of_l1, 0)))
        red, green, blue, light, counts = result[0, row], result[1, row], result[2, row], result[3, row], mask[row]
        for column in range(width):
            if not counts[column]:
                red[column] = green[column] = blue[column] = 0
            light[column] = red[column] * background[0] + green[column] * background[1] + blue[column] * background[2]


@parallel_kernel
def _compose_all(
    workers: int, image: Array, rgba: Array, mask: Array, background: Array, pair: Array, totals: Array
) -> None:
    for worker in prange(workers):
        _compose(np.int64(worker), workers, image, rgba, mask, background, pair, totals)


@parallel_kernel
def _compare_all(workers: int, pair: Array, slopes: Array, totals: Array) -> None:
    for worker in prange(workers):
        _compare(np.int64(worker), workers, pair, slopes, totals)


@parallel_kernel
def _compare_backward_all(
    workers: int, pair: Array, slopes: Array, mask: Array, background: Array, factors: Any, result: Array
) -> None:
    for worker in prange(workers):
        _compare_backward(np.int64(worker), workers, pair, slopes, mask, background, factors, result)
