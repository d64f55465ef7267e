"""Activation checkpointing, without a wrapper that would change the names of parameters."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_train.base.batches import leaves_of
from accel_train.base.name_globs import plain_name, select
from accel_train.base.torch_private import buffers_of


def recompute_activations(model: nn.Module, patterns: Sequence[str]) -> None:
    """Each match is one piece, whatever matches inside it. A list that is never called stands for its members."""
    modules = {plain_name(name): module for name, module in model.named_modules() if name}
    pieces: list[str] = []
    for name in sorted(select("--recompute", patterns, modules)):
        is_inside_piece = any(name.startswith(f"{piece}.") for piece in pieces)
        if not is_inside_piece and type(modules[name]).forward is not nn.Module.forward:
            pieces.append(name)
            modules[name].forward = partial(_recomputed, modules[name], modules[name].forward)


def _recomputed(module: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not (module.training and torch.is_grad_enabled()):
        return forward(*arguments, **options)
    contexts: dict[str, Any] = {}
    if any(getattr(inner, "track_running_stats", False) for inner in module.modules()):
        contexts = {"context_fn": lambda: (nullcontext(), _statistics_kept(module))}
    # torch saves a device's generator only if it finds a tensor of that device among the positional arguments.
    tensors = itertools.chain(module.parameters(), module.buffers(), leaves_of((arguments, options)))
    on_device = next((t for t in tensors if isinstance(t, torch.Tensor) and not t.is_cpu), None)
    marker = None if on_device is None else torch.empty(0, device=on_device.device)
    return checkpoint(lambda _, *given: forward(*given, **options), marker, *arguments, use_reentrant=False, **contexts)


@contextmanager
def _statistics_kept(module: nn.Module) -> Iterator[None]:
    """The second pass writes into copies, or batch norm would count each batch twice."""
    owners = {inner: dict(buffers_of(inner)) for inner in module.modules() if hasattr(inner, "track_running_stats")}
    for inner, buffers in owners.items():
        buffers_of(inner).update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
    try:
        yield
    finally:
        for inner, buffers in owners.items():
            buffers_of(inner).update(buffers)
