"""Training sets that the task changes between steps, like a curriculum or a replay buffer."""

import logging
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.fingerprints import MAX_DEPTH, MAX_ITEMS, PRIVATE_GENERATOR, fingerprints
from accel_train.base.hazards import Hazard, refuse
from accel_train.base.refused_pairs import RefusedPair
from accel_train.base.torch_private import write_count
from accel_train.data.contents import are_alike, fingerprint_of_batch
from accel_train.data.splits import Splits
from accel_train.data.train_loader import MicroBatch, TrainLoader
from accel_train.runtime.threads import using_threads
from accel_train.task import Task

log = logging.getLogger(__name__)
MOST_VALUES, COMPARED_EVERY = 2**16, 64


class ChangingData:
    """Workers hold the sets as they were at the start. Once those are others here, loading goes on without them.

    A change in an attribute shows at once. One that lies elsewhere, as in a global, shows in the next comparison.
    """

    def __init__(self, loader: TrainLoader, data: Splits, rules: int) -> None:
        self._loader, self._sets, self._rules = loader, data.train, rules
        self._weights, self._marks_of_weights = data.sample_weights, list(_marks_of("", data.sample_weights, 0))
        self._lengths = self._current_lengths()
        self._has_workers = loader.config.workers > 0
        self._steps = 0
        self._marks: dict[str, Any] = {}

    def _current_lengths(self) -> dict[str, int]:
        is_sampled = self._loader.stream is None and self._loader.lists is None
        return {name: len(dataset) for name, dataset in self._sets.items()} if is_sampled else {}

    def _current_marks(self) -> dict[str, Any]:
        return {path: mark for name, dataset in self._sets.items() for path, mark in _marks_of(name, dataset, 0)}

    def accept_changes(self) -> None:
        """Those that the workers have too, or that were ours: `set_epoch`, or a cache that reading fills."""
        self._marks = self._current_marks() if self._has_workers else {}

    def are_workers_outdated(self) -> bool:
        """Before a step is loaded. If so, they count as ended."""
        if (lengths := self._current_lengths()) != self._lengths:
            hazard = Hazard(
                "data",
                f"The task has changed the length of its training data from {self._lengths} to {lengths}, and "
                "samples are drawn by the first one.",
                "Keep the length at the most that it will hold, and take each index modulo what is filled.",
            )
            refuse(self._rules, hazard)
        if self._weights is not None and list(_marks_of("", self._weights, 0)) != self._marks_of_weights:
            text = "The task has changed Data.sample_weights, and samples are drawn by the first ones."
            refuse(self._rules, Hazard("data", text, "Draw by the current weights in the set's __getitems__."))
        if not (self._has_workers and self._steps) or (marks := self._current_marks()) == self._marks:
            return False
        changed = shortlist([path for path in marks | self._marks if marks.get(path) != self._marks.get(path)], 3)
        if self._loader.stream is not None:
            raise RefusedPair("changing stream in workers", changed)
        log.info(f"The task has changed {changed}, of which workers hold old copies. Loading goes on without them.")
        self._has_workers = False
        return True

    def find_stale_samples(self, step: int, loaded: list[MicroBatch]) -> UserError | None:
        """Now and then, load a micro-batch here too. If the workers' differs, all are replaced by those from here."""
        self._steps += 1
        is_due = self._steps % COMPARED_EVERY == 0 or self._steps.bit_count() == 1
        if not (self._has_workers and is_due) or self._loader.stream is not None:
            return None
        first, again = (self._load_here(step, loaded[0].number) for _ in range(2))
        has_own_generator = any(path.endswith(PRIVATE_GENERATOR) for path in fingerprints(**self._sets))
        if has_own_generator or _differ(first, again) or not _differ(first, loaded[0]):
            return None
        loaded[:] = [self._load_here(step, micro.number) for micro in loaded]
        return UserError(
            f"In step {step + 1}, the workers gave other samples than the training set gives here: they hold copies "
            f"from the start, which miss what the task has changed since. Up to {min(self._steps, COMPARED_EVERY)} "
            "steps may have trained on those. Use --workers 0."
        )

    def _load_here(self, step: int, number: int) -> MicroBatch:
        with using_threads(1):
            return self._loader.micro_batch(step, number)


def _differ(first: MicroBatch, second: MicroBatch) -> bool:
    return not are_alike(fingerprint_of_batch(first.batch), fingerprint_of_batch(second.batch))


def _marks_of(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Quick to take, and only comparable within one process."""
    if isinstance(value, Tensor):
        yield path, (id(value), 0 if value.is_inference() else write_count(value))
    elif isinstance(value, np.ndarray):
        is_read = not (isinstance(value, np.memmap) or value.dtype.hasobject) and value.flags.forc
        some = value.ravel("K")[:: 1 + value.size // MOST_VALUES].tobytes() if is_read else b""
        yield path, (id(value), zlib.crc32(some))
    elif isinstance(value, bool | int | float | str | np.generic | None):
        yield path, repr(value)
    elif isinstance(value, nn.Module):  # one that the dataset itself holds, and may run
        yield path, [write_count(parameter) for parameter in value.parameters()]
    elif depth < MAX_DEPTH and not callable(value):
        if isinstance(value, list | tuple | deque | set | dict):
            members = value.values() if isinstance(value, dict) else value
            yield path, (len(value), hash(tuple(map(id, islice(members, MOST_VALUES)))))
            inner = dict(enumerate(members)) if len(value) <= 16 else {}
        else:
            inner = dict(islice(getattr(value, "__dict__", {}).items(), MAX_ITEMS))
        for name, member in inner.items():
            if not (isinstance(value, Task) and isinstance(member, nn.Module)):
                yield from _marks_of(f"{path}.{name}", member, depth + 1)
