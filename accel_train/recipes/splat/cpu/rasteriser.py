"""Blend footprints into a picture, front to back, and take the gradient back to them.

The picture is cut into bands of eight rows, so that a column of a band is one vector. A thread has whole bands, and
writes one gradient per band and splat. Those are then added in the order of the bands: no atomics are needed.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.recipes.splat.conventions import (
    BLUE,
    COLUMNS,
    DEPTH,
    GREEN,
    LEAST_ALPHA,
    LEAST_LIGHT,
    LOG_OPACITY,
    MOST_ALPHA,
    RED,
    XX,
    XY,
    YY,
    X,
    Y,
)
from accel_train.recipes.splat.cpu.lanes import (
    LANES,
    absolute,
    exp2,
    if_above,
    is_any_above,
    lane_numbers,
    load,
    prefetch,
    spread,
    store,
    sums,
)
from accel_train.recipes.splat.cpu.threads import Array, as_array, in_parallel, inlined, kernel, parallel_kernel, prange

LOG2_E, LOG_LEAST_ALPHA, WIDTH = math.log2(math.e), math.log(LEAST_ALPHA), len(COLUMNS)
SLOT = 2 * LANES
"""Floats that are set aside for one gradient, so that it is written as two vectors."""


class Rasterise(torch.autograd.Function):
    """From footprints (N, 10) to (4, H, W): the colours on black, and the share of light that passes all splats."""

    @staticmethod
    def forward(context: Any, footprints: Tensor, width: int, height: int) -> Tensor:
        rows, image = as_array(footprints), torch.empty(4, height, width, dtype=torch.float32)
        keys, bands = _depth_keys(rows, height)
        starts, splats = _list_by_band(_by_depth(keys), bands, height)
        spans, ends = np.empty((len(splats), 2), np.int32), np.empty_like(starts)
        in_parallel(_blend_all, rows, starts, ends, splats, spans, image.numpy())
        context.lists = starts, ends, splats, spans
        context.save_for_backward(footprints, image)
        return image

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (footprints, image), (starts, ends, splats, spans) = context.saved_tensors, context.lists
        slots = torch.empty(len(splats), SLOT, dtype=torch.float32).numpy()
        arrays = as_array(image), as_array(gradient), slots
        in_parallel(_blend_backward_all, as_array(footprints), starts, ends, splats, spans, *arrays)
        total = torch.zeros(footprints.shape, dtype=torch.float32)
        _add_in_order(starts, ends, splats, slots, total.numpy())
        return total, None, None


@inlined
def _extent(rows: Array, splat: int) -> tuple[float, float]:
    """The ellipse within which alpha counts: its squared radius in deviations, and the determinant of its matrix."""
    xx, xy, yy = np.float64(rows[splat, XX]), np.float64(rows[splat, XY]), np.float64(rows[splat, YY])
    return 2 * (rows[splat, LOG_OPACITY] - LOG_LEAST_ALPHA), max(xx * yy - xy * xy, 1e-30)


@inlined
def _pixels_between(low: float, high: float, count: int) -> tuple[int, int]:
    """The range of pixels whose centres lie between the two. It is empty if either is NaN."""
    if not low <= high:
        return 0, 0
    return math.ceil(min(max(low - 0.5, 0.0), count)), math.floor(min(max(high + 0.5, 0.0), count))


@kernel
def _depth_keys(rows: Array, height: int) -> tuple[Array, Array]:
    """For the splats in sight, their depth's bits above their number; and for each splat its range of bands."""
    keys, bands, count = np.empty(len(rows), np.uint64), np.empty((len(rows), 2), np.int32), 0
    bits = rows.view(np.uint32)
    for splat in range(len(rows)):
        if rows[splat, DEPTH] > 0:
            radius2, determinant = _extent(rows, splat)
            reach = math.sqrt(radius2 * rows[splat, XX] / determinant)
            top, bottom = _pixels_between(rows[splat, Y] - reach, rows[splat, Y] + reach, height)
            if top < bottom:
                bands[splat, 0], bands[splat, 1] = top // LANES, (bottom + LANES - 1) // LANES
                keys[count] = np.uint64(bits[splat, DEPTH]) << np.uint64(32) | np.uint64(splat)
                count += 1
    return keys[:count], bands


@kernel
def _by_depth(keys: Array) -> Array:
    """The splats' numbers from front to back. A radix sort takes a quarter of the time of NumPy's."""
    others, digits = np.empty_like(keys), np.uint64(2**11 - 1)
    for shift in (np.uint64(32), np.uint64(43), np.uint64(54)):
        counts = np.zeros(2**11, np.uint32)
        for key in keys:
            counts[key >> shift & digits] += 1
        following = (counts.cumsum() - counts).astype(np.uint32)
        for key in keys:
            others[following[key >> shift & digits]] = key
            following[key >> shift & digits] += 1
        keys, others = others, keys
    return keys.astype(np.uint32)


