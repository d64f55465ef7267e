"""Gather a step's loss terms and norms on the device, and read them all at once."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel_train.context import Run, Stage
from accel_train.data.train_loader import MicroBatch
from accel_train.runtime.root import root_of
from accel_train.runtime.shards import local_part
from accel_train.training.step_result import Outcome
from accel_train.training.weighing import Weighing


class StepRecord:
    """The loss terms of one step's micro-batches. They stay on the device until `read`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._passes: list[tuple[MicroBatch, Weighing, dict[str, Tensor]]] = []

    def add(self, micro: MicroBatch, batch: Any, weighing: Weighing, terms: dict[str, Tensor]) -> None:
        """Keep the terms of one micro-batch. `batch` is what the task's losses got."""
        self._last_batch = batch
        self._passes.append((micro, weighing, terms))

    def read(self, objective: Any, norms: Mapping[str, Tensor]) -> Outcome:
        """Bring terms and norms to the host, and see whether all are finite: the step's one wait for the device."""
        run, root = self._run, root_of(objective)
        tensors = [value for _, _, terms in self._passes for value in terms.values()]
        tensors += norms.values()
        anchor = root.anchor
        if run.peers.count > 1:  # it is NaN on every process if the loss is not finite on any
            tensors.append(local_part(anchor.grad)[0])
        anchor.grad = None
        numbers = iter(_on_host(tensors, run.device))
        run.cycle.stage = Stage.HAS_GRADIENTS

        loss, culprits = 0.0, []
        sums: dict[str, tuple[float, float]] = {}
        for micro, weighing, terms in self._passes:
            for name in terms:
                value, count = next(numbers), weighing.count_of(name)
                total, total_count = sums.get(name, (0.0, 0.0))
                sums[name] = (total + value * count, total_count + count) if count else (total, total_count)
                if scale := weighing.scale(name):
                    loss += value * scale / len(self._passes)
                    if not math.isfinite(value):
                        culprits.append((f"the term {name!r} is {value}", micro))
        norm_values = dict(zip(norms, numbers, strict=False))
        are_losses_finite = math.isfinite(next(numbers)) if run.peers.count > 1 else not culprits
        is_finite = are_losses_finite and math.isfinite(norm_values["grad_norm"])
        inner: Any = root.objective
        new_terms, inner.new_terms = inner.new_terms, []
        weighing, micro_batches = self._passes[0][1], [micro for micro, _, _ in self._passes]
        return Outcome(
            loss=loss,
            sums=sums,
            norms=norm_values,
            weights=weighing.weights,
            counted=set(weighing.counts),
            with_gradient={id(parameter) for parameter in inner.parameters if parameter.grad is not None},
            is_finite=is_finite,
            culprits=culprits,
            micro_batches=micro_batches,
            last_batch=self._last_batch,
            new_terms=new_terms,
        )


def _on_host(tensors: list[Tensor], device: torch.device) -> list[float]:
    return torch.stack(
        [t.to(device, non_blocking=True).reshape(()) if t.ndim or t.device != device else t for t in tensors]
    ).tolist()
