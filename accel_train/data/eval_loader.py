"""The batches of an evaluation set: the same ones, with the same noise, on any number of processes."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from accel_train.base.seeding import derive_key, seed_generators
from accel_train.data.fetching import fetch, make_batch, may_drop_samples, shortfall
from accel_train.data.permutation import permute
from accel_train.data.splits import is_stream
from accel_train.data.workers import load_in_order
from accel_train.task import Task, method_of


class EvalBatch(NamedTuple):
    number: int
    batch: Any
    indices: list[int]
    shortfall: int | None = None
    """How many samples the dataset gave, if too few."""

    @property
    def size(self) -> int:
        return len(self.indices) if self.shortfall is None else self.shortfall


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
    splits_itself: bool = False

    def of_process(self, rank: int, processes: int) -> Generator[EvalBatch, None, None]:
        return load_in_order(partial(self.produce, rank, processes, self.device), workers=0)

    def produce(
        self, rank: int, processes: int, device: torch.device | None, worker: int, workers: int
    ) -> Iterator[EvalBatch]:
        if self.splits_itself:
            return self._own_part(rank * workers + worker, processes * workers, device)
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
            given = shortfall(pieces, len(indices)) if may_drop_samples(self.dataset) else None
            yield EvalBatch(number, make_batch(self.task, pieces) if given != 0 else None, indices, given)

    def _own_part(self, reader: int, readers: int, device: torch.device | None) -> Iterator[EvalBatch]:
        """All that this reader's copy of the stream gives. The readers' batches are numbered in turn."""
        limit = self.limit and len(range(reader, self.limit, readers))
        seed_generators(derive_key(self.seed, "eval load", self.name), device)
        stream = itertools.islice(self.dataset, limit)
        for number in itertools.count(reader, readers):
            seed_generators(derive_key(self.seed, "eval load", self.name, number), device)
            if not (samples := list(itertools.islice(stream, self.batch_size))):
                return
            yield self._collated(number, samples)

    def _collated(self, number: int, samples: list[Any]) -> EvalBatch:
        indices = range(number * self.batch_size, number * self.batch_size + len(samples))
        return EvalBatch(number, method_of(self.task, "collate_samples")(samples), list(indices))

    def _streamed(self, numbers: Iterator[int], device: torch.device | None) -> Iterator[EvalBatch]:
        seed_generators(derive_key(self.seed, "eval load", self.name), device)
        stream, wanted = itertools.islice(self.dataset, self.limit), next(numbers)
        for number in itertools.count():
            seed_generators(derive_key(self.seed, "eval load", self.name, number), device)
            samples = list(itertools.islice(stream, self.batch_size))
            if not samples:
                return
            if number == wanted:
                wanted = next(numbers)
                yield self._collated(number, samples)
