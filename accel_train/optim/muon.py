"""torch's Muon, at a speed that any CPU can bear."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accel_train.base.torch_private import cpu_has_bf16


class Muon(torch.optim.Muon):
    """Orthogonalises in float32 on a CPU without bf16, which would take over ten times as long to emulate it."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with nullcontext() if cpu_has_bf16() else _Float32OnCpu():
            return super().step(closure)


class _Float32OnCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.bfloat16 and args[0].is_cpu:
            return args[0].to(torch.float32, copy=True)  # a copy, since Muon goes on to divide it in place
        return function(*args, **(kwargs or {}))
