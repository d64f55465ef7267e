"""From the task's loss terms to one number whose gradient is that of the whole batch, however it is split."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.accelerate_private import given_to
from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import warn_of
from accel_train.context import Run
from accel_train.model.batch_losses import check_embeddings
from accel_train.model.exact_sum import ExactSum
from accel_train.model.forward_pass import check_terms
from accel_train.model.totals import warn_of_total
from accel_train.model.weighing import Weighing, weighted_sum
from accel_train.optim.combined import thawed
from accel_train.runtime.prepared import SavedApart
from accel_train.task import Progress, defines


class Objective(SavedApart, nn.Module):
    """The one module that DDP, FSDP and autocast wrap, so that they see all that the task does with its model."""

    def __init__(self, run: Run, model: nn.Module, is_sharded: bool = False) -> None:
        super().__init__()
        self.model, self._clock = model, run.clock
        self.exact_sum: ExactSum | None = None
        self.device, self.is_distributed = run.accelerator.device, run.peers.count > 1
        self.losses, self.embed = (_compiled(run, method) for method in ("losses", "embed"))
        self._timed_every = run.config.log.every if self.device.type == "cuda" else 1
        self._parameters_seen: list[nn.Parameter] = []
        self._may_change_unseen = is_sharded or run.names_in_loop is not None
        self._examined: set[frozenset[str]] | None = set()
        # Never trained. It gives DDP a gradient to wait for when every term of a micro-batch is empty.
        # One element per process, so that each holds one when it is sharded.
        self.anchor = nn.Parameter(torch.zeros(run.peers.count, device=self.device))
        # Or DDP warns, at length and on every process, that it found none.
        is_in_ddp = self.is_distributed and not (is_sharded or run.config.distributed.exact_sum)
        self.has_unused = run.config.distributed.find_unused_parameters and is_in_ddp
        if self.has_unused:
            self.unused = nn.Parameter(torch.zeros(run.peers.count, device=self.device))

    def model_parameters(self) -> list[nn.Parameter]:
        """The package's loop wraps the model anew when they change, so it need not walk the modules in each step."""
        if not self._parameters_seen or self._may_change_unseen:
            self._parameters_seen = list(self.model.parameters())
        return self._parameters_seen

    def forward(self, batch: Any, progress: Progress, weighing: Weighing) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the objective of one micro-batch, and its terms for the log. Collective with `batch_losses`."""
        with self._timed(progress.step) if self.is_distributed and not weighing.embeddings else nullcontext():
            loss, terms = self._objective(batch, progress, weighing)
        return (loss if self.exact_sum is None else self.exact_sum.follow(loss)), terms

    @contextmanager
    def _timed(self, step: int) -> Iterator[None]:
        """A GPU must be waited for to be timed, so there the last step of each record stands for all."""
        every = self._timed_every
        if (step + 1) % every:
            yield
            return
        wait = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        wait()
        began = time.perf_counter()
        yield
        wait()
        self._clock.add_own_work(every * (time.perf_counter() - began))

    def _objective(self, batch: Any, progress: Progress, weighing: Weighing) -> tuple[Tensor, dict[str, Tensor]]:
        place, embeddings = weighing.embeddings, {}
        if place is not None and self.embed:
            embeddings = check_embeddings(self.embed(self.model, batch, progress), weighing.samples)
            if not torch.is_grad_enabled():  # `embed_ahead` is calling
                place.step.ahead.append({name: value.detach().clone() for name, value in embeddings.items()})
                return torch.zeros((), device=self.device), {}
        elif not self.losses:
            raise UserError(
                "The task has only batch_losses, which this copy of the loop never calls. "
                "Give it a call of embed_ahead, as in the package's loop."
            )
        if self.has_unused and self.device.type != "cpu":
            # A gradient from outside the loss: for a parameter that has none at all, DDP would wait for the device.
            self.unused.backward(self.unused.detach())
        terms = check_terms("losses", self.losses(self.model, batch, progress), self.device) if self.losses else {}
        self._examine({name: value for name, value in terms.items() if weighing.scale(name)})
        loss = weighted_sum(terms, weighing.scale)
        if loss is None:
            loss = torch.zeros((), device=self.device)
        logged = {name: value.detach() for name, value in terms.items()}
        if place is not None:
            if place.position == 0:
                loss = loss + place.step.first_pass(self.model, embeddings, progress, weighing)
            else:
                loss = loss + place.step.later_pass(place.position, embeddings)
            if twice := place.step.terms.keys() & {*terms, *weighing.counts}:
                raise UserError(
                    f"batch_losses gives {shortlist(sorted(twice))}, and so does losses or counts. Use other names."
                )
            logged |= place.step.terms
        if not loss.requires_grad and progress.step == 0 and any(map(weighing.scale, logged)):
            warn_of(
                "gradients",
                f"No loss term ({', '.join(logged)}) has a gradient.",
                "Is there an .item() or a .detach()?",
            )
        if self.is_distributed or not loss.requires_grad:
            # Its gradient is 0, or NaN if the loss is not finite: the reduction tells every process, at no cost.
            loss = loss + self.anchor.sum() * (loss.detach() * 0)
        return loss, logged

    def _examine(self, terms: dict[str, Tensor]) -> None:
        """Once for each combination of terms."""
        if self._examined is not None and len(terms) > 1 and frozenset(terms) not in self._examined:
            self._examined = None if warn_of_total(terms) else self._examined | {frozenset(terms)}


def _compiled(run: Run, method: str) -> Callable[..., Any] | None:
    if not defines(run.task, method):
        return None
    return torch.compile(getattr(run.task, method)) if run.config.compile else getattr(run.task, method)


def wrap_objective(run: Run, model: nn.Module) -> nn.Module:
    """Return the task's losses as one module, prepared by Accelerate: under autocast, and in DDP or FSDP2.

    Collective. Call it again after parameters were replaced.
    """
    accelerator = run.accelerator
    if (root := run.built.sharded_root) is not None:
        root.forward = accelerator.autocast()(partial(Objective.forward, root))  # type: ignore[arg-type]
        return root
    # Or Accelerate would keep an earlier wrapper, and its buckets, alive.
    models = given_to(accelerator, "models")
    models[:] = [
        other
        for other in models
        if not isinstance(accelerator.unwrap_model(other, keep_torch_compile=False), Objective)
    ]
    if run.config.distributed.exact_sum:
        objective = Objective(run, model)
        objective.exact_sum = ExactSum(run, objective)
        return accelerator.prepare_model(objective, evaluation_mode=True)  # which only leaves DDP out
    with thawed(run, model) if run.config.distributed.find_unused_parameters else nullcontext():
        return accelerator.prepare(Objective(run, model))
