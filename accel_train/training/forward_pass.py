"""One micro-batch's way to its loss terms: seed, move, augment, forward. Training, analysis and `check` all take it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.batches import cloned, to_device
from accel_train.base.errors import UserError
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.optim.combined import may_repeat_passes
from accel_train.task import Progress, defines, method_of


def prepare_batch(run: Run, micro: MicroBatch, progress: Progress, keep_original: bool = False) -> Any:
    """Seed the generators for this micro-batch, move it to the device, and return it augmented.

    The key is its place in the global batch, not the process, so any split draws the same dropout. A task may write
    into its batch: with `keep_original` it gets a copy, so that the micro-batch can be run again.
    """
    run.seed("use", progress.step, micro.number)
    batch = cloned(micro.batch) if keep_original or may_repeat_passes(run) else micro.batch
    return method_of(run.task, "augment_batch")(to_device(batch, run.device), progress)


def autocast(run: Run) -> AbstractContextManager[Any]:
    """In float32 it needs none of Accelerate's state, so `check` can use it after its run has ended."""
    return run.accelerator.autocast() if run.accelerator.native_amp else nullcontext()


def loss_terms(run: Run, model: nn.Module, batch: Any, progress: Progress) -> dict[str, Tensor]:
    """The task's `losses` outside the objective: under autocast, with no weights and no DDP."""
    if not defines(run.task, "losses"):
        return {}
    with autocast(run):
        return check_terms("losses", run.task.losses(model, batch, progress), run.device)


def check_terms(method: str, terms: Any, device: torch.device) -> dict[str, Tensor]:
    if not isinstance(terms, dict | Mapping):
        raise UserError(f'{method} must return a dict, like {{"mse": loss}}, not {type(terms).__name__}.')
    checked = {}
    for name, value in terms.items():
        if isinstance(value, int | float):
            value = torch.full((), float(value), device=device)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"has the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {type(value).__name__}"
            raise UserError(f"The loss term {name!r} {found}, but must be a scalar tensor. Take its .mean().")
        checked[str(name)] = value.reshape(()) if value.ndim else value
    return checked
