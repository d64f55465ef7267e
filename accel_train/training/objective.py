"""From the task's loss terms to one number whose gradient is that of the whole batch, however it is split."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.torch_private import after_this_backward_pass, faithful_compilation, keep_caches_out_of_ddp
from accel_train.context import Run, Stage
from accel_train.model.replicas import renormed_in, share_renormed_rows
from accel_train.model.statistics import close_statistics, open_statistics
from accel_train.optim.combined import unfrozen
from accel_train.runtime.held_arguments import hold_from_here, release_from_here
from accel_train.runtime.root import Root, release_roots
from accel_train.task import Progress, defines
from accel_train.training.batch_losses import check_embeddings
from accel_train.training.exact_sum import ExactSum
from accel_train.training.forward_pass import check_terms
from accel_train.training.weighing import Weighing, weighted_sum

Terms = dict[str, Tensor]


class Objective:
    """The forward pass of the `Root`. It leaves all that a step's passes add up the same on every process."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._is_distributed = run, run.peers.count > 1
        self.losses, self.embed = (_compiled(run, method) for method in ("losses", "embed"))
        self.parameters = list(model.parameters())
        self.new_terms: list[dict[str, Tensor]] = []
        """With their graphs: the terms of each pass that had another combination of them than any before."""
        self._combinations: set[frozenset[str]] = set()
        self._exact_sum = ExactSum(run, model) if run.config.distributed.exact_sum else None
        self._renormed = renormed_in(model) if self._is_distributed else []
        self._timed_every = run.config.log.every if run.device.type == "cuda" else 1
        """Events take time too, so there the last step of each record stands for all."""
        self._opened_step: int | None = None

    def __call__(self, root: Root, batch: Any, progress: Progress, weighing: Weighing) -> tuple[Tensor, Terms]:
        """Return the objective of one micro-batch, and its terms for the log. Collective with `batch_losses`."""
        run, is_trained_on = self._run, torch.is_grad_enabled()  # else `embed_ahead` is calling
        is_first_round = run.cycle.stage is Stage.BEGUN  # a closure repeats the passes, and adds to no `Statistic`
        if run.built.statistics and is_first_round and is_trained_on and self._opened_step != progress.step:
            self._opened_step = progress.step
            open_statistics(run)
        if self._exact_sum:
            self._exact_sum.before_pass()
        if self._is_distributed and not weighing.embeddings and (progress.step + 1) % self._timed_every == 0:
            with run.clock.timing_forward(run.device, stands_for=self._timed_every):
                loss, terms = self._objective(root, batch, progress, weighing)
        else:
            loss, terms = self._objective(root, batch, progress, weighing)
        if self._exact_sum:
            loss = loss / run.peers.count  # so that a micro-batch's gradient is the same on any split
        if loss.requires_grad and (self._exact_sum or self._renormed or run.built.statistics):
            finish = partial(self._after_backward, root.anchor, is_last=run.accelerator.sync_gradients)
            loss.register_hook(lambda _: after_this_backward_pass(finish))
        return loss, terms

    def _after_backward(self, anchor: nn.Parameter, is_last: bool) -> None:
        """Collective after the step's last pass."""
        if self._exact_sum:
            self._exact_sum.after_pass([anchor, *self.parameters])
        if is_last:
            close_statistics(self._run)
            share_renormed_rows(self._renormed)

    def _objective(self, root: Root, batch: Any, progress: Progress, weighing: Weighing) -> tuple[Tensor, Terms]:
        model, device, place, embeddings = root.model, self._run.device, weighing.embeddings, {}
        if place is not None and self.embed:
            embeddings = check_embeddings(self.embed(model, batch, progress), weighing.samples)
            if not torch.is_grad_enabled():
                place.step.ahead.append({name: value.detach().clone() for name, value in embeddings.items()})
                return torch.zeros((), device=device), {}
        elif self.embed:
            raise UserError("The task has batch_losses, so the loop must pass its weighings through embed_ahead.")
        if root.unused is not None and device.type != "cpu":
            # A gradient from outside the loss: for a parameter that has none at all, DDP would wait for the device.
            root.unused.backward(root.unused.detach())
        terms = check_terms("losses", self.losses(model, batch, progress), device) if self.losses else {}
        if len(terms) > 1:
            self._keep_if_new({name: value for name, value in terms.items() if weighing.scale(name)})
        loss = weighted_sum(terms, weighing.scale)
        if loss is None:
            loss = torch.zeros((), device=device)
        logged = {name: value.detach() for name, value in terms.items()}
        if place is not None:
            if place.position == 0:
                loss = loss + place.step.first_pass(model, embeddings, progress, weighing)
            else:
                loss = loss + place.step.later_pass(place.position, embeddings)
            if twice := place.step.terms.keys() & {*terms, *weighing.counts}:
                raise UserError(
                    f"batch_losses gives {shortlist(sorted(twice))}, and so does losses or counts. Use other names."
                )
            logged |= place.step.terms
        if self._is_distributed or not loss.requires_grad:
            # Its gradient is 0, or NaN if the loss is not finite: the reduction tells every process, at no cost.
            loss = loss + root.anchor.sum() * (loss.detach() * 0)
        return loss, logged

    def _keep_if_new(self, terms: Terms) -> None:
        if frozenset(terms) not in self._combinations:
            self._combinations.add(frozenset(terms))
            self.new_terms.append(terms)


def _compiled(run: Run, method: str) -> Callable[..., Any] | None:
    if not defines(run.task, method):
        return None
    if not run.config.compile:
        return getattr(run.task, method)
    # Inductor's own generator would give other dropout than the run has without --compile.
    compiled = torch.compile(getattr(run.task, method), options={"fallback_random": run.rules > FIRST_RULES})

    def call(*arguments: Any) -> Any:
        with faithful_compilation():
            return compiled(*arguments)

    return call


def wrap_objective(run: Run, model: nn.Module) -> nn.Module:
    """Return the task's losses as one module, prepared by Accelerate: under autocast, and in DDP or FSDP2.

    Collective. Call it again after parameters were replaced.
    """
    accelerator, options = run.accelerator, run.config.distributed
    if (root := run.built.sharded_root) is not None:
        root.objective = Objective(run, model)
        root.forward = accelerator.autocast()(partial(Root.forward, root))  # type: ignore[method-assign]
        return root
    release_roots(accelerator)
    finds_unused = options.find_unused_parameters and run.peers.count > 1 and not options.exact_sum
    root = Root(model, accelerator, has_unused=finds_unused)
    root.objective = Objective(run, model)
    if options.exact_sum:
        return accelerator.prepare_model(root, evaluation_mode=True)  # which only leaves DDP out
    keep_caches_out_of_ddp(root)
    with unfrozen(run, model) if options.find_unused_parameters else nullcontext():
        prepared = accelerator.prepare(root)
    if prepared is not root:
        release_from_here(root)
        hold_from_here(prepared)
    return prepared
