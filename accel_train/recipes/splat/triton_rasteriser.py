"""Blend footprints into a picture on a GPU, front to back, and take the gradient back to them.

One program has one tile of pixels, and writes one gradient per tile and splat. Each splat's are then added in the order
of the tiles: no atomics are needed.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel_train.recipes.splat import conventions
from accel_train.recipes.splat.conventions import DEPTH, LOG_OPACITY, XX, XY, YY, X, Y

TILE, CHUNK = tl.constexpr(16), tl.constexpr(16)
"""Pixels along a tile's side, and splats that are blended at once."""
WIDTH = tl.constexpr(len(conventions.COLUMNS))
LEAST_ALPHA, MOST_ALPHA = tl.constexpr(conventions.LEAST_ALPHA), tl.constexpr(conventions.MOST_ALPHA)
LEAST_LIGHT = tl.constexpr(conventions.LEAST_LIGHT)
WARPS = 8


class Rasterise(torch.autograd.Function):
    """From footprints (N, 10) to (4, H, W): the colours on black, and the share of light that passes all splats."""

    @staticmethod
    def forward(context: Any, footprints: Tensor, width: int, height: int) -> Tensor:
        footprints, image = footprints.contiguous(), footprints.new_empty(4, height, width)
        context.lists = starts, splats, _, _ = _list_by_tile(footprints, width, height)
        blend[(len(starts) - 1,)](footprints, starts, splats, image, width, height, num_warps=WARPS)
        context.save_for_backward(footprints, image)
        return image

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (footprints, image), (starts, splats, places, counts) = context.saved_tensors, context.lists
        slots, (_, height, width) = footprints.new_zeros(len(splats), WIDTH.value), image.shape
        tensors = footprints, starts, splats, places, image, gradient.contiguous(), slots
        blend_backward[(len(starts) - 1,)](*tensors, width, height, num_warps=WARPS)
        return torch.segment_reduce(slots, "sum", lengths=counts, unsafe=True), None, None


