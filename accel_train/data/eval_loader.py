"""The batches of an evaluation set: the same ones, with the same noise, on any number of processes."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from accel_train.base.seeding import derive_key, seed_generators
from accel_train.data.fetching import fetch, make_batch
from accel_train.data.permutation import permute
from accel_train.data.splits import is_stream
from accel_train.data.workers import load_in_order
from accel_train.task import Task


class EvalBatch(NamedTuple):
    number: int
    batch: Any
    indices: list[int]


@dataclass(frozen=True)
class EvalBatches:
    """Nothing is padded or dropped: the last batch may be short, and a process may get none."""

    task: Task
    name: str
    dataset: Any
    batch_size: int
    limit: int | None
    seed: int

    def of_process(self, rank: int, processes: int, workers: int = 0) -> Generator[EvalBatch, None, None]:
        return load_in_order(partial(self._produce, rank, processes), workers)

    def _produce(self, rank: int, processes: int, worker: int, workers: int) -> Iterator[EvalBatch]:
        first, stride = rank + worker * processes, processes * workers
        return self._streamed(first, stride) if is_stream(self.dataset) else self._indexed(first, stride)

    def _indexed(self, first: int, stride: int) -> Iterator[EvalBatch]:
        length = len(self.dataset)
        chosen: Any = range(length)
        if self.limit is not None and self.limit < length:
            # At random, since sets are often sorted by class or scene; and the same for every seed.
            chosen = np.sort(permute(np.arange(self.limit), length, derive_key("eval subset"))).tolist()
        for number in range(first, -(-len(chosen) // self.batch_size), stride):
            indices = list(chosen[number * self.batch_size : (number + 1) * self.batch_size])
            seed_generators(derive_key(self.seed, "eval load", self.name, number))
            yield EvalBatch(
                number, make_batch(self.task, [fetch(self.task, self.name, self.dataset, indices)]), indices
            )

    def _streamed(self, first: int, stride: int) -> Iterator[EvalBatch]:
        seed_generators(derive_key(self.seed, "eval load", self.name))
        stream = itertools.islice(self.dataset, self.limit)
        for number in itertools.count():
            seed_generators(derive_key(self.seed, "eval load", self.name, number))
            samples = list(itertools.islice(stream, self.batch_size))
            if not samples:
                return
            if number % stride == first:
                start = number * self.batch_size
                yield EvalBatch(number, self.task.collate_samples(samples), list(range(start, start + len(samples))))
