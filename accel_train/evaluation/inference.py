"""Call the task as evaluation does: in evaluation mode, without gradients, and without a trace on training."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.batches import cloned, to_device
from accel_train.base.errors import StateLost, shortlist
from accel_train.base.fingerprints import sum_of_bits
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.host_copy import host_copy
from accel_train.base.name_globs import named_parameters
from accel_train.base.refused_pairs import RefusedPair
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.context import Run
from accel_train.data.eval_loader import EvalBatch
from accel_train.model.buffer_rollback import rolled_back
from accel_train.model.modes import evaluation_mode
from accel_train.model.replicas import take_first_process_buffers
from accel_train.runtime.on_demand import gathering_on_demand
from accel_train.runtime.shards import local_part

MOST_COPIED_BYTES = 2**30
"""Per process. The parameters of a larger model are only compared."""


@contextmanager
def inference(run: Run, model: nn.Module) -> Iterator[None]:
    """Collective. Evaluation mode without gradients, with the buffers that would be exported; all undone after."""
    with rolled_back(run.task, model), _gradients_kept(model), ExitStack() as undo:
        if run.rules > FIRST_RULES:  # an older run goes on as it began
            undo.callback(KeptParameters(model).restore)
        take_first_process_buffers(run, model)
        with torch.no_grad(), evaluation_mode(model):
            yield


@contextmanager
def _gradients_kept(model: nn.Module) -> Iterator[None]:
    """A metric may call `backward`, whose gradients would else be added to the next step's."""
    kept = {parameter: parameter.grad for parameter in model.parameters()}
    for parameter in kept:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in kept.items():
            parameter.grad = gradient


@contextmanager
def independently(run: Run) -> Iterator[None]:
    """Collective at its ends. Within it, each process may call the task any number of times, or not at all."""
    root = run.built.sharded_root
    gathering = nullcontext() if root is None else gathering_on_demand(root, run.peers)
    with run.peers.failing_together(), gathering, run.peers.alone():
        yield


def call_on(run: Run, name: str, batch: EvalBatch, method: Callable[[Any], Any]) -> Any:
    """Call a method of the task on the batch: without gradients, unless it turns out to take derivatives itself."""

    def call() -> Any:
        # The key holds no step, so that two evaluations see the same noise.
        seed_generators(derive_key(run.config.seed, "eval use", name, batch.number), run.device)
        with run.accelerator.autocast():
            return method(to_device(cloned(batch.batch), run.device))  # a copy: the task may write into it

    try:
        return call()
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    try:
        with torch.enable_grad():
            return call()
    except RuntimeError as error:
        if run.built.sharded_root is None or "does not require grad" not in str(error):
            raise
        raise RefusedPair("sharded derivative") from error


class KeptParameters:
    """Undoes what an evaluation does to the parameters, as test-time optimisation or a clamp in `forward` would."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = {name: p for name, p in named_parameters(model).items() if p.layout == torch.strided}
        self._sums = self._take_sums()
        own = {name: local_part(parameter.detach()) for name, parameter in self._parameters.items()}
        fits = sum(part.nbytes for part in own.values()) <= MOST_COPIED_BYTES
        self._copies: dict[str, Tensor] = {name: host_copy(part) for name, part in own.items()} if fits else {}

    def _take_sums(self) -> list[int]:
        sums = [sum_of_bits(parameter) for parameter in self._parameters.values()]
        return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []

    def changed(self) -> list[str]:
        pairs = zip(self._parameters, self._sums, self._take_sums(), strict=True)
        return [name for name, before, now in pairs if before != now]

    @torch.no_grad()
    def restore(self) -> None:
        changed = self.changed()
        if changed and not self._copies:
            raise StateLost(
                f"Evaluation has changed {shortlist(changed, 4)}, and the model is too large to keep a copy of. Change "
                "parameters only if model.training, or put their values back yourself. The last checkpoint is intact."
            )
        for name in changed:
            local_part(self._parameters[name]).copy_(self._copies[name])
