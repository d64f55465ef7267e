"""One walk over nested batches, for collating, joining and moving them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.base.errors import UserError


def _walk(trees: list[Any], at_leaf: Callable[[list[Any], str], Any], is_leaf: Callable[[Any], bool], path: str) -> Any:
    """A tree shaped like each of `trees`, with `at_leaf` of their corresponding leaves."""
    first = trees[0]
    if isinstance(first, Tensor) or is_leaf(first):
        return at_leaf(trees, path)
    if isinstance(first, Mapping):
        if [tree.keys() for tree in trees].count(first.keys()) < len(trees):
            raise _mismatch(path, "keys", [sorted(map(str, tree)) for tree in trees])
        members = {key: _walk([tree[key] for tree in trees], at_leaf, is_leaf, f"{path}[{key!r}]") for key in first}
        return members if type(first) is dict else _mapping_like(first, members)
    if isinstance(first, tuple | list):
        if any(len(tree) != len(first) for tree in trees):
            raise _mismatch(path, "lengths", [len(tree) for tree in trees])
        items = [_walk([tree[i] for tree in trees], at_leaf, is_leaf, f"{path}[{i}]") for i in range(len(first))]
        return _sequence_like(first, items)
    if dataclasses.is_dataclass(first):
        result = copy.copy(first)  # not the constructor: a __post_init__ is written for one sample
        for field in dataclasses.fields(first):
            values = [getattr(tree, field.name) for tree in trees]
            object.__setattr__(result, field.name, _walk(values, at_leaf, is_leaf, f"{path}.{field.name}"))
        return result
    return at_leaf(trees, path)


def _mapping_like(first: Mapping[Any, Any], members: dict[Any, Any]) -> Any:
    """A mapping of the same class, as torch's collation makes: a tokenizer's output keeps its attribute access."""
    try:
        if not isinstance(first, MutableMapping):
            return type(first)(members)  # type: ignore[call-arg]
        # A shallow copy would share the dict that a mapping class keeps its items in, and write into the sample.
        result = copy.copy(first)
        for name, attribute in list(getattr(result, "__dict__", {}).items()):
            if isinstance(attribute, dict) and not isinstance(first, dict):
                vars(result)[name] = copy.copy(attribute)
        if getattr(first, "__dict__", None) is first:  # the usual way to give a dict attribute access
            result.__dict__ = result  # type: ignore[assignment]
        for key, value in members.items():
            result[key] = value
        return result
    except KeyError:  # its __getattr__ looks up items, and so fails the lookups that copying makes
        return type(first)(members)  # type: ignore[call-arg]
    except TypeError:  # it cannot be rebuilt
        return members


def _sequence_like(first: Any, items: list[Any]) -> Any:
    if hasattr(first, "_fields"):
        return type(first)(*items)
    if type(first) is list:
        return items
    if isinstance(first, list):
        result = copy.copy(first)
        result[:] = items
        return result
    try:
        return type(first)(items)
    except TypeError:
        return tuple(items)


def _has_method(value: Any, name: str) -> bool:
    # A dict with attribute access may answer with a KeyError, or with an item of that name.
    return callable(getattr(type(value) if isinstance(value, Mapping) else value, name, None))


def _mismatch(path: str, what: str, values: list[Any]) -> UserError:
    other = next(value for value in values if value != values[0])
    return UserError(
        f"Samples cannot be put in one batch: {path} has the {what} {values[0]} and {other}. "
        "Make them alike in the dataset, or pad them in the task's collate_samples."
    )


def _stack(values: list[Any], path: str) -> Any:
    first = values[0]
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc":
        values = [torch.from_numpy(np.array(value)) for value in values]
    if isinstance(values[0], Tensor):
        try:
            return torch.stack(values)
        except RuntimeError:
            if any(value.shape != values[0].shape for value in values):
                raise _mismatch(path, "shapes", [tuple(value.shape) for value in values]) from None
            raise
    if isinstance(first, bool | int | float):
        return torch.tensor(values)
    return None if all(value is None for value in values) else list(values)


def collate(samples: list[Any]) -> Any:
    """Stack tensors, arrays and numbers; gather strings and other objects in lists."""
    first = samples[0]
    if type(first) is dict and set(map(type, first.values())) == {Tensor} and set(map(len, samples)) == {len(first)}:
        try:  # the usual sample, a dict of tensors, in half the time
            return {key: torch.stack(list(map(itemgetter(key), samples))) for key in first}
        except (TypeError, KeyError, RuntimeError):
            pass
    return _walk(samples, _stack, lambda value: False, "sample")


def _is_list_of_objects(value: Any) -> bool:
    """What collation makes of strings: one item per sample."""
    containers = Tensor | np.ndarray | Mapping | list | tuple
    return isinstance(value, list) and not any(isinstance(v, containers) or dataclasses.is_dataclass(v) for v in value)


def concatenate(batches: list[Any]) -> Any:
    def join(values: list[Any], path: str) -> Any:
        if isinstance(values[0], Tensor | np.ndarray) and values[0].ndim:
            if any(value.shape[1:] != values[0].shape[1:] for value in values):
                raise _mismatch(path, "shapes", [tuple(value.shape[1:]) for value in values])
            return torch.cat([torch.as_tensor(value) for value in values])
        return [item for value in values for item in value] if isinstance(values[0], list) else values[0]

    return batches[0] if len(batches) == 1 else _walk(batches, join, _is_list_of_objects, "batch")


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return _walk([tree], lambda values, path: function(values[0]), lambda value: False, "")


def cloned(tree: Any) -> Any:
    """A copy that the task may write into."""

    def clone(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        return copy.deepcopy(value) if _has_method(value, "to") else value

    return map_leaves(clone, tree)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []

    def keep(value: Any) -> Any:
        leaves.append(value)
        return value

    map_leaves(keep, tree)
    return leaves


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a nested batch to the device. An object with a `to` of its own moves itself."""
    if type(batch) is dict and set(map(type, batch.values())) == {Tensor}:  # the usual batch, without the walk
        return {key: value.to(device, non_blocking=device.type == "cuda") for key, value in batch.items()}

    def move(values: list[Any], path: str) -> Any:
        value = values[0]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = torch.from_numpy(np.array(value))
        if isinstance(value, Tensor):
            return value if value.device == device else value.to(device, non_blocking=device.type == "cuda")
        return value.to(device) if _has_method(value, "to") else value

    return _walk([batch], move, lambda value: _has_method(value, "to"), "")


