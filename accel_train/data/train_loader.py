"""The micro-batches of each step, as a function of the step."""

import itertools
import logging
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch

from accel_train.base.batches import cloned, pinned
from accel_train.base.errors import UserError
from accel_train.base.seeding import derive_key, generators_kept, seed_generators
from accel_train.config.arithmetic import BatchSplit
from accel_train.config.schema import Config
from accel_train.data.batch_lists import BatchLists
from accel_train.data.fetching import fetch, make_batch, shortfall, warn_of_shortfall
from accel_train.data.sampling import Draw, Sampler, Source
from accel_train.data.splits import Splits, is_stream, length_of
from accel_train.data.streams import Cursor, StreamReader, can_shard
from accel_train.data.workers import load_in_order
from accel_train.task import Task, defines

log = logging.getLogger(__name__)
REPLAY_REPORTS, SECONDS_BETWEEN_LINES = 200, 3.0


class MicroBatch(NamedTuple):
    """The samples of one forward pass, on the host."""

    number: int
    """Its place in the global batch."""
    batch: Any
    samples: list[tuple[str, list[Any]]]
    """The sets and indices it came from, to name them when something goes wrong."""
    shortfall: int | None = None
    """How many samples the dataset gave, if too few."""

    @property
    def size(self) -> int:
        """The number of samples."""
        return sum(len(indices) for _, indices in self.samples)


@dataclass(frozen=True)
class LoadedStep:
    micro_batches: list[MicroBatch]
    cursors: dict[int, Cursor]
    replayed: float | None = None
    """In place of a step: how far a resume has read the stream again."""

    def pinned(self, gpu: int) -> "LoadedStep":
        with torch.cuda.device(gpu):  # a new thread starts on the first GPU, and would take memory there
            return replace(self, micro_batches=[m._replace(batch=pinned(m.batch)) for m in self.micro_batches])


