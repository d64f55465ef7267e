"""A moving average of the parameters. Buffers are not averaged: the model's own are used as they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.name_globs import named_parameters
from accel_train.context import Run
from accel_train.runtime.fsdp import local_part, placed_like


class Ema:
    """Does nothing without --ema-decay."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._parameters: dict[str, nn.Parameter] = {}
        self.averages: dict[str, Tensor] = {}
        self.follow_model()

    def follow_model(self) -> None:
        """A parameter that is new, or newly trainable, starts its average at its own value."""
        if self._run.config.ema_decay is None:
            return
        for name, parameter in named_parameters(self._model).items():
            is_averaged = parameter.requires_grad or name in self.averages
            if is_averaged and self._parameters.get(name) is not parameter:
                self._parameters[name], self.averages[name] = parameter, parameter.detach().clone()

    def update(self) -> None:
        decay, state = self._run.config.ema_decay, self._run.state
        if decay is not None and self.averages:
            decay = min(decay, (1 + state.ema_updates) / (10 + state.ema_updates))
            with torch.no_grad():
                torch._foreach_lerp_(self._local(self.averages), self._local(self._parameters), 1 - decay)
            state.ema_updates += 1

    @torch.no_grad()
    def load(self, stored: Mapping[str, Any]) -> None:
        if self._run.config.ema_decay is None:
            return
        for name, parameter in named_parameters(self._model).items():
            if name in stored and name not in self._run.frozen:
                self._parameters[name] = parameter
                self.averages[name] = parameter.detach().clone().copy_(placed_like(stored[name], parameter))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the model has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in zip(self._local(self._parameters), self._local(self.averages), strict=True):
            held = parameter.clone()
            parameter.copy_(average)
            average.copy_(held)

    @staticmethod
    def _local(tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [local_part(tensor) for tensor in tensors.values()]
