"""The weights that are scored and exported: their EMA, and an optimizer's own average. Buffers are not averaged."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from accel_train.base.accelerate_private import given_to
from accel_train.base.name_globs import named_parameters
from accel_train.context import Run
from accel_train.optim.rows import RowMove
from accel_train.optim.saved_state import parameters_of
from accel_train.runtime.shards import local_part, placed_like


class Ema:
    """An exponential moving average of the parameters. Inactive without --ema-decay."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._parameters: dict[str, nn.Parameter] = {}
        self.averages: dict[str, Tensor] = {}
        """By parameter name, in float32 at least: in bf16, the small steps of an average would round to nothing."""
        self.follow_model()

    def follow_model(self, moves: Mapping[str, RowMove] = MappingProxyType({})) -> None:
        """Start the average of each parameter or row that is new, or newly trainable, at its own value."""
        if self._run.config.ema_decay is None:
            return
        for name, parameter in named_parameters(self._model).items():
            is_averaged = name in self._run.built.ever_trainable
            if is_averaged and self._parameters.get(name) is not parameter:
                average = _widened_copy(parameter)
                if name in moves and name in self.averages:
                    average = moves[name].apply(self.averages[name], average)
                self._parameters[name], self.averages[name] = parameter, average

    def update(self) -> None:
        """Move the average towards the parameters."""
        decay, state = self._run.config.ema_decay, self._run.state
        if decay is None or not self.averages:
            return
        decay = min(decay, (1 + state.ema_updates) / (10 + state.ema_updates))
        averages, parameters = [], []
        with torch.no_grad():
            for average, parameter in self._pairs():
                if average.dtype == parameter.dtype:
                    averages.append(average)
                    parameters.append(parameter)
                else:
                    average.lerp_(parameter.to(average.dtype), 1 - decay)
            if averages:
                get_ema_multi_avg_fn(decay)(averages, parameters, None)
        state.ema_updates += 1

    @torch.no_grad()
    def load(self, stored: Mapping[str, Any]) -> None:
        """Take the averages of a checkpoint."""
        if self._run.config.ema_decay is None:
            return
        for name, parameter in named_parameters(self._model).items():
            if name in stored and name not in self._run.built.frozen and stored[name].shape == parameter.shape:
                self._parameters[name] = parameter
                self.averages[name] = _widened_copy(parameter).copy_(placed_like(stored[name], parameter))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the model has the averaged weights."""
        with torch.no_grad():
            held = [_exchange(parameter, average) for average, parameter in self._pairs()]
        try:
            yield
        finally:
            with torch.no_grad():
                for (average, parameter), raw in zip(self._pairs(), held, strict=True):
                    if raw is None:
                        _exchange(parameter, average)
                    else:
                        parameter.copy_(raw)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs: list[tuple[Tensor, Tensor]] = [(own, self._parameters[name]) for name, own in self.averages.items()]
        if self._run.built.sharded_root is None:
            return pairs
        return [(local_part(average), local_part(parameter)) for average, parameter in pairs]


def _widened_copy(parameter: nn.Parameter) -> Tensor:
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)


def _exchange(parameter: Tensor, average: Tensor) -> Tensor | None:
    """Swap the two, which takes no memory. An average that would round stays, and the weight is returned."""
    raw = parameter.clone()
    parameter.copy_(average)
    if average.dtype != parameter.dtype:
        return raw
    average.copy_(raw)
    return None


@contextmanager
def evaluation_weights(run: Run, ema: Ema | None) -> Iterator[None]:
    """Within it, optimizers that have an evaluation mode are in it, and over that stands the EMA if one is given."""
    optimizers = [prepared.optimizer for prepared in given_to(run.accelerator, "optimizers")]
    with_modes = [each for each in optimizers if getattr(each, "has_modes", hasattr(each, "eval"))]
    with torch.no_grad():  # the way there and back rounds, and looking at a run must not change it
        kept = [(p, local_part(p).clone()) for each in with_modes for p in parameters_of(each) if each.state.get(p)]
    for optimizer in with_modes:
        optimizer.eval()
    try:
        with ema.applied() if ema else nullcontext():
            yield
    finally:
        for optimizer in with_modes:
            optimizer.train()
        with torch.no_grad():
            for parameter, value in kept:
                local_part(parameter).copy_(value)
