"""Notice trainable weights in bf16 or fp16 whose updates are lost to rounding."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from accel_train.base.hazards import warn_of
from accel_train.context import Run
from accel_train.optim.saved_state import parameters_of
from accel_train.runtime.shards import local_part
from accel_train.task import defines

LOW_PRECISION = (torch.bfloat16, torch.float16)
VALUES_PER_TENSOR = 4096
MOST_LOST = 0.3


class CoarseWeights:
    """Looks at one step of each launch, once the rate is at its peak: how many weights that had a gradient moved?"""

    def __init__(self, run: Run) -> None:
        schedule: Any = run.option_schedules["lr"]
        unknown_warmup = (run.total_steps or 1000) // 10 if defines(run.task, "build_scheduler") else 0
        self._run, self._is_done = run, False
        self._step = min(max(schedule.delay + schedule.warmup, unknown_warmup), (run.total_steps or 2**62) - 1)

    def watching(self, optimizers: Sequence[torch.optim.Optimizer]) -> AbstractContextManager[None]:
        if self._is_done or self._run.state.step < self._step:
            return nullcontext()
        self._is_done = True
        return self._compare(optimizers)

    @contextmanager
    def _compare(self, optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
        watched = [
            (optimizer, parameter, _some(parameter).clone(), _some(parameter.grad) != 0)
            for optimizer in optimizers
            for parameter in parameters_of(optimizer)
            if parameter.dtype in LOW_PRECISION and parameter.grad is not None and not parameter.grad.is_sparse
        ]
        yield
        lost = total = 0
        for optimizer, parameter, before, has_gradient in watched:
            state = optimizer.state.get(parameter, {})
            is_compensated = any(word in str(key).lower() for key in state for word in ("master", "kahan", "compens"))
            if not is_compensated and not any(_is_float32_twin(value, parameter) for value in state.values()):
                lost, total = (
                    lost + int((has_gradient & (_some(parameter) == before)).sum()),
                    total + int(has_gradient.sum()),
                )
        if lost > MOST_LOST * total:
            warn_of(
                "precision",
                f"The trainable weights are {str(watched[0][1].dtype).removeprefix('torch.')}, which is too coarse for "
                f"their updates: {lost / total:.0%} of those with a gradient did not move "
                f"in step {self._run.state.logged_step + 1}.",
                "Keep trainable weights in float32, and compute in bf16 with --precision bf16.",
            )


def _some(tensor: torch.Tensor) -> torch.Tensor:
    values = local_part(tensor.detach()).flatten()
    return values[:: max(1, len(values) // VALUES_PER_TENSOR)]


def _is_float32_twin(value: Any, parameter: torch.Tensor) -> bool:
    """Whether this state holds the weights themselves in float32."""
    is_alike = isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.shape == parameter.shape
    return is_alike and torch.equal(_some(value).to(parameter.dtype), _some(parameter))
