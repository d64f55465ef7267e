"""Fingerprints of `Data.info` and of a few samples, which processes and resumes compare.

Whole numbers, shapes and names must match exactly. Floats and pixels may round differently on another machine.
"""

import dataclasses
import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.base.batches import leaves_of
from accel_train.base.fingerprints import PRIVATE_GENERATOR, fingerprints
from accel_train.base.seeding import generators_kept, seed_generators
from accel_train.data.fetching import fetch
from accel_train.data.permutation import permute
from accel_train.data.splits import Splits, is_stream, redrawn_in
from accel_train.data.train_loader import TrainLoader
from accel_train.data.workers import load_in_order
from accel_train.storage.records import Fingerprint

SAMPLES, MOST_SUMS, MOST_VALUES = 4, 32, 2**16
MOST_READS, SECONDS_TO_READ_AGAIN = 50, 3.0


def take_fingerprints(data: Splits, loader: TrainLoader, device: torch.device) -> dict[str, Fingerprint]:
    """By what they are of, in words. Streams, and sets that are redrawn each epoch, have none."""
    of_info = {f"Data.info[{key!r}]": _fingerprint_of([value]) for key, value in data.info.items()}
    # With workers, in one: a dataset may open a file at its first read, which forked workers must not share.
    workers = min(1, loader.config.workers)

    def read(*_: int) -> Iterator[dict[str, Fingerprint]]:
        yield dict(_of_sets(data, loader, None if workers else device))

    with generators_kept(device), closing(load_in_order(read, workers)) as results:
        return of_info | next(results)


def sets_that_vary(data: Splits, loader: TrainLoader, device: torch.device) -> set[str]:
    """The names of the fingerprints that differ from read to read, though the global generators are seeded.

    All reads are in one process, since each fork would start a private generator from the same state.
    """
    workers, sets = min(1, loader.config.workers), data.train | data.val | data.test

    def generators() -> dict[tuple[str, str], Any]:
        states = ((name, fingerprints(set=dataset)) for name, dataset in sets.items())
        return {(name, path): own[path] for name, own in states for path in own if path.endswith(PRIVATE_GENERATOR)}

    def read(*place: int) -> Iterator[set[str]]:
        before, deadline = generators(), time.monotonic() + SECONDS_TO_READ_AGAIN
        first = dict(_of_sets(data, loader, None if workers else device))
        found = {f"the samples of the {key[0]} set" for key, state in generators().items() if before.get(key) != state}
        for _ in range(MOST_READS):  # an augmentation may be rare
            found |= {
                name for name, own in _of_sets(data, loader, None if workers else device) if own != first.get(name)
            }
            if time.monotonic() > deadline:
                break
        yield found

    with generators_kept(device), closing(load_in_order(read, workers)) as results:
        return next(results)


def _of_sets(data: Splits, loader: TrainLoader, device: torch.device | None) -> Iterator[tuple[str, Fingerprint]]:
    for name, dataset in (data.train | data.val | data.test).items():
        if is_stream(dataset) or redrawn_in(dataset):
            continue
        try:
            if loader.lists and name in data.train:
                indices = loader.lists.of_epoch(0)[0][:SAMPLES]
            else:
                indices = permute(np.arange(min(SAMPLES, len(dataset))), len(dataset), key=0).tolist()
            seed_generators(0, device)
            found = _fingerprint_of(fetch(loader.task, name, dataset, indices))
        except Exception:  # a bad sample is named when its turn comes
            continue
        yield f"the samples of the {name} set", found


def _fingerprint_of(value: Any) -> Fingerprint:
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
    return [_in_order(item) for item in value] if type(value) in (list, tuple) else _compared_fields(value)


def _compared_fields(value: Any) -> Any:
    """A dataclass as the list of its fields, without those that have `metadata={"fingerprint": False}`."""
    if not dataclasses.is_dataclass(value) or isinstance(value, Mapping):
        return value
    names = [field.name for field in dataclasses.fields(value) if field.metadata.get("fingerprint", True)]
    return [_compared_fields(getattr(value, name)) for name in names]


def _sums(values: Any) -> list[float]:
    """A sum that depends on each value's place, and the size against which its rounding counts."""
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0).clip(-1e30, 1e30)
    return [float((values * np.cos(np.arange(len(values)) ** 2.0)).sum()), float(np.sqrt(np.square(values).sum()))]
