"""Check what the task's `metrics`, `summarize` and `predict_outputs` give, and bring it to the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.base.errors import UserError


def per_sample(method: str, values: Any, size: int) -> dict[str, Any]:
    """Tensors on the host, or lists of other things such as names."""
    if not isinstance(values, Mapping):
        raise UserError(f"{method} must return {{name: one value per sample}}, not {type(values).__name__}.")
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
            is_alike = all(item.shape == value[0].shape for item in value)
            value = torch.stack(list(value)) if is_alike else [_on_host(item) for item in value]
        elif isinstance(value, list | tuple | np.ndarray) and are_numbers(value):
            value = torch.from_numpy(np.array(value))
        shape = tuple(value.shape) if isinstance(value, Tensor) else (len(value),) if _is_list(value) else ()
        if shape[:1] != (size,):
            raise UserError(
                f"{method} gave {name!r} the shape {shape} for {size} samples. Give one value per sample: "
                "average over every dimension but the first."
            )
        if isinstance(value, Tensor):
            value = _on_host(value)
        checked[name] = value if isinstance(value, Tensor) else list(value)
    return checked


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | Mapping)


def _on_host(value: Tensor) -> Tensor:
    is_narrow = value.dtype in (torch.bfloat16, torch.half)
    return value.detach().to("cpu", torch.float32 if is_narrow else None, copy=True)


def are_numbers(values: Any) -> bool:
    try:
        return np.asarray(values).dtype.kind in "biuf"
    except ValueError:  # lists of unequal lengths
        return False


def join_batches(batches: list[dict[str, Any]]) -> dict[str, Any]:
    """The values of a whole set, in its order."""
    values: dict[str, Any] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        parts = [batch[name] for batch in batches if name in batch]
        can_join = all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts)
        values[name] = torch.cat(parts) if can_join else [item for part in parts for item in part]
    return values


def as_numbers(method: str, values: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in values.items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{method} must give one number for {name!r}, not {value!r:.80}.") from None
    return numbers
