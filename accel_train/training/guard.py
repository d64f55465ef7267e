"""Whether a step may be applied."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.model.buffer_rollback import Backup
from accel_train.model.objective import Weighing
from accel_train.runtime.fsdp import gathered, local_part
from accel_train.task import defines
from accel_train.training.step_result import Outcome

log = logging.getLogger(__name__)


class StepGuard:
    """Reads a step's figures from the device, and undoes a step that is not finite."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._may_change = defines(run.task, "before_step")
        self._backup, self._parameters = Backup(run.task, model), list(model.parameters())

    def begin(self) -> None:
        if self._may_change:
            self._parameters = list(self._model.parameters())
        self._backup.take()
        self._run.has_finite_gradients = False
        self._passes: list[tuple[MicroBatch, Weighing, dict[str, Tensor]]] = []

    def add(self, micro: MicroBatch, weighing: Weighing, terms: dict[str, Tensor]) -> None:
        self._passes.append((micro, weighing, terms))

    def judge(self, objective: nn.Module, norm: Tensor, module_norms: Mapping[str, Tensor]) -> Outcome:
        """Holds the step's one wait for the device. Collective if the step is not finite."""
        run, anchor = self._run, getattr(objective, "module", objective).anchor
        tensors = [value for _, _, terms in self._passes for value in terms.values()]
        tensors += [gathered(norm), *module_norms.values()]
        if run.peers.count > 1:
            tensors.append(local_part(anchor.grad)[0])
        anchor.grad = None
        numbers = iter(_to_host(tensors, run.accelerator.device))

        loss, culprits = 0.0, []
        sums: dict[str, tuple[float, float]] = {}
        for micro, weighing, terms in self._passes:
            for name in terms:
                value, count = next(numbers), weighing.count(name)
                total, total_count = sums.get(name, (0.0, 0.0))
                sums[name] = (total + value * count, total_count + count) if count else (total, total_count)
                if scale := weighing.share(name) * weighing.weights.get(name, 1.0):
                    loss += value * scale / len(self._passes)
                    if not math.isfinite(value):
                        culprits.append((f"the term {name!r} is {value}", micro))
        norms = {name: next(numbers) for name in ("grad_norm", *(f"grad_norm/{name}" for name in module_norms))}
        are_losses_finite = math.isfinite(next(numbers)) if run.peers.count > 1 else not culprits
        is_finite = run.has_finite_gradients = are_losses_finite and math.isfinite(norms["grad_norm"])
        has_gradients = any(parameter.grad is not None for parameter in self._parameters)
        if is_finite:
            run.state.skipped_in_a_row = 0
        else:
            self._skip(culprits)
        scaler = run.accelerator.scaler
        if scaler is not None and not (is_finite and has_gradients):
            scaler.update(None if has_gradients else scaler.get_scale())  # as the optimizer's step would have
        weighing = self._passes[0][1]
        return Outcome(loss, sums, norms, weighing.weights, set(weighing.counts), has_gradients, is_finite)

    def _skip(self, culprits: list[tuple[str, MicroBatch]]) -> None:
        run, state, scaler = self._run, self._run.state, self._run.accelerator.scaler
        self._backup.restore()
        state.skipped_steps += 1
        own = [f"{what} on {_name_samples([micro])}" for what, micro in culprits]
        everyone = run.peers.gather((own, [micro._replace(batch=None) for micro, _, _ in self._passes]))
        causes = [cause for found, _ in everyone for cause in found]
        if not causes and scaler is not None and scaler.get_scale() > 1:
            log.debug(f"Step {state.logged_step + 1} overflowed at the loss scale {scaler.get_scale():g}; halving it.")
            return
        if not causes:
            terms = shortlist(dict.fromkeys(name for _, _, terms in self._passes for name in terms))
            samples = _name_samples([micro for _, micro_batches in everyone for micro in micro_batches])
            causes = [f"the gradient is not finite (NaN or inf), though its terms ({terms}) are, on {samples}"]
        log.warning(f"Skipped step {state.logged_step + 1}: {'; '.join(causes)}.")
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row >= run.config.optim.max_skips:
            raise UserError(
                f"{state.skipped_in_a_row} steps in a row had a loss or gradient that is NaN or infinite, up to step "
                f"{state.logged_step + 1}. The last good checkpoint is intact. Check the samples named above, lower "
                "--optim.lr, or raise --optim.max-skips."
            )


def _to_host(tensors: list[Tensor], device: torch.device) -> list[float]:
    return torch.stack([t.to(device).reshape(()) if t.ndim or t.device != device else t for t in tensors]).tolist()


def _name_samples(micro_batches: list[MicroBatch]) -> str:
    indices: dict[str, list[int]] = {}
    for micro in micro_batches:
        for name, some in micro.samples:
            indices.setdefault(name, []).extend(some)
    return " and ".join(f"the {name} samples {shortlist(some, 128)}" for name, some in indices.items())
