"""How large each loss term's gradient is, and how far the terms agree, measured without changing training."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.batches import map_leaves, to_device
from accel_train.base.errors import no_match
from accel_train.base.name_globs import plain_name
from accel_train.config.arithmetic import is_due
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.model.buffer_rollback import rolled_back
from accel_train.model.statistics import widest_float
from accel_train.task import Progress, defines
from accel_train.training.forward_pass import check_terms, loss_terms, prepare_batch
from accel_train.training.passes import flat_gradient
from accel_train.training.weighing import Weighing, weigh_terms

AtEmbeddings = dict[str, dict[str, Tensor]]
"""For each term of `batch_losses`, its gradient at each embedding of one micro-batch."""


class GradientAnalysis:
    """Measures each loss term's gradient before its weight, by repeating the step's passes and random draws."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        modules, name = {plain_name(name): m for name, m in model.named_modules()}, run.config.log.gradients_at
        if name and name not in modules:
            raise no_match("--log.gradients-at", name, filter(None, modules))
        self._module = modules[name] if name else None

    def measure_step(self, micro_batches: Sequence[MicroBatch], progress: Progress) -> dict[str, float]:
        """Return norms and cosines every --log.gradients-every steps, and nothing on the others. Collective."""
        run = self._run
        if not is_due(progress.step + 1, run.config.log.gradients_every):
            return {}
        weighings = weigh_terms(run, micro_batches, progress)
        totals: dict[str, Tensor] = {}
        moments = []
        with rolled_back(run.task, self._model):
            at_embeddings, direct = self._batch_gradients(micro_batches[:], progress)
            totals |= direct
            for micro, weighing, own in zip(micro_batches[:], weighings, at_embeddings, strict=True):
                gradients = self._gradients(micro, weighing, progress, own)
                if self._module:  # each micro-batch has outputs of its own
                    moments.append(_moments(gradients))
                else:
                    totals |= {term: totals.get(term, 0) + gradient for term, gradient in gradients.items()}
        if self._module:
            return _metrics([part for process in run.peers.gather(moments) for part in process])
        size = sum(p.numel() for p in self._model.parameters() if p.requires_grad)
        terms = sorted(set().union(*run.peers.gather(set(totals))))
        totals = {term: totals[term] if term in totals else torch.zeros(size, device=run.device) for term in terms}
        if run.peers.count > 1:
            for total in totals.values():
                dist.all_reduce(total)
        return _metrics([_moments(totals)])

    def _batch_gradients(
        self, micro_batches: Sequence[MicroBatch], progress: Progress
    ) -> tuple[list[AtEmbeddings], dict[str, Tensor]]:
        """Of `batch_losses`: those at each micro-batch's embeddings, and at the parameters that it uses itself."""
        run, model = self._run, self._model
        if not defines(run.task, "batch_losses"):
            return [{} for _ in micro_batches], {}
        with rolled_back(run.task, model), torch.no_grad(), run.accelerator.autocast():
            batches = (prepare_batch(run, micro, progress, keep_original=True) for micro in micro_batches)
            own = [to_device(dict(run.task.embed(model, batch, progress)), torch.device("cpu")) for batch in batches]
        parts = [to_device(part, run.device) for process in run.peers.gather(own) for part in process]
        rows = [tensor.requires_grad_() for part in parts for tensor in part.values() if tensor.is_floating_point()]
        run.seed("batch_losses", progress.step)
        with run.accelerator.autocast():
            whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            terms = check_terms("batch_losses", run.task.batch_losses(model, whole, progress), run.device)
        parameters = [p for p in model.parameters() if p.requires_grad]
        found: list[AtEmbeddings] = [{} for _ in micro_batches]
        direct = {}
        for term, value in terms.items():
            if not value.requires_grad:
                continue
            at_rows = dict(
                zip(rows, torch.autograd.grad(value, rows, retain_graph=True, materialize_grads=True), strict=True)
            )
            for micro, gradients in zip(micro_batches, found, strict=True):
                gradients[term] = {name: at_rows[each] for name, each in parts[micro.number].items() if each in at_rows}
            if run.peers.is_main and parameters:
                direct[term] = flat_gradient(value, parameters)
        return found, direct

    def _gradients(
        self, micro: MicroBatch, weighing: Weighing, progress: Progress, at_embeddings: AtEmbeddings
    ) -> dict[str, Tensor]:
        run = self._run
        batch = prepare_batch(run, micro, progress, keep_original=True)
        outputs: list[Any] = []
        with ExitStack() as stack:
            if self._module:
                stack.enter_context(self._module.register_forward_hook(lambda _, __, out: _keep(out, outputs)))
            with run.accelerator.autocast():
                embeddings = run.task.embed(self._model, batch, progress) if at_embeddings else {}
            terms = loss_terms(run, self._model, batch, progress)
        shares = {term: weighing.share(term) / run.loader.split.micro_batches for term in terms}
        values = {term: value * shares[term] for term, value in terms.items() if shares[term]}
        for term, gradients in at_embeddings.items():  # a stand-in with the term's own gradient at the embeddings
            values[term] = torch.stack([(embeddings[name] * each).sum() for name, each in gradients.items()]).sum()
        targets = outputs if self._module else [p for p in self._model.parameters() if p.requires_grad]
        scale = run.accelerator.scaler.get_scale() if run.accelerator.scaler else 1.0
        return {
            term: flat_gradient(value * scale, targets) / scale
            for term, value in values.items()
            if targets and value.requires_grad
        }


def _keep(output: Any, kept: list[Tensor]) -> Any:
    """Hands on a copy, so that an in-place layer after the module cannot change what is measured."""

    def keep(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point() or not torch.is_grad_enabled():
            return value
        kept.append(value if value.requires_grad else value.detach().requires_grad_())
        return kept[-1].clone()

    return map_leaves(keep, output)


def _moments(gradients: dict[str, Tensor]) -> dict[tuple[str, ...], float]:
    moments: dict[tuple[str, ...], float] = {}
    gradients = {term: values.to(widest_float(values.device)) for term, values in gradients.items()}
    for term, gradient in gradients.items():
        moments["size", term] = gradient.numel()
        moments["sum", term] = gradient.sum().item()
        moments["max", term] = gradient.abs().max().item() if gradient.numel() else 0.0
    for first, second in itertools.combinations_with_replacement(sorted(gradients), 2):
        moments["dot", first, second] = torch.dot(gradients[first], gradients[second]).item()
    return moments


def _metrics(parts: list[dict[tuple[str, ...], float]]) -> dict[str, float]:
    def total(*key: str) -> float:
        return sum(part.get(key, 0.0) for part in parts)

    terms = sorted({key[1] for part in parts for key in part})
    metrics = {}
    for term in terms:
        size = max(1.0, total("size", term))
        metrics[f"gradients/{term}/norm"] = total("dot", term, term) ** 0.5
        metrics[f"gradients/{term}/max"] = max(part.get(("max", term), 0.0) for part in parts)
        metrics[f"gradients/{term}/variance"] = total("dot", term, term) / size - (total("sum", term) / size) ** 2
    for first, second in itertools.combinations(terms, 2):
        lengths = metrics[f"gradients/{first}/norm"] * metrics[f"gradients/{second}/norm"]
        metrics[f"gradients/cosine/{first}-{second}"] = total("dot", first, second) / lengths if lengths else 0.0
    return metrics
