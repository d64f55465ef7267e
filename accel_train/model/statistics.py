"""Sums that a task gathers over steps, and that are the same on every process."""

from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.errors import UserError
from accel_train.base.torch_private import is_in_backward_pass
from accel_train.context import Run


class Statistic(nn.Module):
    """A sum over steps and over the global batch, like each splat's screen gradient. Make it part of the model.

    Add to it in `losses`, and read and `reset` it in `before_step`. Evaluation and skipped steps add nothing.
    """

    total: Tensor
    """The sum up to the last step. It is the same on every process, and part of each checkpoint."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(shape))
        self._step = StepSum()

    def reset(self, *shape: int) -> None:
        """Start again from 0, with another shape if one is given."""
        self.total = self.total.new_zeros(shape or self.total.shape)

    def add(self, values: Tensor | float) -> None:
        """Add this micro-batch's values."""
        if not is_in_backward_pass():  # where activations are computed a second time
            self._step.add(values)

    def add_gradient(self, tensor: Tensor, measure: Callable[[Tensor], Tensor]) -> None:
        """Add `measure` of the gradient at `tensor`, as one pass over the whole batch would give it, when it comes."""
        step = self._step
        if tensor.requires_grad and step.values is not None:
            tensor.register_hook(lambda gradient: step.add(measure(step.unscaled(gradient.detach()))))


class StepSum:
    """What this process has added during the current step. In float64, so that the order of adding does not show."""

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self.gradient_scale: Tensor | float = 1.0

    def unscaled(self, gradient: Tensor) -> Tensor:
        is_scaled = isinstance(self.gradient_scale, Tensor) or self.gradient_scale != 1
        return gradient.float() / self.gradient_scale if is_scaled else gradient

    def add(self, values: Tensor | float) -> None:
        if self.values is None:
            return
        with suppress(RuntimeError):
            self.values.add_(values.detach() if isinstance(values, Tensor) else values)
            return
        raise UserError(
            f"A Statistic of the shape {tuple(self.values.shape)} on {self.values.device} cannot add values of the "
            f"shape {tuple(values.shape)} on {values.device}. After the model has grown, call reset(new_shape)."  # type: ignore[union-attr]
        )


def statistics_in(model: nn.Module) -> list[Statistic]:
    return [module for module in model.modules() if isinstance(module, Statistic)]


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def open_statistics(run: Run) -> None:
    """Before a step's first forward pass."""
    # DDP divides by the number of processes only after the backward pass.
    scale: Tensor | float = 1 if run.config.distributed.exact_sum else run.peers.count
    if (scaler := run.accelerator.scaler) is not None:
        scale = scaler.scale(torch.full((), float(scale), device=run.device))
    for statistic in run.built.statistics:
        statistic._step.values = torch.zeros_like(statistic.total, dtype=widest_float(run.device))
        statistic._step.gradient_scale = scale


def close_statistics(run: Run) -> None:
    """Collective. After the step's last backward pass. If the step is not finite, the guard undoes this."""
    for statistic in run.built.statistics:
        values, statistic._step.values = statistic._step.values, None
        if values is not None:
            if run.peers.count > 1:
                dist.all_reduce(values)
            statistic.total += values.to(statistic.total.dtype)
