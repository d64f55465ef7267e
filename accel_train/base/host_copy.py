"""Copies of tensors in the host's memory, for which training stands still."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE = 2**21


def host_copy(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    tensor = tensor.detach()
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not is_plain or tensor.nbytes < 2 * HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return tensor.to("cpu", copy=True, memory_format=memory_format)
    # Faults on fresh 4 KB pages take longer than the copying: huge pages cut a snapshot's time to under half.
    memory = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    strides = torch.empty_like(tensor, device="meta", memory_format=memory_format).stride()
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)
