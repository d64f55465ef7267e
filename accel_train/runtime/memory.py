"""How much memory a process has used, and giving back what it has freed."""

import ctypes
import resource
import sys
from pathlib import Path

import torch


def peak_memory(device: torch.device) -> int:
    """In bytes: of the GPU if the device is one, else of the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # where getrusage would give the parent's peak if that was higher
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def return_freed_memory() -> None:
    """glibc keeps freed pieces of up to 32 MiB, and seldom reuses them for torch's aligned ones.

    A sharded CPU process, which gathers and frees a block at a time, would so come to hold the model several times.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
