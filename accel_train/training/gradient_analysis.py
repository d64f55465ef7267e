"""How large each loss term's gradient is, and how far the terms agree, measured without changing training."""

import itertools
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.batches import map_leaves
from accel_train.base.errors import UserError, no_match
from accel_train.base.name_globs import plain_name
from accel_train.config.arithmetic import is_due
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.model.buffer_rollback import rolled_back
from accel_train.model.forward_pass import loss_terms, prepare_batch
from accel_train.model.weighing import Weighing, weigh_terms
from accel_train.task import Progress, defines


class GradientAnalysis:
    """Measures each loss term's gradient before its weight, by repeating the step's passes and random draws."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        modules, name = {plain_name(name): m for name, m in model.named_modules()}, run.config.log.gradients_at
        if name and name not in modules:
            raise no_match("--log.gradients-at", name, filter(None, modules))
        if run.config.log.gradients_every and defines(run.task, "batch_losses"):
            raise UserError("--log.gradients-every does not work with a task that has batch_losses. Leave it out.")
        self._module = modules[name] if name else None

    def measure_step(self, micro_batches: list[MicroBatch], progress: Progress) -> dict[str, float]:
        """Return norms and cosines every --log.gradients-every steps, and nothing on the others. Collective."""
        if not is_due(progress.step + 1, self._run.config.log.gradients_every):
            return {}
        return self.measure(micro_batches, weigh_terms(self._run, micro_batches, progress), progress)

    def measure(
        self, micro_batches: list[MicroBatch], weighings: list[Weighing], progress: Progress
    ) -> dict[str, float]:
        """Return the same as `measure_step`, for these weighings."""
        run = self._run
        if not is_due(progress.step + 1, run.config.log.gradients_every):
            return {}
        totals: dict[str, Tensor] = {}
        moments = []
        with rolled_back(run.task, self._model):
            for micro, weighing in zip(micro_batches, weighings, strict=True):
                gradients = self._gradients(micro, weighing, progress)
                if self._module:  # each micro-batch has outputs of its own
                    moments.append(_moments(gradients))
                else:
                    totals |= {term: totals.get(term, 0) + gradient for term, gradient in gradients.items()}
        if self._module:
            return _metrics([part for process in run.peers.gather(moments) for part in process])
        size = sum(p.numel() for p in self._model.parameters() if p.requires_grad)
        terms = sorted(set().union(*run.peers.gather(set(totals))))
        totals = {
            term: totals[term] if term in totals else torch.zeros(size, device=run.accelerator.device) for term in terms
        }
        for total in totals.values() if run.peers.count > 1 else ():
            dist.all_reduce(total)
        return _metrics([_moments(totals)])

    def _gradients(self, micro: MicroBatch, weighing: Weighing, progress: Progress) -> dict[str, Tensor]:
        run = self._run
        batch = prepare_batch(run, micro, progress, keep_original=True)
        outputs: list[Any] = []
        with ExitStack() as stack:
            if self._module:
                stack.enter_context(self._module.register_forward_hook(lambda _, __, out: _keep(out, outputs)))
            terms = loss_terms(run, self._model, batch, progress)
        targets = outputs if self._module else [p for p in self._model.parameters() if p.requires_grad]
        scale = run.accelerator.scaler.get_scale() if run.accelerator.scaler else 1.0
        gradients = {}
        for term, value in terms.items():
            if targets and value.requires_grad and (share := weighing.share(term) / run.loader.split.micro_batches):
                parts = torch.autograd.grad(value * share * scale, targets, retain_graph=True, materialize_grads=True)
                gradients[term] = torch.cat([part.flatten().float() for part in parts]) / scale
        return gradients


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
    # Apple's GPUs have no float64.
    gradients = {term: (values.cpu() if values.is_mps else values).double() for term, values in gradients.items()}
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
