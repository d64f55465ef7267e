"""Find the first module whose output, or whose gradient, is not finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.batches import leaves_of
from accel_train.base.name_globs import plain_name


def floats_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def is_finite(value: Any) -> bool:
    return all(bool((t.coalesce().values() if t.is_sparse else t).isfinite().all()) for t in floats_in(value))


def _is_at_most_minus_infinity(value: Any) -> bool:
    return all(bool((tensor.to_dense() < torch.inf).all()) for tensor in floats_in(value))


class ModuleWatch:
    def __init__(self, model: nn.Module) -> None:
        self._names = {m: f"{plain_name(n) or 'the model'} ({type(m).__name__})" for n, m in model.named_modules()}
        self.output: str | None = None
        self.gradient: str | None = None
        self._is_minus_infinity = False
        self._last_sound: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name in self._names.items():
                stack.enter_context(module.register_forward_hook(self._after_forward, with_kwargs=True))
                for parameter in (p for p in module.parameters(recurse=False) if p.requires_grad):
                    stack.enter_context(parameter.register_hook(partial(self._at_parameter, name)))
            yield

    def _after_forward(self, module: nn.Module, arguments: Any, options: Any, output: Any) -> None:
        name = self._names[module]
        # Masked logits hold -inf on purpose, so that is the fault only if nothing worse follows.
        is_worse = self._is_minus_infinity and not _is_at_most_minus_infinity(output)
        if (self.output is None or is_worse) and not is_finite(output):
            self._is_minus_infinity = _is_at_most_minus_infinity(output)
            cause = "though its input is" if is_finite((arguments, options)) else "nor is its input"
            weights = "" if is_finite(list(module.parameters(recurse=False))) else "; its weights are not either"
            self.output = f"the output of {name} is not finite, {cause}{weights}"
        for tensor in (tensor for tensor in floats_in(output) if tensor.requires_grad):
            tensor.register_hook(partial(self._at_output, name))

    def _at_output(self, name: str, gradient: Tensor | None) -> None:
        if is_finite(gradient):
            self._last_sound = name
        elif self.gradient is None:
            source = f"in {self._last_sound}, or between the two" if self._last_sound else "in the task's losses"
            self.gradient = f"the gradient at the output of {name} is not finite; it went wrong {source}"

    def _at_parameter(self, name: str, gradient: Tensor | None) -> None:
        if self.gradient is None and not is_finite(gradient):
            self.gradient = f"the gradient at the parameters of {name} is not finite"
