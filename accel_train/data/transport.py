"""Pickle what a loader worker sends, within the limit on open files."""

import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

SMALL_BYTES = 16 * 2**10
MOST_SHARED = 64
"""torch sends each tensor as shared memory, which keeps a file open in both processes for as long as it lives."""


def pickled(message: Any) -> memoryview:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(message)
    return buffer.getbuffer()


class _Pickler(ForkingPickler):
    """Small tensors, and large ones beyond the first few, go through the pipe itself."""

    _shared = 0

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
        if not is_plain or value.is_quantized or value.is_nested or value.requires_grad or not value.numel():
            return NotImplemented
        if value.nbytes > SMALL_BYTES and self._shared < MOST_SHARED:
            self._shared += 1
            return NotImplemented
        dense = value.resolve_conj().resolve_neg().clone()  # with the same layout, on which kernels' rounding depends
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().tobytes()
        return _rebuild, (data, dense.dtype, tuple(dense.shape), dense.stride())


def _rebuild(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).as_strided(shape, strides).clone()