def _list_by_tile(rows: Tensor, width: int, height: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where each tile's list starts, the lists, each entry's place when ordered by splat, and each splat's count."""
    radius2 = 2 * (rows[:, LOG_OPACITY] - math.log(conventions.LEAST_ALPHA))
    determinant = (rows[:, XX].double() * rows[:, YY] - rows[:, XY].double().square()).clamp(min=1e-30)
    firsts, extents = [], []
    for middle, other, size in ((X, YY, width), (Y, XX, height)):
        reach, tiles = (radius2 * rows[:, other] / determinant).sqrt(), math.ceil(size / TILE.value)
        first = ((rows[:, middle] - reach) / TILE.value).floor().nan_to_num().clamp(0, tiles).long()
        end = ((rows[:, middle] + reach) / TILE.value).ceil().nan_to_num().clamp(0, tiles).long()
        firsts.append(first)
        extents.append(end - first)
    counts, columns = extents[0] * extents[1] * (rows[:, DEPTH] > 0), math.ceil(width / TILE.value)
    splats = torch.repeat_interleave(counts, output_size=int(counts.sum()))  # one wait for the device, not two
    within = torch.arange(len(splats), device=rows.device) - (counts.cumsum(0) - counts)[splats]
    tile = (
        (firsts[1][splats] + within // extents[0][splats]) * columns + firsts[0][splats] + within % extents[0][splats]
    )
    keys, places = (tile * 2**32 + rows[:, DEPTH].contiguous().view(torch.int32)[splats]).sort(stable=True)
    bounds = torch.arange(columns * math.ceil(height / TILE.value) + 1, device=rows.device) * 2**32
    return torch.searchsorted(keys, bounds), splats[places], places, counts


@triton.jit
def _pixels(width, height):  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    tile, within, columns = tl.program_id(0), tl.arange(0, TILE * TILE), tl.cdiv(width, TILE)
    x, y = tile % columns * TILE + within % TILE, tile // columns * TILE + within // TILE
    return x + 0.5, y + 0.5, y * width + x, (x < width) & (y < height)


@triton.jit
def _blend_chunk(row, is_entry, x, y, light):  # type: ignore[no-untyped-def]
    """For (CHUNK, pixels): the offsets, alpha, and each splat's weight. Then the light behind the chunk."""
    dx, dy = x[None, :] - tl.load(row)[:, None], y[None, :] - tl.load(row + 1)[:, None]
    xx, xy, yy = tl.load(row + 2)[:, None], tl.load(row + 3)[:, None], tl.load(row + 4)[:, None]
    alpha = tl.exp(tl.load(row + 5)[:, None] - 0.5 * (xx * dx * dx + yy * dy * dy) - xy * dx * dy)
    alpha = tl.where(is_entry[:, None] & (alpha > LEAST_ALPHA), tl.minimum(alpha, MOST_ALPHA), 0.0)
    after = light[None, :] * tl.cumprod(1 - alpha, axis=0)
    before = after / (1 - alpha)
    alpha = tl.where(before > LEAST_LIGHT, alpha, 0.0)
    return dx, dy, alpha, alpha * before, tl.min(tl.where(before > LEAST_LIGHT, after, light[None, :]), axis=0)


@triton.jit
def blend(rows, starts, splats, image, width, height):  # type: ignore[no-untyped-def]
    x, y, at, is_pixel = _pixels(width, height)
    entry, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    light = tl.where(is_pixel, 1.0, 0.0)
    red, green, blue = light * 0, light * 0, light * 0
    while (entry < end) & (tl.max(light, axis=0) > LEAST_LIGHT):
        entries = entry + tl.arange(0, CHUNK)
        row = rows + WIDTH * tl.load(splats + tl.minimum(entries, end - 1))
        _, _, _, weight, light = _blend_chunk(row, entries < end, x, y, light)
        red += tl.sum(weight * tl.load(row + 6)[:, None], axis=0)
        green += tl.sum(weight * tl.load(row + 7)[:, None], axis=0)
        blue += tl.sum(weight * tl.load(row + 8)[:, None], axis=0)
        entry += CHUNK
    tl.store(image + at, red, is_pixel)
    tl.store(image + width * height + at, green, is_pixel)
    tl.store(image + 2 * width * height + at, blue, is_pixel)
    tl.store(image + 3 * width * height + at, light, is_pixel)


@triton.jit
def blend_backward(rows, starts, splats, places, image, gradient, slots, width, height):  # type: ignore[no-untyped-def]
    """Front to back too: what lies behind a splat is the finished pixel less what has been blended so far."""
    x, y, at, is_pixel = _pixels(width, height)
    entry, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    light, plane = tl.where(is_pixel, 1.0, 0.0), width * height
    of_red, of_green = tl.load(gradient + at, is_pixel, 0.0), tl.load(gradient + plane + at, is_pixel, 0.0)
    of_blue, rest = tl.load(gradient + 2 * plane + at, is_pixel, 0.0), light * 0
    for channel in tl.static_range(4):
        offset = channel * plane + at
        rest += tl.load(gradient + offset, is_pixel, 0.0) * tl.load(image + offset, is_pixel, 0.0)
    while (entry < end) & (tl.max(light, axis=0) > LEAST_LIGHT):
        entries = entry + tl.arange(0, CHUNK)
        is_entry, entries = entries < end, tl.minimum(entries, end - 1)
        row, slot = rows + WIDTH * tl.load(splats + entries), slots + WIDTH * tl.load(places + entries)
        dx, dy, alpha, weight, light = _blend_chunk(row, is_entry, x, y, light)
        red, green, blue = tl.load(row + 6)[:, None], tl.load(row + 7)[:, None], tl.load(row + 8)[:, None]
        own = weight * (of_red[None, :] * red + of_green[None, :] * green + of_blue[None, :] * blue)
        behind = rest[None, :] - tl.cumsum(own, axis=0)
        rest -= tl.sum(own, axis=0)
        to_log_alpha = tl.where(alpha < MOST_ALPHA, own - behind * alpha / (1 - alpha), 0.0)
        xx, xy, yy = tl.load(row + 2)[:, None], tl.load(row + 3)[:, None], tl.load(row + 4)[:, None]
        to_x, to_y = to_log_alpha * (xx * dx + xy * dy), to_log_alpha * (yy * dy + xy * dx)
        tl.store(slot, tl.sum(to_x, axis=1), is_entry)
        tl.store(slot + 1, tl.sum(to_y, axis=1), is_entry)
        tl.store(slot + 2, -0.5 * tl.sum(to_log_alpha * dx * dx, axis=1), is_entry)
        tl.store(slot + 3, -tl.sum(to_log_alpha * dx * dy, axis=1), is_entry)
        tl.store(slot + 4, -0.5 * tl.sum(to_log_alpha * dy * dy, axis=1), is_entry)
        tl.store(slot + 5, tl.sum(to_log_alpha, axis=1), is_entry)
        tl.store(slot + 6, tl.sum(weight * of_red[None, :], axis=1), is_entry)
        tl.store(slot + 7, tl.sum(weight * of_green[None, :], axis=1), is_entry)
        tl.store(slot + 8, tl.sum(weight * of_blue[None, :], axis=1), is_entry)
        tl.store(slot + 9, tl.sum(tl.abs(to_x) + tl.abs(to_y), axis=1), is_entry)
        entry += CHUNK
