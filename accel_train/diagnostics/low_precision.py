"""Notice trainable weights in bf16 or fp16 whose updates are lost to rounding."""

from functools import partial
from typing import Any

import torch

from accel_train.base.hazards import Hazard, warn_of
from accel_train.context import Run
from accel_train.optim.combined import CombinedOptimizer
from accel_train.runtime.shards import local_part
from accel_train.task import defines
from accel_train.training.step_result import Outcome

LOW_PRECISION = (torch.bfloat16, torch.float16)
VALUES_PER_TENSOR = 4096
MOST_LOST = 0.3


class LowPrecisionWeights:
    """Looks at one step of each launch, once the rate is at its peak: how many weights that had a gradient moved?"""

    def __init__(self, run: Run, optimizer: CombinedOptimizer) -> None:
        schedule: Any = run.option_schedules["lr"]
        unknown_warmup = (run.total_steps or 1000) // 10 if defines(run.task, "build_scheduler") else 0
        self._run, self._optimizer, self._is_done = run, optimizer, False
        self._step = min(max(schedule.delay + schedule.warmup, unknown_warmup), (run.total_steps or 2**62) - 1)
        self._hooks: list[Any] = []
        self._seen: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}
        """Some values of each parameter before the update, and which of them had a gradient."""
        self._watch_if_due()

    def _watch_if_due(self) -> None:
        if self._run.state.step >= self._step:
            watched = [p for p in self._optimizer.parameters if p.dtype in LOW_PRECISION and p.requires_grad]
            self._hooks = [p.register_post_accumulate_grad_hook(partial(_note, self._seen)) for p in watched]
            self._is_done = not watched
            self._run.cleanup.callback(self._stop_watching)

    def _stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def add(self, outcome: Outcome) -> None:
        if self._is_done:
            return
        if not self._hooks:
            self._watch_if_due()
        elif outcome.should_apply:
            self._is_done = True
            self._stop_watching()
            self._judge()
        self._seen.clear()

    def _judge(self) -> None:
        lost = total = 0
        for parameter, (before, has_gradient) in self._seen.items():
            state = self._optimizer.state.get(parameter, {})
            is_compensated = any(word in str(key).lower() for key in state for word in ("master", "kahan", "compens"))
            if not is_compensated and not any(_is_float32_twin(value, parameter) for value in state.values()):
                lost += int((has_gradient & (_some(parameter) == before)).sum())
                total += int(has_gradient.sum())
        if lost > MOST_LOST * total:
            dtype = str(next(iter(self._seen)).dtype).removeprefix("torch.")
            hazard = Hazard(
                "precision",
                f"The trainable weights are {dtype}, too imprecise for their updates: {lost / total:.0%} of "
                f"those with a gradient did not move in step {self._run.state.logged_step}.",
                "Keep trainable weights in float32, and compute in bf16 with --precision bf16.",
            )
            warn_of(hazard)


def _note(seen: dict[Any, Any], parameter: Any) -> None:
    if parameter.grad is not None and not parameter.grad.is_sparse:
        seen[parameter] = _some(parameter).clone(), _some(parameter.grad) != 0


def _some(tensor: torch.Tensor) -> torch.Tensor:
    values = local_part(tensor.detach()).flatten()
    return values[:: max(1, len(values) // VALUES_PER_TENSOR)]


def _is_float32_twin(value: Any, parameter: torch.Tensor) -> bool:
    """Whether this state holds the weights themselves in float32."""
    is_alike = isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.shape == parameter.shape
    return is_alike and torch.equal(_some(value).to(parameter.dtype), _some(parameter))
