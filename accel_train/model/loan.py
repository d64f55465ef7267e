"""`build_model` may return a model that exists already. What a run switches on it must not reach the next one."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from accel_train.base.host_copy import host_copy
from accel_train.base.refused_pairs import RefusedPair
from accel_train.runtime.shards import is_sharded

SHARDED_BY_TRIAL = "_is_sharded_by_a_trial"


class Loan:
    """Notes how a model arrives: its frozen parameters, modes and `forward`s and, for a mere trial, its values too."""

    def __init__(self, model: nn.Module, with_values: bool) -> None:
        if any(SHARDED_BY_TRIAL in vars(module) for module in model.modules()):
            raise RefusedPair("sharded trial")
        self._is_trial = with_values
        self._modules = {module: (module.training, vars(module).get("forward")) for module in model.modules()}
        self._trainable = [(m, name, p.requires_grad) for m in self._modules for name, p in _parameters_of(m)]
        tables = [table for module in self._modules if with_values for table in _tables_of(module)]
        self._tables = [(table, dict(table)) for table in tables]
        tensors = [*model.parameters(), *model.buffers()] if with_values else []
        self._values = [(each, host_copy(each.detach())) for each in tensors if not (each.is_meta or is_sharded(each))]

    @torch.no_grad()
    def end(self) -> None:
        """The weights that a real run has trained stay."""
        is_sharded_now = any(is_sharded(p) for module in self._modules for _, p in _parameters_of(module))
        for module, (was_training, forward) in self._modules.items():
            module.training = was_training
            vars(module).pop("forward", None)
            vars(module).update({"forward": forward} if forward else {})
            vars(module).update({SHARDED_BY_TRIAL: True} if self._is_trial and is_sharded_now else {})
        if not is_sharded_now:
            for table, content in self._tables:
                table.clear()
                table.update(content)
            for module, name, was_trainable in self._trainable:
                if isinstance(now := getattr(module, name, None), nn.Parameter):
                    now.requires_grad_(was_trainable)
            for tensor, values in self._values:
                tensor.grad = None
                if tensor.shape != values.shape or not torch.equal(tensor.cpu(), values):
                    tensor.data = values.to(tensor.device)
        self._modules, self._trainable, self._tables, self._values = {}, [], [], []


def _parameters_of(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return list(module.named_parameters(recurse=False, remove_duplicate=False))


def _tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    """Its attributes, and the dicts among them, which hold its parameters, buffers and hooks."""
    return [vars(module), *(value for value in vars(module).values() if type(value) in (dict, OrderedDict))]