@kernel
def _list_by_band(order: Array, bands: Array, height: int) -> tuple[Array, Array]:
    """Each band's splats from front to back, one list after the other, and where each list starts."""
    starts = np.zeros((height + LANES - 1) // LANES + 1, np.int64)
    bands = (
        bands.view(np.int64)[:, 0][order].view(np.int32).reshape(-1, 2)
    )  # in one sweep, whose reads do not wait for each other
    for place in range(len(order)):
        starts[bands[place, 0]] += 1
        starts[bands[place, 1]] -= 1
    lengths = starts.cumsum()
    starts = lengths.cumsum() - lengths
    splats, following = np.empty(starts[-1], np.uint32), starts.copy()
    for place in range(len(order)):
        for band in range(bands[place, 0], bands[place, 1]):
            splats[following[band]] = order[place]
            following[band] += 1
    return starts, splats


@inlined
def _columns(rows: Array, splat: int, top: int, width: int) -> tuple[int, int]:
    """The columns that the splat's ellipse reaches within the band."""
    radius2, determinant = _extent(rows, splat)
    xx, xy, first = rows[splat, XX], rows[splat, XY], top + 0.5 - rows[splat, Y]
    at_tip = xy * math.sqrt(radius2 / (determinant * rows[splat, YY]))  # the row of its leftmost point
    left, right = min(max(at_tip, first), first + LANES - 1), min(max(-at_tip, first), first + LANES - 1)
    low = -xy * left - math.sqrt(max(xx * radius2 - determinant * left * left, 0.0))
    high = -xy * right + math.sqrt(max(xx * radius2 - determinant * right * right, 0.0))
    return _pixels_between(rows[splat, X] + low / xx, rows[splat, X] + high / xx, width)


@inlined
def _look_ahead(rows: Array, splats: Array, entry: int) -> None:
    at = splats[min(entry + 8, len(splats) - 1)] * WIDTH
    prefetch(rows, at)
    prefetch(rows, at + WIDTH - 1)


@inlined
def _parabola(rows: Array, splat: int, dy: Any) -> tuple[Any, Any, Any]:
    """log2 of alpha along each row, as the coefficients of dx², dx and 1."""
    constant = (rows[splat, LOG_OPACITY] - dy * dy * rows[splat, YY] * 0.5) * LOG2_E
    return spread(rows[splat, XX]) * (-0.5 * LOG2_E), dy * rows[splat, XY] * -LOG2_E, constant


@inlined
def _alpha(parabola: tuple[Any, Any, Any], dx: Any, light: Any) -> Any:
    power = (parabola[0] * dx + parabola[1]) * dx + parabola[2]
    alpha = if_above(power, LOG_LEAST_ALPHA * LOG2_E, exp2(power), 0)
    return if_above(light, LEAST_LIGHT, if_above(MOST_ALPHA, alpha, alpha, MOST_ALPHA), 0)


@kernel
def _blend(
    worker: int, workers: int, rows: Array, starts: Array, ends: Array, splats: Array, spans: Array, image: Array
) -> None:
    """Each list is cut down to the splats that show, up to `ends`, with their columns in `spans`."""
    _, height, width = image.shape
    pixels = np.empty((width, 4, LANES), np.float32)
    for band in range(worker, len(starts) - 1, workers):
        top, shown = band * LANES, starts[band]
        filled = min(LANES, height - top)
        for column in range(width):
            for channel in range(4):
                store(pixels, (4 * column + channel) * LANES, if_above(filled, lane_numbers(), channel == 3, 0))
        for entry in range(starts[band], starts[band + 1]):  # apart from the blending, so that their roots overlap
            _look_ahead(rows, splats, entry)
            spans[entry, 0], spans[entry, 1] = _columns(rows, splats[entry], top, width)
        for entry in range(starts[band], starts[band + 1]):
            splat, first, end = splats[entry], np.int64(spans[entry, 0]), spans[entry, 1]
            while first < end and not is_any_above(load(pixels, (4 * first + 3) * LANES), LEAST_LIGHT):
                first += 1
            if first >= end:
                continue
            splats[shown], spans[shown, 0], spans[shown, 1] = splat, first, end
            shown += 1
            parabola = _parabola(rows, splat, lane_numbers() + (top + 0.5 - rows[splat, Y]))
            red, green, blue = spread(rows[splat, RED]), spread(rows[splat, GREEN]), spread(rows[splat, BLUE])
            dx = spread(first + 0.5 - rows[splat, X])
            for at in range(4 * LANES * first, 4 * LANES * end, 4 * LANES):
                light = load(pixels, at + 3 * LANES)
                weight = _alpha(parabola, dx, light) * light
                store(pixels, at, load(pixels, at) + weight * red)
                store(pixels, at + LANES, load(pixels, at + LANES) + weight * green)
                store(pixels, at + 2 * LANES, load(pixels, at + 2 * LANES) + weight * blue)
                store(pixels, at + 3 * LANES, light - weight)
                dx += 1
        ends[band] = shown
        for channel in range(4):
            for row in range(filled):
                line = image[channel, top + row]
                for column in range(width):
                    line[column] = pixels[column, channel, row]


@inlined
def _start_band(pixels: Array, image: Array, gradient: Array, top: int) -> None:
    """Per pixel: the gradients of its three colours, its light, and the dot product of its gradient with its value."""
    pixels[:] = 0
    for row in range(min(LANES, image.shape[1] - top)):
        for column in range(image.shape[2]):
            product = gradient[3, top + row, column] * image[3, top + row, column]
            for channel in range(3):
                pixels[column, channel, row] = gradient[channel, top + row, column]
                product += gradient[channel, top + row, column] * image[channel, top + row, column]
            pixels[column, 3, row], pixels[column, 4, row] = 1, product


@kernel
def _blend_backward(
    worker: int,
    workers: int,
    rows: Array,
    starts: Array,
    ends: Array,
    splats: Array,
    spans: Array,
    image: Array,
    gradient: Array,
    slots: Array,
) -> None:
    """Front to back too: what lies behind a splat is the finished pixel less what has been blended so far."""
    pixels = np.empty((image.shape[2], 5, LANES), np.float32)
    for band in range(worker, len(starts) - 1, workers):
        top = band * LANES
        _start_band(pixels, image, gradient, top)
        for entry in range(starts[band], ends[band]):
            _look_ahead(rows, splats, entry)
            splat, first, end = splats[entry], spans[entry, 0], spans[entry, 1]
            xx, xy, yy = spread(rows[splat, XX]), spread(rows[splat, XY]), spread(rows[splat, YY])
            red, green, blue = spread(rows[splat, RED]), spread(rows[splat, GREEN]), spread(rows[splat, BLUE])
            dx, dy = spread(first + 0.5 - rows[splat, X]), lane_numbers() + (top + 0.5 - rows[splat, Y])
            parabola = _parabola(rows, splat, dy)
            to_red = to_green = to_blue = total = times_dx = times_dx2 = pull = spread(0)
            for at in range(5 * LANES * first, 5 * LANES * end, 5 * LANES):
                of_red, of_green, of_blue = load(pixels, at), load(pixels, at + LANES), load(pixels, at + 2 * LANES)
                light = load(pixels, at + 3 * LANES)
                alpha = _alpha(parabola, dx, light)
                weight = alpha * light
                own = weight * (of_red * red + of_green * green + of_blue * blue)
                behind = load(pixels, at + 4 * LANES) - own
                store(pixels, at + 3 * LANES, light - weight)
                store(pixels, at + 4 * LANES, behind)
                to_red += weight * of_red
                to_green += weight * of_green
                to_blue += weight * of_blue
                to_log_alpha = if_above(MOST_ALPHA, alpha, own - behind * alpha / (1 - alpha), 0)
                total += to_log_alpha
                times_dx += to_log_alpha * dx
                times_dx2 += to_log_alpha * dx * dx
                pull += absolute(to_log_alpha) * (absolute(xx * dx + xy * dy) + absolute(yy * dy + xy * dx))
                dx += 1
            times_dy = total * dy
            to_x, to_y = xx * times_dx + xy * times_dy, yy * times_dy + xy * times_dx
            to_xx, to_xy, to_yy = times_dx2 * -0.5, times_dx * dy * -1, times_dy * dy * -0.5
            store(slots, entry * SLOT, sums((to_x, to_y, to_xx, to_xy, to_yy, total, to_red, to_green)))
            store(slots, entry * SLOT + LANES, sums((to_blue, pull, to_blue, pull, to_blue, pull, to_blue, pull)))


@kernel
def _add_in_order(starts: Array, ends: Array, splats: Array, slots: Array, total: Array) -> None:
    for band in range(len(starts) - 1):
        for entry in range(starts[band], ends[band]):
            _look_ahead(total, splats, entry)
            splat = splats[entry]
            store(total, splat * WIDTH, load(total, splat * WIDTH) + load(slots, entry * SLOT))
            for column in range(LANES, WIDTH):
                total[splat, column] += slots[entry, column]


@parallel_kernel
def _blend_all(
    workers: int, rows: Array, starts: Array, ends: Array, splats: Array, spans: Array, image: Array
) -> None:
    for worker in prange(workers):
        _blend(np.int64(worker), workers, rows, starts, ends, splats, spans, image)


@parallel_kernel
def _blend_backward_all(
    workers: int,
    rows: Array,
    starts: Array,
    ends: Array,
    splats: Array,
    spans: Array,
    image: Array,
    gradient: Array,
    slots: Array,
) -> None:
    for worker in prange(workers):
        _blend_backward(np.int64(worker), workers, rows, starts, ends, splats, spans, image, gradient, slots)
