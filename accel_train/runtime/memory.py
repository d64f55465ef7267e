"""How much memory a process has used, and giving back what it has freed."""

import ctypes
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def peak_memory(device: torch.device) -> int:
    """In bytes: of the GPU if the device is one, else of the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # where getrusage would give the parent's peak if that was higher
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def available_host_memory() -> int:
    """In bytes, within the limit that SLURM or a container has set for this process's control group."""
    available = psutil.virtual_memory().available
    with suppress(OSError, IndexError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().split("0::")[1].strip())
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no limit at this level
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in ("max", "current"))
                available = min(available, limit - used)
    return available


def return_freed_memory() -> None:
    """glibc keeps freed pieces of up to 32 MiB, and seldom reuses them for torch's aligned ones.

    A sharded CPU process, which gathers and frees a block at a time, would so come to hold the model several times.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
