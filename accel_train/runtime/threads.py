"""How many threads a process computes with."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil
import torch

from accel_train.base import launcher


def share_out_threads() -> None:
    if launcher.user_chose_threads() or not (launcher.is_launched() or "LOCAL_WORLD_SIZE" in os.environ):
        return
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


@contextmanager
def one_thread() -> Iterator[None]:
    """A worker computes with one thread, and a large sum rounds differently with more."""
    threads = torch.get_num_threads()
    set_openmp, set_mkl = _thread_setters()
    set_openmp(1)
    mkl_threads = set_mkl(1)
    try:
        yield
    finally:
        set_openmp(threads)
        set_mkl(mkl_threads)


@cache
def _thread_setters() -> tuple[Callable[[int], Any], Callable[[int], Any]]:
    """The libraries' own calls, where torch has them: its own rebuilds a pool and empties a cache each time."""
    library = ctypes.CDLL(torch._C.__file__)
    set_openmp = getattr(library, "omp_set_num_threads", torch.set_num_threads)
    return set_openmp, getattr(library, "MKL_Set_Num_Threads_Local", lambda count: count)
