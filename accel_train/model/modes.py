"""Training and evaluation mode, changed only through the modules' own `train` and `eval`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from accel_train.base.name_globs import plain_name
from accel_train.runtime.shards import local_part


def start_training(model: nn.Module) -> list[str]:
    """Put the model into training mode, and return the names of the parts that stay in evaluation mode.

    A part that arrives in evaluation mode and holds trainable parameters, as `from_pretrained` gives it, trains as a
    whole. One without them (a teacher), and a single norm layer, were switched off on purpose.
    """
    in_eval_mode = dict(_parts_in_eval_mode(model, "")) if model.training else {}
    wanted = {inner: inner.training for part in in_eval_mode.values() for inner in part.modules()}
    model.train()
    set_modes(wanted)
    return list(in_eval_mode)


def _parts_in_eval_mode(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        is_norm_layer = hasattr(child, "track_running_stats") or "norm" in type(child).__name__.lower()
        is_single_norm = is_norm_layer and not any(child.children())
        if child.training:
            yield from _parts_in_eval_mode(child, f"{prefix}{name}.")
        elif is_single_norm or not any(parameter.requires_grad for parameter in child.parameters()):
            yield plain_name(prefix + name), child


def set_modes(wanted: Mapping[nn.Module, bool]) -> None:
    """Parents must come before their children, whose modes their `train` changes too."""
    for module, is_training in wanted.items():
        if module.training != is_training:
            module.train(is_training)


def modes_by_name(model: nn.Module) -> dict[str, bool]:
    return {name: module.training for name, module in model.named_modules()}


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Within it, the model is in evaluation mode. Afterwards each module has its earlier mode."""
    modes = {module: module.training for module in model.modules()}
    # An adapter may fold itself into its weight in `eval` and out again in `train`, which rounds.
    with torch.no_grad():
        own_train = [module for module in modes if type(module).train is not nn.Module.train]
        kept = [(p, local_part(p).clone()) for module in own_train for p in module.parameters(recurse=False)]
    model.eval()
    try:
        yield
    finally:
        set_modes(modes)
        with torch.no_grad():
            for parameter, value in kept:
                local_part(parameter).copy_(value)
