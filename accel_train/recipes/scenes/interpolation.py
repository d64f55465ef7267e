"""Trilinear interpolation in a table of feature rows, with a gradient that is the same on every call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CORNERS = torch.cartesian_prod(*[torch.tensor([0, 1])] * 3)  # (8, 3), z fastest


def corner_weights(fractions: Tensor) -> Tensor:
    """(N, 8) in the order of `CORNERS`, from positions (N, 3) within a cell."""
    x, y, z = fractions.T.contiguous()  # axis by axis, so that each product runs along memory
    x, y, z = (torch.stack([1 - axis, axis]) for axis in (x, y, z))
    return ((x[:, None] * y).view(4, 1, len(fractions)) * z).view(8, len(fractions)).T.contiguous()


class _Blend(torch.autograd.Function):
    """`embedding_bag`, whose own backward pass sorts all indices and takes three times as long on a CPU."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(table if ctx.needs_input_grad[2] else None, rows, weights)
        ctx.table_shape = table.shape
        return F.embedding_bag(rows, table.detach(), per_sample_weights=weights.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (table, rows, weights), (length, channels) = ctx.saved_tensors, ctx.table_shape
        to_weights = None if table is None else (F.embedding(rows, table) * gradient[:, None]).sum(2)
        if not ctx.needs_input_grad[0]:
            return None, None, to_weights
        total, rows = gradient.new_zeros(length, channels), rows.reshape(-1).long()
        if gradient.is_cpu:  # for whole rows it would sort the indices first, which doubles the time
            for channel in range(channels):
                total[:, channel].scatter_add_(0, rows, (weights * gradient[:, channel, None]).reshape(-1))
        else:
            total.index_add_(0, rows, (weights[:, :, None] * gradient[:, None]).reshape(-1, channels))
        return total, None, to_weights


def blend(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """(N, C): the `rows` (N, K) of `table` (V, C), summed with `weights` (N, K)."""
    return _Blend.apply(table, rows, weights)
