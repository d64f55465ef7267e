"""Tensors that are split over the processes along their first dimension, in memory and as stored."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # not imported here: that would slow every start
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. Collective for a sharded one."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def own_rows(like: Any) -> slice:
    """The rows of a sharded tensor that this process holds."""
    each = -(-len(like) // like.device_mesh.size())
    start = min(len(like), each * like.device_mesh.get_local_rank())
    return slice(start, min(len(like), start + each))


def sharded_like(rows: Tensor, like: Any) -> Tensor:
    """This process's rows as a tensor that is split as `like` is."""
    return type(like.detach()).from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


@dataclass(frozen=True)
class Shards:
    """A stored tensor in parts along its first dimension. They are mapped, so only the rows that are used are read."""

    parts: list[Tensor]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(len(part) for part in self.parts), *self.parts[0].shape[1:]])

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        pieces = []
        for part in self.parts:
            pieces.append(part[max(0, start) : max(0, stop)])
            start, stop = start - len(part), stop - len(part)
        return torch.cat(pieces)


def placed_like(value: Any, like: Any) -> Any:
    """A stored value, whole or in `Shards`, split as the parameter `like` is."""
    is_stored_tensor = isinstance(value, Tensor | Shards) and not is_sharded(value)
    if is_sharded(like) and is_stored_tensor and value.shape == like.shape:
        return sharded_like(value[own_rows(like)].to(like.device, copy=isinstance(value, Tensor)), like)
    return value[:] if isinstance(value, Shards) else value
