"""Look for held-out samples in the training set."""

import hashlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from accel_train.base.batches import leaves_of, to_device
from accel_train.base.seeding import seed_generators
from accel_train.commands.check.findings import Finding
from accel_train.context import Run
from accel_train.data.fetching import fetch
from accel_train.data.permutation import permute
from accel_train.data.splits import is_stream

SECONDS_PER_SET = 2.0
MOST_SAMPLES = 200_000


def judge_overlap(run: Run) -> Finding:
    held_out, fix = (
        run.data.val | run.data.test,
        "Split once, without overlap; by scene or clip where samples are alike.",
    )
    if not held_out:
        return Finding("unknown", "overlap", "the task has no validation set.")
    for (name, dataset), train in itertools.product(held_out.items(), run.data.train.values()):
        (base, indices), (train_base, train_indices) = _unwrapped(dataset), _unwrapped(train)
        if base is train_base and (indices is None or train_indices is None or set(indices) & set(train_indices)):
            return Finding("FAULT", "overlap", f"the {name} set shares samples with the training set.", fix)
    train_prints = Counter(mark for name, data in run.data.train.items() for mark in _fingerprints(run, name, data))
    for name, dataset in held_out.items():
        # What repeats within a set (a blank image, data drawn on the fly) says nothing about the split.
        own = Counter(_fingerprints(run, name, dataset))
        if shared := sum(count == 1 and train_prints[mark] == 1 for mark, count in own.items()):
            return Finding(
                "FAULT",
                "overlap",
                f"{shared} of {own.total()} samples of the {name} set are in the training set too.",
                fix,
            )
    return Finding("ok", "overlap", f"no held-out sample is among {train_prints.total():,} training samples.")


def _unwrapped(dataset: Any) -> tuple[Any, list[int] | None]:
    if not isinstance(dataset, Subset):
        return dataset, None
    base, inner = _unwrapped(dataset.dataset)
    return base, [int(index) if inner is None else inner[index] for index in dataset.indices]


def _fingerprints(run: Run, name: str, dataset: Any) -> Iterator[bytes]:
    """Of as many samples as time allows."""
    samples: Iterator[Any]
    if is_stream(dataset):
        samples = itertools.islice(dataset, MOST_SAMPLES)
    elif run.loader.lists and name in run.data.train:  # its indices need not be numbers
        listed = {repr(index): index for indices in run.loader.lists.of_epoch(0) for index in indices}
        samples = (fetch(run.task, name, dataset, [index]) for index in listed.values())
    else:
        order = permute(np.arange(min(len(dataset), MOST_SAMPLES)), len(dataset), key=0).tolist()
        samples = (fetch(run.task, name, dataset, [index]) for index in order)
    deadline = time.monotonic() + SECONDS_PER_SET
    seed_generators(0)
    for sample in samples:
        yield hashlib.blake2b(_content(sample), digest_size=16).digest()
        if time.monotonic() > deadline:
            return
        seed_generators(0)  # so that a sample in both sets gets the same augmentation in both


def _content(sample: Any) -> bytes:
    """Names, indices and labels are left out where there are arrays to go by."""
    leaves = leaves_of(to_device(sample, torch.device("cpu")))
    if arrays := [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel() > 1]:
        return b"".join(array.detach().double().numpy().tobytes() for array in arrays)
    return repr([leaf.tolist() if isinstance(leaf, Tensor) else leaf for leaf in leaves]).encode()
