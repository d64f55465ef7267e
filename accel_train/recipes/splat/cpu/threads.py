"""Compile a kernel, and run it on as many threads as torch computes with."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

Array = np.ndarray[Any, Any]
# Not all of fastmath: a NaN must reach the loss, so that its step is skipped.
OPTIONS: dict[str, Any] = {"fastmath": {"contract", "arcp", "nsz"}, "error_model": "numpy"}
kernel: Any = numba.njit(nogil=True, cache=True, **OPTIONS)
inlined: Any = numba.njit(forceinline=True, **OPTIONS)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="splat")


def in_parallel(compiled: Callable[..., None], *arguments: Any) -> None:
    """Call `compiled(worker, workers, *arguments)` once per thread. No two may write to one place."""
    workers = torch.get_num_threads()
    others = [_pool(os.getpid()).submit(compiled, worker, workers, *arguments) for worker in range(1, workers)]
    compiled(0, workers, *arguments)
    for other in others:
        other.result()


def as_array(tensor: torch.Tensor) -> Array:
    return tensor.detach().float().contiguous().numpy()
