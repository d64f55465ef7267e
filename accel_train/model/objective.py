"""From the task's loss terms to one number whose gradient is that of the whole batch, however it is split."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.errors import UserError
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.optim.schedules import factor
from accel_train.task import Progress, Task, defines

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weighing:
    """How much each term of one micro-batch counts."""

    weights: Mapping[str, float]
    counts: Mapping[str, float]
    mean_counts: Mapping[str, float]
    """Over all micro-batches of the global batch."""
    samples: int

    def count(self, term: str) -> float:
        if term in self.mean_counts and term not in self.counts:
            raise UserError(f"counts names {term!r} for some micro-batches only. Name it always, with 0 if empty.")
        return self.counts.get(term, self.samples)

    def share(self, term: str) -> float:
        """Accelerate and DDP average the micro-batches, so one with an average count has the share 1."""
        count = self.count(term)
        return count / self.mean_counts[term] if count and term in self.counts else float(count > 0)


def loss_weights(run: Run, progress: Progress) -> dict[str, float]:
    weights = dict(run.config.loss_weights)
    for term, schedule in run.config.loss_schedules.items():
        weights[term] = weights.get(term, 1.0) * factor(schedule, progress)
    return weights


def take_counts(task: Task, batch: Any) -> dict[str, float]:
    given = task.counts(batch)
    if not isinstance(given, Mapping):
        raise UserError(f"counts must return {{term: number}}, not {type(given).__name__}.")
    for term, count in given.items():
        if math.prod(getattr(count, "shape", ())) != 1 or not 0 <= float(count) < math.inf:
            raise UserError(f"counts gave {count} for {term!r}. Give one number, 0 or more, like mask.sum().")
    return {term: float(count) for term, count in given.items()}


def weigh_terms(run: Run, micro_batches: list[MicroBatch], progress: Progress) -> list[Weighing]:
    """Collective if the task has `counts`: a micro-batch's share depends on the counts of all the others."""
    weights, samples = loss_weights(run, progress), run.loader.split.micro_batch_size
    if not defines(run.task, "counts"):
        return [Weighing(weights, {}, {}, samples)] * len(micro_batches)
    own = [take_counts(run.task, micro.batch) for micro in micro_batches]
    everyone = [counts for process in run.peers.gather(own) for counts in process]
    if run.needs_equal_passes and not all(count for counts in everyone for count in counts.values()):
        raise UserError(
            f"A micro-batch of step {run.state.logged_step + 1} has a count of 0, which does not work with sharding "
            "(FSDP2) or synchronised batch norm: every process must run the same backward pass. Use a larger "
            "--micro-batch-size, or plain DDP."
        )
    totals: Counter[str] = Counter()
    for counts in everyone:
        totals.update(counts)
    means = {term: total / len(everyone) for term, total in totals.items()}
    return [Weighing(weights, counts, means, samples) for counts in own]


def check_terms(terms: Any, device: torch.device) -> dict[str, Tensor]:
    if not isinstance(terms, Mapping):
        raise UserError(f'losses must return a dict, like {{"mse": loss}}, not {type(terms).__name__}.')
    checked = {}
    for name, value in terms.items():
        if isinstance(value, int | float):
            value = torch.tensor(float(value), device=device)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"has the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {type(value).__name__}"
            raise UserError(f"The loss term {name!r} {found}, but must be a scalar tensor. Take its .mean().")
        checked[name] = value.reshape(()) if value.ndim else value
    return checked


class Objective(nn.Module):
    """The one module that DDP, FSDP and autocast wrap, so that they see all that the task does with its model."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.device, self.is_distributed = run.accelerator.device, run.peers.count > 1
        self.losses: Callable[..., Any] = torch.compile(run.task.losses) if run.config.compile else run.task.losses
        # Never trained. It gives DDP a gradient to wait for when every term of a micro-batch is empty.
        # One element per process, so that each holds one when it is sharded.
        self.anchor = nn.Parameter(torch.zeros(run.peers.count, device=self.device))
        # Or DDP warns, at length, that it found none. On a GPU that is better than the wait which this would add.
        if run.config.distributed.find_unused_parameters and self.device.type == "cpu":
            self.unused = nn.Parameter(torch.zeros(run.peers.count, device=self.device))

    def forward(self, batch: Any, progress: Progress, weighing: Weighing) -> tuple[Tensor, dict[str, Tensor]]:
        """The objective of one micro-batch, and its terms for the log."""
        loss, terms = None, {}
        for name, value in check_terms(self.losses(self.model, batch, progress), self.device).items():
            # Left out, not multiplied by 0: the mean over an empty mask is NaN, and so is its gradient.
            if scale := weighing.share(name) * weighing.weights.get(name, 1.0):
                value = value if value.dtype == torch.float64 else value.float()
                weighted = value if scale == 1 else value * scale
                loss = weighted if loss is None else loss + weighted
            terms[name] = value.detach()
        if loss is None:
            loss = torch.zeros((), device=self.device)
        elif not loss.requires_grad and progress.step == 0:
            log.warning(f"No loss term ({', '.join(terms)}) has a gradient. Is there an .item() or a .detach()?")
        if self.is_distributed or not loss.requires_grad:
            # Its gradient is 0, or NaN if the loss is not finite: the reduction tells every process, at no cost.
            loss = loss + self.anchor.sum() * (loss.detach() * 0)
        return loss, terms


def wrap_objective(run: Run, model: nn.Module) -> nn.Module:
    """Collective. With autocast, and in DDP on several processes. Call it again after parameters were replaced."""
    accelerator = run.accelerator
    is_synchronised = run.peers.count > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    run.needs_equal_passes = is_synchronised or run.sharded_root is not None
    accelerator._models.clear()  # or Accelerate would keep an earlier wrapper, and its buckets, alive
    if run.sharded_root is None:
        return accelerator.prepare(Objective(run, model))
    root: Any = run.sharded_root
    root.forward = accelerator.autocast()(partial(Objective.forward, root))
    return root
