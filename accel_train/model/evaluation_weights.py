"""The weights that are scored and exported, where those are not the ones that training works on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from accel_train.base.accelerate_private import given_to
from accel_train.context import Run
from accel_train.model.ema import Ema
from accel_train.optim.saved_state import parameters_of
from accel_train.runtime.shards import local_part


@contextmanager
def evaluation_weights(run: Run, ema: Ema | None) -> Iterator[None]:
    """Within it, optimizers that have an evaluation mode are in it, and over that stands the EMA if one is given."""
    optimizers = [prepared.optimizer for prepared in given_to(run.accelerator, "optimizers")]
    with_modes = [each for each in optimizers if getattr(each, "has_modes", hasattr(each, "eval"))]
    with torch.no_grad():  # the way there and back rounds, and looking at a run must not change it
        kept = [(p, local_part(p).clone()) for each in with_modes for p in parameters_of(each) if each.state.get(p)]
    for optimizer in with_modes:
        optimizer.eval()
    try:
        with ema.applied() if ema else nullcontext():
            yield
    finally:
        for optimizer in with_modes:
            optimizer.train()
        with torch.no_grad():
            for parameter, value in kept:
                local_part(parameter).copy_(value)
