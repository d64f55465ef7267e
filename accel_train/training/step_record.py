"""Gather a step's loss terms and norms on the device, and read them all at once."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.model.statistics import close_statistics, open_statistics
from accel_train.model.weighing import Weighing
from accel_train.runtime.shards import local_part
from accel_train.training.step_result import Outcome


class StepRecord:
    """The loss terms of one step's micro-batches. They stay on the device until `read`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._passes: list[tuple[MicroBatch, Weighing, dict[str, Tensor]]] = []
        open_statistics(run)

    def add(self, micro: MicroBatch, batch: Any, weighing: Weighing, terms: dict[str, Tensor]) -> None:
        """Keep the terms of one micro-batch. `batch` is what the task's losses got."""
        self._last_batch = batch
        self._passes.append((micro, weighing, terms))

    def read(self, objective: Any, norms: Mapping[str, Tensor]) -> Outcome:
        """Bring terms and norms to the host, and see whether all are finite: the step's one wait for the device."""
        run, objective = self._run, getattr(objective, "module", objective)
        tensors = [value for _, _, terms in self._passes for value in terms.values()]
        tensors += norms.values()
        if run.peers.count > 1:  # it is NaN on every process if the loss is not finite on any
            tensors.append(local_part(objective.anchor.grad)[0])
        objective.anchor.grad = None
        stacked = _stacked(tensors, run.accelerator.device)
        if run.state.step + 1 != run.total_steps:
            run.loader.load_ahead(run.state.step)
        numbers = iter(stacked.tolist())

        loss, culprits = 0.0, []
        sums: dict[str, tuple[float, float]] = {}
        for micro, weighing, terms in self._passes:
            for name in terms:
                value, count = next(numbers), weighing.count(name)
                total, total_count = sums.get(name, (0.0, 0.0))
                sums[name] = (total + value * count, total_count + count) if count else (total, total_count)
                if scale := weighing.scale(name):
                    loss += value * scale / len(self._passes)
                    if not math.isfinite(value):
                        culprits.append((f"the term {name!r} is {value}", micro))
        norm_values = {name: next(numbers) for name in norms}
        are_losses_finite = math.isfinite(next(numbers)) if run.peers.count > 1 else not culprits
        is_finite = are_losses_finite and math.isfinite(norm_values["grad_norm"])
        close_statistics(run, is_finite)
        run.trace.read_step, run.trace.finite_step = run.state.step, run.state.step if is_finite else None
        with_gradient = frozenset(p for p in objective.model_parameters() if p.grad is not None)
        weighing, micro_batches = self._passes[0][1], [micro for micro, _, _ in self._passes]
        return Outcome(
            loss=loss,
            sums=sums,
            norms=norm_values,
            weights=weighing.weights,
            counted=set(weighing.counts),
            with_gradient=with_gradient,
            is_finite=is_finite,
            culprits=culprits,
            micro_batches=micro_batches,
            last_batch=self._last_batch,
        )


def _stacked(tensors: list[Tensor], device: torch.device) -> Tensor:
    return torch.stack(
        [t.to(device, non_blocking=True).reshape(()) if t.ndim or t.device != device else t for t in tensors]
    )