class TrainLoader:
    """`steps(n)` yields, for each step from `n` on, the micro-batches of this process."""

    def __init__(self, task: Task, splits: Splits, config: Config, split: BatchSplit, rank: int, key: int) -> None:
        self.task, self.config, self.split, self.rank, self.key = task, config, split, rank, key
        self.stream = next((dataset for dataset in splits.train.values() if is_stream(dataset)), None)
        self.lanes = max(1, config.workers)
        self.shards = 1
        self.cursors: dict[int, Cursor] = {}
        self.epochs_set: dict[int, int] = {}
        self.epoch_length: int | None = None
        self.lists: BatchLists | None = None
        self._has_warned = False
        self._loaded: Iterator[LoadedStep] | None = None
        self._ahead: LoadedStep | Exception | None = None
        self._device: torch.device | None = None
        if splits.batch_sampler is not None:
            _refuse_beside_batch_sampler(splits, config, self.stream is not None)
            self.lists = BatchLists(splits.batch_sampler, derive_key(key, "batch sampler"))
            [(name, dataset)] = splits.train.items()
            self._source = Source(name, dataset, None, None, 0)
            return
        if self.stream is None:
            order_key = derive_key(key, "order")
            self.sampler = Sampler(splits.train, splits.sample_weights, config.data, config.data_seed, order_key)
            self.epoch_length = self.sampler.epoch_length
            return
        if len(splits.train) > 1 or splits.sample_weights is not None or config.data.weights:
            raise UserError("Mixtures and sample weights need datasets with indices. Mix streams inside one stream.")
        lengths = [length for length in (length_of(self.stream), config.data.subset) if length]
        self.epoch_length = min(lengths, default=None)
        if config.data.subset is None and can_shard(self.stream, split.processes * self.lanes):
            self.shards = split.processes * self.lanes

    def epoch_at(self, step: int) -> int:
        """The epoch in which this step begins; always 0 for a stream without a length."""
        if self.lists:
            return self.lists.epoch_of(step * self.split.micro_batches)
        return step * self.split.batch_size // self.epoch_length if self.epoch_length else 0

    def epochs_before(self, step: int, flag: str) -> Fraction:
        if self.lists:
            return self.lists.epochs_before(step * self.split.micro_batches)
        return step / self.steps_in(1, flag)

    def steps_in(self, epochs: float, flag: str) -> Fraction:
        exact = Fraction(str(epochs))  # 0.1 epochs of 320 samples are 32, not 32.000000000000004
        if self.lists:
            return self.lists.lists_in(exact) / self.split.micro_batches
        if self.epoch_length is None:
            raise UserError(f"{flag} needs the length of the data, and this stream has no __len__. Count in steps.")
        return exact * self.epoch_length / self.split.batch_size

    def steps(self, first_step: int, device: torch.device) -> Generator[list[MicroBatch], None, None]:
        pin = partial(LoadedStep.pinned, gpu=torch.cuda.current_device()) if device.type == "cuda" else None
        # A dataset may draw on the GPU. A worker cannot, and must not touch the device.
        self._device = None if self.config.workers else device
        loaded = load_in_order(partial(self._produce, first_step), self.config.workers, pin)
        try:
            while True:
                self._loaded, step = loaded, self._take(loaded)
                self.cursors |= step.cursors
                for micro in step.micro_batches:
                    if micro.shortfall is not None and not self._has_warned:
                        self._has_warned = True
                        warn_of_shortfall(micro.samples[0][0], micro.shortfall, micro.size)
                yield step.micro_batches
        finally:
            self._loaded = self._ahead = None
            loaded.close()

    def _take(self, loaded: Iterator[LoadedStep]) -> LoadedStep:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        step, last_line = ahead or next(loaded), None
        while step.replayed is not None:
            last_line = last_line or time.monotonic()
            if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info(f"Reading the stream up to where it stood: {step.replayed:.0%}")
            step = next(loaded)
        return step

    def load_ahead(self, step: int) -> None:
        """Load the step after this one now, while the device still works. Workers do that by themselves."""
        if self._loaded is None or self._ahead or not self._may_load_ahead(step):
            return
        with generators_kept(self._device):
            try:
                self._ahead = next(self._loaded)
            except Exception as error:  # raised when its step comes, so that this one is not lost
                self._ahead = error

    def _may_load_ahead(self, step: int) -> bool:
        if self._device is None or self._device.type == "cpu":
            return False
        # A dataset may read what the task changes in the rest of this step, and evaluation what set_epoch changes.
        if defines(self.task, "after_step") or defines(self.task, "state_dict"):
            return False
        return not self.epochs_set or self.epoch_at(step + 2) == self.epoch_at(step)

    def _produce(self, first_step: int, worker: int, workers: int) -> Iterator[LoadedStep]:
        steps = itertools.count(first_step + worker, workers)
        return self._indexed_steps(steps) if self.stream is None else self._streamed_steps(steps, first_step > 0)

    def _indexed_steps(self, steps: Iterator[int]) -> Iterator[LoadedStep]:
        for step in steps:
            yield LoadedStep([self.micro_batch(step, number) for number in self.split.micro_batches_of(self.rank)], {})

    def draws(self, step: int, number: int) -> list[Draw]:
        """Which samples make a micro-batch."""
        if self.lists:
            return [Draw(self._source, *self.lists.at(step * self.split.micro_batches + number))]
        return list(self.sampler.draws(self.split.first_position(step, number), self.split.micro_batch_size))

    def size_of_last(self, step: int) -> int:
        """The number of samples in this process's last micro-batch of the step."""
        if self.lists:
            return len(self.draws(step, self.split.micro_batches_of(self.rank)[-1])[0].indices)
        return self.split.micro_batch_size

    def micro_batch(self, step: int, number: int) -> MicroBatch:
        draws = self.draws(step, number)
        pieces: list[Any] = []
        for draw in draws:
            self.set_epoch(draw)
            # Each `__getitems__` starts from the same key, so that those which draw the batch's shape agree on it.
            is_shared = not pieces or not isinstance(pieces[-1], list)
            seed_generators(derive_key(self.key, "load", step, number, 0 if is_shared else len(pieces)), self._device)
            piece = fetch(self.task, draw.source.name, draw.source.dataset, draw.indices)
            if hasattr(draw.source.dataset, "set_epoch"):  # the next call may overwrite what these are views of
                piece = cloned(piece)
            pieces.append(piece)
        samples = [(draw.source.name, draw.indices) for draw in draws]
        may_be_short = any(hasattr(draw.source.dataset, "__getitems__") for draw in draws)
        given = shortfall(pieces, sum(len(draw.indices) for draw in draws)) if may_be_short else None
        return MicroBatch(number, make_batch(self.task, pieces), samples, given)

    def set_epoch(self, draw: Draw) -> None:
        dataset, epoch = draw.source.dataset, draw.epoch - draw.epoch % self.config.data.redraw_every
        if hasattr(dataset, "set_epoch") and self.epochs_set.get(id(dataset)) != epoch:
            seed_generators(derive_key(self.key, "epoch", epoch), self._device)
            dataset.set_epoch(epoch)
            self.epochs_set[id(dataset)] = epoch

    def _streamed_steps(self, steps: Iterator[int], is_resumed: bool) -> Iterator[LoadedStep]:
        assert self.stream is not None
        reader, size = None, self.split.micro_batch_size
        for step in steps:
            lane = step % self.lanes if self.shards > 1 else 0
            if reader is None:
                shard = self.rank * self.lanes + lane if self.shards > 1 else 0
                dataset = self.stream.shard(self.shards, shard) if self.shards > 1 else self.stream
                key, data = derive_key(self.key, "stream", shard), self.config.data
                reader = StreamReader(
                    dataset, key, size, self.cursors.get(lane, (0, 0)), data.subset, data.redraw_every, self._device
                )
            micro_batches = []
            for own, number in enumerate(self.split.micro_batches_of(self.rank)):
                position = self.split.first_position(step, number)
                if self.shards > 1:
                    position = (step // self.lanes * self.split.accumulation + own) * size
                if is_resumed:  # each worker reports equally often, so they stay in turn
                    is_resumed = False
                    yield from (LoadedStep([], {}, share) for share in reader.replay(position, REPLAY_REPORTS))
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


def _refuse_beside_batch_sampler(splits: Splits, config: Config, is_streamed: bool) -> None:
    others = {
        "a stream, which has no indices": is_streamed,
        "several training sets (join them in a ConcatDataset)": len(splits.train) > 1,
        "Data.sample_weights": splits.sample_weights is not None,
        "--data.weights": config.data.weights,
        "--data.subset": config.data.subset,
    }
    for what, is_given in others.items():
        if is_given:
            raise UserError(f"Data.batch_sampler alone chooses the samples, so it cannot go with {what}.")
