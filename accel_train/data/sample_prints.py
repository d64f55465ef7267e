"""Fingerprints of `Data.info` and of a few samples, which processes and resumes compare.

Whole numbers, shapes and names must match exactly. Floats and pixels may round differently on another machine.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.base.batches import leaves_of
from accel_train.base.seeding import generators_kept, seed_generators
from accel_train.data.fetching import fetch
from accel_train.data.permutation import permute
from accel_train.data.splits import Splits, is_stream
from accel_train.data.train_loader import TrainLoader
from accel_train.data.workers import load_in_order
from accel_train.storage.records import Print

SAMPLES, MOST_SUMS, MOST_VALUES = 4, 32, 2**16
TOLERANCE = 1e-3


def take_prints(data: Splits, loader: TrainLoader, device: torch.device) -> dict[str, Print]:
    """By what they are of, in words. Streams, and sets that are redrawn each epoch, have none."""
    prints = {f"Data.info[{key!r}]": _print_of([value]) for key, value in data.info.items()}
    # With workers, in one: a dataset may open a file at its first read, which forked workers must not share.
    workers = min(1, loader.config.workers)

    def read(*_: int) -> Iterator[dict[str, Print]]:
        yield dict(_of_sets(data, loader, None if workers else device))

    with generators_kept(device), closing(load_in_order(read, workers)) as results:
        return prints | next(results)


def _of_sets(data: Splits, loader: TrainLoader, device: torch.device | None) -> Iterator[tuple[str, Print]]:
    for name, dataset in (data.train | data.val | data.test).items():
        if is_stream(dataset) or hasattr(dataset, "set_epoch"):
            continue
        try:
            if loader.lists and name in data.train:
                indices = loader.lists.of_epoch(0)[0][:SAMPLES]
            else:
                indices = permute(np.arange(min(SAMPLES, len(dataset))), len(dataset), key=0).tolist()
            seed_generators(0, device)
            found = _print_of(fetch(loader.task, name, dataset, indices))
        except Exception:  # a bad sample is named when its turn comes
            continue
        yield f"the samples of the {name} set", found


def _print_of(value: Any) -> Print:
    exact, sums = hashlib.sha256(), []
    floats: list[float] = []
    for leaf in leaves_of(_in_order(value)):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(np.array(leaf, np.float64 if leaf.dtype.kind == "f" or leaf.itemsize == 1 else int))
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_complex():
            values = leaf.detach().flatten()[:: max(1, leaf.numel() // MOST_VALUES)].cpu().double().numpy()
            exact.update(repr(tuple(leaf.shape)).encode())
            if leaf.is_floating_point() or leaf.dtype == torch.uint8:
                sums.append(_sums(values))
            else:
                exact.update(values.tobytes())
        elif isinstance(leaf, float):
            floats.append(leaf)
        elif isinstance(leaf, int | None) or (isinstance(leaf, str) and "/" not in leaf):  # a path may be a machine's
            exact.update(repr(leaf).encode())
    return {"exact": exact.hexdigest()[:16], "sums": [_sums(np.array(floats)), *sums[:MOST_SUMS]]}


def _in_order(value: Any) -> Any:
    """Dicts as sorted pairs: the order of their keys says nothing, and which key has which value does."""
    if isinstance(value, Mapping):
        return [[str(key), _in_order(value[key])] for key in sorted(value, key=str)]
    return [_in_order(item) for item in value] if type(value) in (list, tuple) else value


def _sums(values: Any) -> list[float]:
    """A sum that depends on each value's place, and the size against which its rounding counts."""
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0).clip(-1e30, 1e30)
    return [float((values * np.cos(np.arange(len(values)) ** 2.0)).sum()), float(np.sqrt(np.square(values).sum()))]


def differing(first: Mapping[str, Print], second: Mapping[str, Print]) -> list[str]:
    """The names that both have, with other prints."""

    def agree(a: Print, b: Print) -> bool:
        pairs = zip(a["sums"], b["sums"], strict=True)
        is_alike = a["exact"] == b["exact"] and len(a["sums"]) == len(b["sums"])
        return is_alike and all(math.isclose(x[0], y[0], abs_tol=TOLERANCE * x[1] + 1e-6) for x, y in pairs)

    return [name for name in first if name in second and not agree(first[name], second[name])]
