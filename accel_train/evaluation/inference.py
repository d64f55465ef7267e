"""Call the task as evaluation does: in evaluation mode, without gradients, and without a trace on training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from accel_train.base.batches import cloned, to_device
from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import warn_of
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.context import Run
from accel_train.data.eval_loader import EvalBatch
from accel_train.model.buffer_rollback import BufferRollback, rolled_back
from accel_train.model.modes import evaluation_mode
from accel_train.model.replicas import broadcast
from accel_train.runtime.on_demand import gathering_on_demand


@contextmanager
def inference(run: Run, model: nn.Module) -> Iterator[None]:
    """Collective. Evaluation mode without gradients, with the buffers that would be exported; all undone after."""
    with rolled_back(run.task, model), _gradients_kept(model):
        for buffer in model.buffers() if run.peers.count > 1 else ():
            broadcast(buffer, run.accelerator.device)
        with torch.no_grad(), evaluation_mode(model):
            yield


@contextmanager
def _gradients_kept(model: nn.Module) -> Iterator[None]:
    """A metric may call `backward`, whose gradients would else be added to the next step's."""
    kept = {parameter: parameter.grad for parameter in model.parameters()}
    for parameter in kept:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in kept.items():
            parameter.grad = gradient


@contextmanager
def independently(run: Run) -> Iterator[None]:
    """Collective at its ends. Within it, each process may call the task any number of times, or not at all."""
    root = run.built.sharded_root
    gathering = nullcontext() if root is None else gathering_on_demand(root, run.peers)
    with run.peers.failing_together(), gathering, run.peers.alone():
        yield


@contextmanager
def watching_buffers(run: Run, model: nn.Module) -> Iterator[None]:
    """Warn if one evaluation batch leaves state for the next: which comes next depends on the number of processes."""
    if run.peers.count == 1 or not run.peers.is_main or not run.trace.is_first("buffers in evaluation"):
        yield
        return
    rollback = BufferRollback(run.task, model)
    rollback.take()
    yield
    if changed := rollback.changed():
        warn_of(
            "evaluation",
            f"Evaluation changes {shortlist(changed, 4)} from batch to batch. That is undone afterwards, but the "
            "metrics may depend on the number of processes.",
            "Update buffers only if model.training.",
        )


def call_on(run: Run, name: str, batch: EvalBatch, method: Callable[[Any], Any]) -> Any:
    """Call a method of the task on the batch: without gradients, unless it turns out to take derivatives itself."""

    def call() -> Any:
        # The key holds no step, so that two evaluations see the same noise.
        seed_generators(derive_key(run.config.seed, "eval use", name, batch.number), run.accelerator.device)
        with run.accelerator.autocast():
            return method(to_device(cloned(batch.batch), run.accelerator.device))  # a copy: the task may write into it

    try:
        return call()
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    try:
        with torch.enable_grad():
            return call()
    except RuntimeError as error:
        if run.built.sharded_root is None or "does not require grad" not in str(error):
            raise
        raise UserError(
            "Evaluation takes a derivative at the parameters, which does not work with sharding (FSDP2). "
            "Take it at the inputs, or use DDP."
        ) from error
