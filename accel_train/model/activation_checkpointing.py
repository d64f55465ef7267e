"""Activation checkpointing, without a wrapper that would change the names of parameters."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from accel_train.base.batches import leaves_of
from accel_train.base.fingerprints import MODULE_INTERNALS
from accel_train.base.name_globs import plain_name, select
from accel_train.base.torch_private import buffers_of, write_count

MOST_VALUES_KEPT, MAX_DEPTH = 2**16, 5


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
    # torch saves a device's generator only if it finds a tensor of that device among the positional arguments.
    tensors = itertools.chain(module.parameters(), module.buffers(), leaves_of((arguments, options)))
    on_device = next((t for t in tensors if isinstance(t, torch.Tensor) and not t.is_cpu), None)
    marker = None if on_device is None else torch.empty(0, device=on_device.device)
    first_pass: list[tuple[_State, dict[int, Any], dict[str, Any]]] = []

    def run(_: Any, *given: Any) -> Any:
        if torch.compiler.is_compiling():  # a compiled graph writes once, however often it computes
            return forward(*given, **options)
        if first_pass:
            state, objects, options_found = first_pass[0]
            with state.in_place():
                again = [_shell(objects[n]) if n in objects else each for n, each in enumerate(given)]
                return forward(*again, **_shell(options_found))
        objects = {n: _shell(each) for n, each in enumerate(given) if not isinstance(each, torch.Tensor)}
        first_pass.append((state := _State(module), objects, _shell(options)))
        output = forward(*given, **options)
        state.forget_large_constants()
        return output

    return checkpoint(run, marker, *arguments, use_reentrant=False)


def _shell(value: Any, depth: int = 0) -> Any:
    """A copy of an argument that shares its tensors. A pass may add to it, as to a key-value cache."""
    if depth > MAX_DEPTH or isinstance(value, torch.Tensor) or callable(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(_shell(item, depth + 1) for item in value)
    if type(value) is dict:
        return {key: _shell(item, depth + 1) for key, item in value.items()}
    if not _is_only_attributes(value.__class__):
        return value
    vars(shell := object.__new__(type(value))).update(_shell(vars(value), depth))
    return shell


@lru_cache(maxsize=256)
def _is_only_attributes(cls: type) -> bool:
    """Whether its objects are their `__dict__` and no more, and own nothing that a copy would close."""
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    is_plain = cls.__new__ is object.__new__ and cls.__dictoffset__ != 0
    return is_plain and not has_slots and not hasattr(cls, "__del__")


class _State:
    """The buffers, attributes and host generators that a forward pass finds.

    The second pass runs on copies of them, so it computes what the first did, and what it writes is dropped.
    """

    def __init__(self, module: nn.Module) -> None:
        tables = [table for inner in module.modules() for table in (vars(inner), buffers_of(inner))]
        self._tables = [(table, _copied(table)) for table in tables]
        self._large = [
            (found, name, value, write_count(value))
            for table, found in self._tables
            for name, value in table.items()
            if isinstance(value, torch.Tensor) and value.numel() > MOST_VALUES_KEPT and not value.is_inference()
        ]
        self._generators = random.getstate(), np.random.get_state()

    def forget_large_constants(self) -> None:
        """Like an attention mask, whose copy would take the memory that was to be saved."""
        for found, name, tensor, version in self._large:
            if write_count(tensor) == version:
                found[name] = tensor

    @contextmanager
    def in_place(self) -> Iterator[None]:
        now, generators = [dict(table) for table, _ in self._tables], (random.getstate(), np.random.get_state())
        self._set([_copied(found) for _, found in self._tables], self._generators)
        try:
            yield
        finally:
            self._set(now, generators)

    def _set(self, contents: list[dict[str, Any]], generators: tuple[Any, Any]) -> None:
        for (table, _), content in zip(self._tables, contents, strict=True):
            for name in table.keys() - content.keys():
                del table[name]
            table.update(content)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _copied(table: Mapping[str, Any]) -> dict[str, Any]:
    def copy_of(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _without_graph(value) if value.requires_grad else value.clone()
        if type(value) in (list, tuple):
            return type(value)(map(_without_graph, value))
        if type(value) is dict:
            return {key: _without_graph(item) for key, item in value.items()}
        if isinstance(value, torch.Generator):
            return value.clone_state()
        return copy.copy(value) if type(value) in (set, deque, np.ndarray) else value

    return {name: value if name in MODULE_INTERNALS else copy_of(value) for name, value in table.items()}


def _without_graph(value: Any) -> Any:
    """A value that the last step has left, whose graph holds that step's state, and so all before it."""
    return value.detach().requires_grad_() if isinstance(value, torch.Tensor) and value.grad_fn else value
