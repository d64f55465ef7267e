"""A step's passes outside the loop, for all that only looks: `check`, `replay`, `auto` and the gradient analysis."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.runtime.root import Root
from accel_train.task import Progress, defines
from accel_train.training.batch_losses import embed_ahead
from accel_train.training.forward_pass import autocast, check_terms, loss_terms, prepare_batch
from accel_train.training.objective import Objective
from accel_train.training.weighing import Weighing, weigh_terms


class Pass(NamedTuple):
    micro: MicroBatch
    batch: Any
    weighing: Weighing
    loss: Tensor
    terms: dict[str, Tensor]


def unwrapped_objective(run: Run, model: nn.Module) -> Root:
    """As `wrap_objective`, for one process and without the Accelerator."""
    root = Root(model, run.accelerator)
    root.objective = Objective(run, model)
    return root


def step_passes(
    run: Run,
    objective: Root,
    micro_batches: Sequence[MicroBatch],
    progress: Progress,
    loss_scale: float = 1.0,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Iterator[Pass]:
    """Take the passes as the loop does, on copies of the batches, and yield each after its backward pass.

    Each runs within `around()`. So, first of all, does the embedding ahead for `batch_losses`.
    """
    with around(), autocast(run):
        weighings = embed_ahead(run, objective, micro_batches, weigh_terms(run, micro_batches, progress), progress)
    for micro, weighing in zip(micro_batches, weighings, strict=True):
        batch = prepare_batch(run, micro, progress, keep_original=True)
        with around():
            with autocast(run):
                loss, terms = objective(batch, progress, weighing)
            (loss * loss_scale / len(weighings)).backward()
        yield Pass(micro, batch, weighing, loss, terms)


def all_terms(run: Run, model: nn.Module, batch: Any, progress: Progress, copies: int = 1) -> dict[str, Tensor]:
    """Every term of one batch alone, with its graph. `batch_losses` gets so many copies of it as its whole batch."""
    terms = loss_terms(run, model, batch, progress)
    if defines(run.task, "batch_losses"):
        with autocast(run):
            whole = {name: torch.cat([rows] * copies) for name, rows in run.task.embed(model, batch, progress).items()}
            terms |= check_terms("batch_losses", run.task.batch_losses(model, whole, progress), run.device)
    return terms


def flat_gradient(value: Tensor, targets: Sequence[Tensor]) -> Tensor:
    """The gradient of one term at all the targets, as one vector. The graph stays for the next term."""
    parts = torch.autograd.grad(value, targets, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten().float() for part in parts])
