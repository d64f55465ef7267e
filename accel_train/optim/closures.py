"""Optimizers that evaluate the loss again within a step, like LBFGS and SAM."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel_train.base.errors import UserError
from accel_train.base.refused_pairs import RefusedPair
from accel_train.base.seeding import generators_kept
from accel_train.context import Run


class Closure:
    """A closure for `optimizer.step` that reaches only the optimizers that need one, so the others cost no second pass.

    `compute` runs the whole step's forward and backward passes and returns their outcome; `first` is that of the
    passes that have just run.
    """

    def __init__(self, run: Run, first: Any, compute: Callable[[], Any]) -> None:
        self._run, self._first, self._compute = run, first, compute

    @property
    def is_finite(self) -> bool:
        """Whether the step's first passes were."""
        return self._first.is_finite

    def for_optimizer(self, zero_grad: Callable[[], None], starts_here: bool) -> Callable[[], Tensor]:
        """With `starts_here`, the first call is for the weights as they are, whose gradients are in place."""
        run, ready = self._run, [self._first] if starts_here else []

        def closure() -> Tensor:
            if not ready:
                zero_grad()
            with torch.enable_grad(), generators_kept(run.device):  # the optimizer may draw too
                outcome = ready.pop() if ready else self._compute()
            # Collective: a line search must see the same loss on every process.
            return torch.tensor(sum(run.peers.gather(outcome.loss)) / run.peers.count, dtype=torch.float64)

        return closure


def requires_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def asks_for_closure(optimizer: torch.optim.Optimizer, error: Exception) -> bool:
    """Whether a step without a closure was refused at once, as by SAM, so that it can be taken again with one."""
    if isinstance(error, TypeError) and "'NoneType' object is not callable" in str(error):
        raise UserError(
            f"{type(optimizer).__name__}.step seems to call its closure, though it declares it optional. "
            "Declare it as step(self, closure), without a default, and the loop will give one."
        ) from error
    return "closure" in str(error).lower()


def refuse_closure_where_it_cannot_work(run: Run, optimizer: torch.optim.Optimizer) -> None:
    pairs = {
        "closure in fp16": run.accelerator.scaler is not None,
        "sharded closure": run.built.sharded_root is not None,
        "exact sum with closure": run.config.distributed.exact_sum,
    }
    for name, applies in pairs.items():
        if applies:
            raise RefusedPair(name, type(optimizer).__name__)