def pinned(batch: Any) -> Any:
    """The batch in pinned memory, from which a copy to a GPU does not block. torch's own passes over dataclasses."""

    def pin(values: list[Any], path: str) -> Any:
        value = values[0]
        if not isinstance(value, Tensor):
            return value.pin_memory() if _has_method(value, "pin_memory") else value
        if value.layout != torch.strided or not value.is_cpu:
            return value
        return (value.contiguous() if 0 in value.stride() else value).pin_memory()  # an expanded one has no own memory

    return _walk(
        [batch],
        pin,
        lambda value: _has_method(value, "pin_memory") or (not isinstance(value, Mapping) and hasattr(value, "to")),
        "",
    )


def some_samples(batch: Any, rows: slice, batch_size: int) -> Any:
    def cut(values: list[Any], path: str) -> Any:
        value = values[0]
        is_per_sample = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
        return value[rows] if is_per_sample and len(value) == batch_size else value

    return _walk([batch], cut, _is_list_of_objects, "")


def all_numbers(values: Any) -> Tensor | None:
    """One value per sample as one tensor, also where each has its own length, like a text's tokens. None for names."""
    if isinstance(values, Tensor):
        return values
    leaves = [leaf for leaf in leaves_of(list(values)) if leaf is not None]
    if (
        not leaves
        or any(isinstance(value, Mapping) for value in values)
        or not all(_is_numeric(leaf) for leaf in leaves)
    ):
        return None
    return torch.cat([torch.as_tensor(leaf, dtype=torch.float64, device="cpu").reshape(-1) for leaf in leaves])


def _is_numeric(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, Tensor | int | float)
