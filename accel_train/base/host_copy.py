"""Copies of tensors in the host's memory, for which training stands still."""

import ctypes
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2**21


def host_copy(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.nbytes < 2 * HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return tensor.to("cpu", copy=True, memory_format=memory_format)
    copy = torch.empty_like(tensor, device="cpu", memory_format=memory_format)
    # Faults on fresh 4 KB pages take several times as long as the copying. It is only advice, so failure is harmless.
    skipped = -copy.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(copy.data_ptr() + skipped), ctypes.c_size_t(copy.nbytes - skipped)
    ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return copy.copy_(tensor)
