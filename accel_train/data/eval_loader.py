"""The batches of an evaluation set: the same ones, with the same noise, on any number of processes."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from accel_train.base.seeding import derive_key, seed_generators
from accel_train.data.fetching import fetch, make_batch, shortfall
from accel_train.data.permutation import permute
from accel_train.data.splits import is_stream
from accel_train.data.workers import load_in_order
from accel_train.task import Task


class EvalBatch(NamedTuple):
    number: int
    batch: Any
    indices: list[int]
    shortfall: int | None = None
    """How many samples the dataset gave, if too few."""


@dataclass(frozen=True)
class EvalBatches:
    """Nothing is padded or dropped: the last batch may be short, and a process may get none."""

    task: Task
    name: str
    dataset: Any
    batch_size: int
    limit: int | None
    seed: int
    device: torch.device
    group_size: int = 1
    """So many batches in a row go to the same process, since `batch_losses` takes them together."""

    def of_process(self, rank: int, processes: int, workers: int = 0) -> Generator[EvalBatch, None, None]:
        return load_in_order(partial(self._produce, rank, processes, None if workers else self.device), workers)

    def _produce(
        self, rank: int, processes: int, device: torch.device | None, worker: int, workers: int
    ) -> Iterator[EvalBatch]:
        of_process = (number for number in itertools.count() if number // self.group_size % processes == rank)
        numbers = itertools.islice(of_process, worker, None, workers)
        return self._streamed(numbers, device) if is_stream(self.dataset) else self._indexed(numbers, device)

    def _indexed(self, numbers: Iterator[int], device: torch.device | None) -> Iterator[EvalBatch]:
        length = len(self.dataset)
        chosen: Any = range(length)
        if self.limit is not None and self.limit < length:
            # At random, since sets are often sorted by class or scene; and the same for every seed.
            chosen = np.sort(permute(np.arange(self.limit), length, derive_key("eval subset"))).tolist()
        for number in itertools.takewhile(lambda number: number * self.batch_size < len(chosen), numbers):
            indices = list(chosen[number * self.batch_size : (number + 1) * self.batch_size])
            seed_generators(derive_key(self.seed, "eval load", self.name, number), device)
            pieces = [fetch(self.task, self.name, self.dataset, indices)]
            given = shortfall(pieces, len(indices)) if hasattr(self.dataset, "__getitems__") else None
            yield EvalBatch(number, make_batch(self.task, pieces), indices, given)

    def _streamed(self, numbers: Iterator[int], device: torch.device | None) -> Iterator[EvalBatch]:
        seed_generators(derive_key(self.seed, "eval load", self.name), device)
        stream, wanted = itertools.islice(self.dataset, self.limit), next(numbers)
        for number in itertools.count():
            seed_generators(derive_key(self.seed, "eval load", self.name, number), device)
            samples = list(itertools.islice(stream, self.batch_size))
            if not samples:
                return
            if number == wanted:
                start, wanted = number * self.batch_size, next(numbers)
                yield EvalBatch(number, self.task.collate_samples(samples), list(range(start, start + len(samples))))
