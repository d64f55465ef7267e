"""Fingerprints of the state that no `state_dict` holds, to see whether some code has changed it."""

import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.base.torch_private import buffers_of, is_persistent

MAX_DEPTH, MAX_ITEMS, MAX_VALUES = 6, 200, 1000
PRIVATE_GENERATOR = " (a private generator)"
MODULE_INTERNALS = frozenset(vars(nn.Module()))


def fingerprints(**roots: Any) -> dict[str, Any]:
    """A comparable value for each plain attribute, private generator and non-persistent buffer, by its path."""
    return {path: value for name, root in roots.items() for path, value in _walk(name, root, 0)}


def _walk(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Generator):
        yield path + PRIVATE_GENERATOR, hash(bytes(value.get_state().tolist()))
    elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
        yield path + PRIVATE_GENERATOR, repr(copy.deepcopy(value).random())
    elif isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == torch.strided):
        yield path, repr(value.reshape(-1)[:MAX_VALUES].tolist())
    elif isinstance(value, bool | int | float | str | None):
        yield path, repr(value)
    elif isinstance(value, list | tuple | set):
        yield path, len(value)
    elif depth < MAX_DEPTH:
        for name, item in list(_members(value).items())[:MAX_ITEMS]:
            yield from _walk(f"{path}.{name}", item, depth + 1)


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, nn.Module):
        attributes = {name: item for name, item in vars(value).items() if name not in MODULE_INTERNALS}
        buffers = {name: buffer for name, buffer in buffers_of(value).items() if not is_persistent(value, name)}
        return attributes | dict(value.named_children()) | buffers
    if isinstance(value, dict):
        return value
    return vars(value) if hasattr(value, "__dict__") and not callable(value) else {}


def sum_of_bits(tensor: Tensor) -> Tensor:
    """A quick fingerprint of this process's part of a tensor, which stays on its device."""
    own = tensor.detach()
    own = (own.to_local() if hasattr(own, "to_local") else own).contiguous().view(-1)
    words = own.view(torch.int32 if tensor.element_size() >= 4 else torch.uint8)
    return words.sum(dtype=torch.int32)  # which wraps around, and needs no wider copy
