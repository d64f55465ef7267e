"""Fingerprints of all that a dataset holds in memory, so that a resume sees one corrected label among a million.

No sample is read, since that may be slow or random. It looks at the arrays, tables and lists that the dataset holds.
"""

import dataclasses
import hashlib
import math
import os
import platform
from collections import UserDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.base.seeding import derive_key
from accel_train.data.permutation import permute
from accel_train.data.splits import Splits, is_stream, redrawn_in
from accel_train.storage.records import Fingerprint
from accel_train.task import Task

MOST_VALUES, MOST_OBJECTS, MOST_TABLE_BYTES, MAX_DEPTH = 2**27, 200_000, 2**25, 8
"""Per set, which takes up to about a second. What lies beyond is left to the samples that are compared."""
MOST_NUMBERS, MOST_FIELDS = 2**21, 32
"""A dict or tuple with more than so many values, all of one type, is a table of samples and not a record."""
ROW, SUMS = 2**16, 16
ON_THIS_PLATFORM, ON_ANOTHER = 1e-5, 1e-3
"""The share of their size by which floats and pixels may round."""


def describe_platform(device: torch.device) -> str:
    """All that rounding depends on, other than a run's settings and its numbers of processes and threads."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {_cpu_model()}"
    return f"{hardware}, {cpu}, torch {torch.__version__}, NumPy {np.__version__}"


@cache
def _cpu_model() -> str:
    if not os.path.exists("/proc/cpuinfo"):
        return platform.processor()
    with open("/proc/cpuinfo") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")


def contents_of(data: Splits) -> dict[str, Fingerprint]:
    """By what they are of, in words. A set that is redrawn each epoch has none."""
    sets = data.train | data.val | data.test
    held = {f"the samples of the {name} set": own for name, own in sets.items() if not redrawn_in(own)}
    if data.sample_weights is not None:
        held["Data.sample_weights"] = data.sample_weights
    return {name: _Contents(own, is_batch=False).fingerprint for name, own in held.items() if not is_stream(own)}


def fingerprint_of_batch(batch: Any) -> Fingerprint:
    return _Contents(batch, is_batch=True).fingerprint


class _Contents:
    def __init__(self, holder: Any, is_batch: bool) -> None:
        self._is_batch = is_batch
        self._exact = hashlib.sha256()
        self._seen: dict[int, Any] = {}
        self._values = self._objects = self._rows = 0
        self._waiting: list[Any] = []
        self._waiting_values = 0
        self._sums = np.zeros((SUMS, 2))
        self._add(holder, 0, is_sample=is_batch)
        self._sum_waiting()
        sums = [[total, squares**0.5] for total, squares in self._sums[: self._rows].tolist()]
        self.fingerprint: Fingerprint = {"exact": self._exact.hexdigest()[:16], "sums": sums}

    def _add(self, value: Any, depth: int, is_sample: bool) -> None:
        """Outside a list or a table, a number or a name is no sample, and may be the machine's."""
        self._objects += 1
        if self._values > MOST_VALUES or self._objects > 2 * MOST_OBJECTS or depth > MAX_DEPTH:
            return
        if isinstance(value, str | bytes | int | None):
            if is_sample:
                self._exact.update(repr(_portable(value)).encode())
        elif isinstance(value, float | np.number):
            if is_sample:
                self._add_array(np.array([value]))
        elif self._is_batch or id(value) not in self._seen:  # from a worker, what was one object may be two
            self._seen[id(value)] = value  # kept, or another object could get its id
            with suppress(Exception):  # the user's objects may do anything, and what cannot be read is not compared
                if isinstance(value, Tensor | np.ndarray):
                    self._add_array(value)
                else:
                    self._add_members(_members(value, self._is_batch), depth, is_sample or isinstance(value, list))

    def _add_members(self, members: Sequence[Any], depth: int, is_sample: bool) -> None:
        is_long = len(members) > MOST_FIELDS
        kinds = set(map(type, members[:MOST_OBJECTS]))
        is_sample |= is_long and len(kinds) == 1
        if is_long and is_sample and kinds <= {int, float}:
            self._add_array(np.array(members[:MOST_NUMBERS]))
            return
        if kinds == {str} and not self._is_batch and len(set(members[:MOST_OBJECTS])) == len(members):
            members = sorted(members)  # they may come from a set. If their order matters, the samples show it
        for member in members:
            if is_long and self._objects > MOST_OBJECTS:
                return  # the arrays beside it are still looked at
            self._add(member, depth + 1, is_sample)

    def _add_array(self, array: Any) -> None:
        if isinstance(array, Tensor):
            if array.layout != torch.strided or array.is_meta or array.is_nested or array.is_quantized:
                return
            if array.numel() > MOST_VALUES or (not self._is_batch and _is_no_data(array)):
                return
            array = (array.float() if array.is_floating_point() else array).numpy(force=True)
        if isinstance(array, np.memmap) or array.size > MOST_VALUES:
            return
        array = np.asarray(array)
        self._values += array.size
        self._exact.update(repr(array.shape).encode())
        if array.dtype.hasobject:
            for item in array.reshape(-1)[: max(0, MOST_OBJECTS - self._objects)]:
                self._add(item, MAX_DEPTH, is_sample=True)
        elif array.dtype.kind == "f" or (array.dtype == np.uint8 and array.ndim > 2):
            self._waiting.append(array.reshape(-1))
            self._waiting_values += array.size
            if self._waiting_values >= ROW:
                self._sum_waiting()
        else:
            self._exact.update(array.tobytes())

    def _sum_waiting(self) -> None:
        if not self._waiting:
            return
        values = np.concatenate(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
        self._waiting, self._waiting_values = [], 0
        for start in range(0, len(values), ROW):
            row = values[start : start + ROW].astype(np.float64)
            if not np.isfinite(squares := np.einsum("i,i", row, row)):
                row = np.nan_to_num(row, nan=0, posinf=0, neginf=0).clip(-1e30, 1e30)
                squares = np.einsum("i,i", row, row)
            shift = self._rows % ROW
            self._sums[self._rows % SUMS] += np.einsum("i,i", row, _weights()[shift : shift + len(row)]), squares
            self._rows += 1


def _is_no_data(tensor: Tensor) -> bool:
    """Shared memory is a cache for workers, and a parameter is the model's."""
    return (tensor.is_cpu and tensor.is_shared()) or tensor.requires_grad


@cache
def _weights() -> Any:
    """Of either sign and never near 0, so that no change of a single value is lost."""
    ranks = permute(np.arange(2 * ROW), 2 * ROW, derive_key("contents"))
    return (1 + ranks / (2 * ROW)) * (1 - 2 * (ranks % 2))


def _portable(value: Any) -> Any:
    return os.path.basename(value) if isinstance(value, str) and value.startswith("/") else value


def _members(value: Any, is_batch: bool) -> Sequence[Any]:
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):  # another kind may read from a disk
        is_read = (is_batch or isinstance(value, dict | UserDict)) and len(value) <= MOST_OBJECTS
        return [value[key] for key in sorted(value, key=str)] if is_read else []
    if library == "pandas":
        columns = [value.iloc[:, n] for n in range(value.shape[1])] if value.ndim == 2 else [value]
        return sorted((column.to_numpy() for column in columns), key=lambda array: array.dtype.hasobject)
    if library == "datasets":
        return [column.to_numpy() for column in value.data.columns] if value.data.nbytes <= MOST_TABLE_BYTES else []
    if callable(value) or isinstance(value, Task | nn.Module | type(os)):
        return []
    if is_batch and not (dataclasses.is_dataclass(value) or hasattr(value, "to")):
        return []  # like a scene that all samples point to, and that fills as it is read
    return [item for name, item in sorted(vars(value).items()) if "cache" not in name.lower()]


def are_alike(first: Fingerprint, second: Fingerprint, tolerance: float = ON_ANOTHER) -> bool:
    """Whether two fingerprints differ by rounding at most."""
    if first["exact"] != second["exact"] or len(first["sums"]) != len(second["sums"]):
        return False
    pairs = zip(first["sums"], second["sums"], strict=True)
    return all(math.isclose(x[0], y[0], abs_tol=tolerance * (x[1] + 1e-3)) for x, y in pairs)


def differing(
    first: Mapping[Any, Fingerprint], second: Mapping[Any, Fingerprint], tolerance: float = ON_ANOTHER
) -> list[str]:
    """The names that both have, with other fingerprints."""
    return [name for name in first if name in second and not are_alike(first[name], second[name], tolerance)]
