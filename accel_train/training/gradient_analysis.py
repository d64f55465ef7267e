"""How large each loss term's gradient is, and how far the terms agree, measured without changing training."""

import itertools
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_train.base.batches import cloned, map_leaves, to_device
from accel_train.base.errors import no_match
from accel_train.base.name_globs import plain_name
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.model.buffer_rollback import Backup
from accel_train.model.objective import Weighing, check_terms
from accel_train.task import Progress


class GradientAnalysis:
    """Repeats the step's forward passes, with its random draws, and takes each term's gradient before its weight."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        modules, name = {plain_name(name): m for name, m in model.named_modules()}, run.config.log.gradients_at
        if name and name not in modules:
            raise no_match("--log.gradients-at", name, filter(None, modules))
        self._module = modules[name] if name else None

    def measure(
        self, micro_batches: list[MicroBatch], weighings: list[Weighing], progress: Progress
    ) -> dict[str, float]:
        """Collective. Empty on the steps between."""
        run, every = self._run, self._run.config.log.gradients_every
        if not every or (progress.step + 1) % every:
            return {}
        backup = Backup(run.task, self._model)
        backup.take()
        totals: dict[str, Tensor] = {}
        moments = []
        for micro, weighing in zip(micro_batches, weighings, strict=True):
            gradients = self._gradients(micro, weighing, progress)
            if self._module:  # each micro-batch has outputs of its own
                moments.append(_moments(gradients))
            else:
                totals |= {term: totals.get(term, 0) + gradient for term, gradient in gradients.items()}
        backup.restore()
        if self._module:
            return _figures([part for process in run.peers.gather(moments) for part in process])
        size = sum(p.numel() for p in self._model.parameters() if p.requires_grad)
        terms = sorted(set().union(*run.peers.gather(set(totals))))
        totals = {
            term: totals[term] if term in totals else torch.zeros(size, device=run.accelerator.device) for term in terms
        }
        for total in totals.values() if run.peers.count > 1 else ():
            dist.all_reduce(total)
        return _figures([_moments(totals)])

    def _gradients(self, micro: MicroBatch, weighing: Weighing, progress: Progress) -> dict[str, Tensor]:
        run, device = self._run, self._run.accelerator.device
        run.seed("use", progress.step, micro.number)
        # A copy, since the task may write into its batch.
        batch = cloned(micro.batch)
        batch = run.task.augment_batch(to_device(batch, device), progress)
        outputs: list[Any] = []
        with ExitStack() as stack:
            if self._module:
                stack.enter_context(self._module.register_forward_hook(lambda _, __, out: _keep(out, outputs)))
            stack.enter_context(run.accelerator.autocast())
            terms = check_terms(run.task.losses(self._model, batch, progress), device)
        targets = outputs if self._module else [p for p in self._model.parameters() if p.requires_grad]
        scale = run.accelerator.scaler.get_scale() if run.accelerator.scaler else 1.0
        micro_batches = run.config.batch_size // run.loader.split.micro_batch_size
        gradients = {}
        for term, value in terms.items():
            if targets and value.requires_grad and (share := weighing.share(term) / micro_batches):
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
    for term, gradient in gradients.items():
        moments["size", term] = gradient.numel()
        moments["sum", term] = gradient.double().sum().item()
        moments["max", term] = gradient.abs().max().item() if gradient.numel() else 0.0
    for first, second in itertools.combinations_with_replacement(sorted(gradients), 2):
        moments["dot", first, second] = torch.dot(gradients[first].double(), gradients[second].double()).item()
    return moments


def _figures(parts: list[dict[tuple[str, ...], float]]) -> dict[str, float]:
    def total(*key: str) -> float:
        return sum(part.get(key, 0.0) for part in parts)

    terms = sorted({key[1] for part in parts for key in part})
    figures = {}
    for term in terms:
        size = max(1.0, total("size", term))
        figures[f"gradients/{term}/norm"] = total("dot", term, term) ** 0.5
        figures[f"gradients/{term}/max"] = max(part.get(("max", term), 0.0) for part in parts)
        figures[f"gradients/{term}/variance"] = total("dot", term, term) / size - (total("sum", term) / size) ** 2
    for first, second in itertools.combinations(terms, 2):
        lengths = figures[f"gradients/{first}/norm"] * figures[f"gradients/{second}/norm"]
        figures[f"gradients/cosine/{first}-{second}"] = total("dot", first, second) / lengths if lengths else 0.0
    return figures
