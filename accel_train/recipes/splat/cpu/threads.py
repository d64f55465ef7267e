"""Compile a kernel, and run it on the threads that torch computes with."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event

log = logging.getLogger(__name__)

Array = np.ndarray[Any, Any]
# Not all of fastmath: a NaN must reach the loss, so that its step is skipped.
OPTIONS: dict[str, Any] = {"fastmath": {"contract", "arcp", "nsz"}, "error_model": "numpy"}
inlined: Any = numba.njit(forceinline=True, **OPTIONS)
prange: Any = numba.prange


class _SaysItCompiles(event.Listener):
    """Numba tells it only of kernels that are not on the disk yet."""

    has_said = False

    def on_start(self, _: object) -> None:
        if not self.has_said:
            self.has_said = True
            log.info("Compiling the CPU kernels. This takes about half a minute, at the first launch only.")

    def on_end(self, _: object) -> None:
        """Numba needs both."""


_COMPILING = _SaysItCompiles()


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile it, and keep the result on the disk if Numba finds a folder that it may write to."""
    try:
        return numba.njit(cache=True, parallel=parallel, **OPTIONS)(function)
    except RuntimeError:
        return numba.njit(parallel=parallel, **OPTIONS)(function)


def parallel_kernel(function: Callable[..., Any]) -> Any:
    """Only for a loop over workers that each call a `kernel`: Numba would rewrite any other code in it."""
    return kernel(function, parallel=True)


def in_parallel(compiled: Any, *arguments: Any) -> None:
    """Call a `parallel_kernel` with the number of workers, and the arguments.

    Where Numba uses OpenMP it shares torch's threads. A pool of our own would compete with those as they spin.
    """
    workers, before = torch.get_num_threads(), numba.get_num_threads()
    numba.set_num_threads(min(workers, numba.config.NUMBA_NUM_THREADS))
    try:
        with nullcontext() if compiled.signatures else event.install_listener("numba:compile", _COMPILING):
            compiled(workers, *arguments)
    finally:
        numba.set_num_threads(before)
        if torch.get_num_threads() != workers:  # Numba's start sets OpenMP's count for the whole process
            torch.set_num_threads(workers)


def as_array(tensor: torch.Tensor) -> Array:
    return tensor.detach().float().contiguous().numpy()
