"""The micro-batches of each step, as a function of the step."""

import itertools
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from accel_train.base.batches import cloned, pinned
from accel_train.base.errors import UserError
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.config.arithmetic import BatchSplit
from accel_train.config.schema import Config
from accel_train.data.fetching import fetch, make_batch
from accel_train.data.sampling import Draw, Sampler
from accel_train.data.splits import Splits, is_stream, length_of
from accel_train.data.streams import Cursor, StreamReader, can_shard
from accel_train.data.workers import load_in_order
from accel_train.task import Task

log = logging.getLogger(__name__)


class MicroBatch(NamedTuple):
    number: int
    """Its place in the global batch."""
    batch: Any
    samples: list[tuple[str, list[int]]]
    """The sets and indices it came from, to name them when something goes wrong."""


@dataclass(frozen=True)
class LoadedStep:
    micro_batches: list[MicroBatch]
    cursors: dict[int, Cursor]

    def pinned(self, gpu: int) -> "LoadedStep":
        with torch.cuda.device(gpu):  # a new thread starts on the first GPU, and would take memory there
            return LoadedStep([micro._replace(batch=pinned(micro.batch)) for micro in self.micro_batches], self.cursors)


class TrainLoader:
    """`steps(n)` yields, for each step from `n` on, the micro-batches of this process."""

    def __init__(self, task: Task, splits: Splits, config: Config, split: BatchSplit, rank: int, key: int) -> None:
        self.task, self.config, self.split, self.rank, self.key = task, config, split, rank, key
        self.stream = next((dataset for dataset in splits.train.values() if is_stream(dataset)), None)
        self.lanes = max(1, config.workers)
        self.shards = 1
        self.cursors: dict[int, Cursor] = {}
        self.epochs_set: dict[int, int] = {}
        self.epoch_length: int | None
        if self.stream is None:
            order_key = derive_key(key, "order")
            self.sampler = Sampler(splits.train, splits.sample_weights, config.data, config.seed, order_key)
            self.epoch_length = self.sampler.epoch_length
            return
        if len(splits.train) > 1 or splits.sample_weights is not None or config.data.weights:
            raise UserError("Mixtures and sample weights need datasets with indices. Mix streams inside one stream.")
        lengths = [length for length in (length_of(self.stream), config.data.subset) if length]
        self.epoch_length = min(lengths, default=None)
        if config.data.subset is None and can_shard(self.stream, split.processes * self.lanes):
            self.shards = split.processes * self.lanes

    def steps(self, first_step: int, device: torch.device) -> Generator[list[MicroBatch], None, None]:
        pin = partial(LoadedStep.pinned, gpu=torch.cuda.current_device()) if device.type == "cuda" else None
        loaded = load_in_order(partial(self._produce, first_step), self.config.workers, pin)
        try:
            for step in loaded:
                self.cursors |= step.cursors
                yield step.micro_batches
        finally:
            loaded.close()

    def _produce(self, first_step: int, worker: int, workers: int) -> Iterator[LoadedStep]:
        steps = itertools.count(first_step + worker, workers)
        return self._indexed_steps(steps) if self.stream is None else self._streamed_steps(steps)

    def _indexed_steps(self, steps: Iterator[int]) -> Iterator[LoadedStep]:
        for step in steps:
            yield LoadedStep([self.micro_batch(step, number) for number in self.split.micro_batches_of(self.rank)], {})

    def micro_batch(self, step: int, number: int) -> MicroBatch:
        draws = list(self.sampler.draws(self.split.first_position(step, number), self.split.micro_batch_size))
        pieces: list[Any] = []
        for draw in draws:
            self.set_epoch(draw)
            # Each `__getitems__` starts from the same key, so that those which draw the batch's shape agree on it.
            is_shared = not pieces or not isinstance(pieces[-1], list)
            seed_generators(derive_key(self.key, "load", step, number, 0 if is_shared else len(pieces)))
            piece = fetch(self.task, draw.source.name, draw.source.dataset, draw.indices)
            if hasattr(draw.source.dataset, "set_epoch"):  # the next call may overwrite what these are views of
                piece = cloned(piece)
            pieces.append(piece)
        return MicroBatch(number, make_batch(self.task, pieces), [(draw.source.name, draw.indices) for draw in draws])

    def set_epoch(self, draw: Draw) -> None:
        dataset, epoch = draw.source.dataset, draw.epoch - draw.epoch % self.config.data.redraw_every
        if hasattr(dataset, "set_epoch") and self.epochs_set.get(id(dataset)) != epoch:
            seed_generators(derive_key(self.key, "epoch", epoch))
            dataset.set_epoch(epoch)
            self.epochs_set[id(dataset)] = epoch

    def _streamed_steps(self, steps: Iterator[int]) -> Iterator[LoadedStep]:
        assert self.stream is not None
        reader, size = None, self.split.micro_batch_size
        for step in steps:
            lane = step % self.lanes if self.shards > 1 else 0
            if reader is None:
                shard = self.rank * self.lanes + lane if self.shards > 1 else 0
                dataset = self.stream.shard(self.shards, shard) if self.shards > 1 else self.stream
                key, data = derive_key(self.key, "stream", shard), self.config.data
                reader = StreamReader(
                    dataset, key, size, self.cursors.get(lane, (0, 0)), data.subset, data.redraw_every
                )
            micro_batches = []
            for own, number in enumerate(self.split.micro_batches_of(self.rank)):
                position = self.split.first_position(step, number)
                if self.shards > 1:
                    position = (step // self.lanes * self.split.accumulation + own) * size
                batch = self.task.collate_samples(reader.take(position))
                micro_batches.append(MicroBatch(number, batch, [("stream", list(range(position, position + size)))]))
            yield LoadedStep(micro_batches, {lane: reader.cursor})

    def state_dict(self) -> dict[str, Any]:
        return {"layout": self._layout(), "cursors": dict(self.cursors)}

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        if state["layout"] == self._layout():
            self.cursors = dict(state["cursors"])
        elif self.stream is not None:
            log.warning("The stream is split differently than before, so it starts a new pass here.")
            number = 1 + max((number for number, _ in state["cursors"].values()), default=0)
            self.cursors = {0: (number, step * self.split.batch_size)}
            if self.shards > 1:
                per_step = self.split.batch_size // self.split.processes
                self.cursors = {
                    s % self.lanes: (number, s // self.lanes * per_step) for s in range(step, step + self.lanes)
                }

    def _layout(self) -> list[int]:
        """All that the positions in a stream depend on."""
        return [self.split.batch_size, *([self.split.processes, self.lanes] if self.shards > 1 else [])]
