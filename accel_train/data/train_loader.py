"""The micro-batches of each step, as a function of the step."""

import itertools
import logging
import math
import time
from collections.abc import Generator, Iterator
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch

from accel_train.base.batches import cloned, pinned
from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import FIRST_RULES, Hazard, refuse
from accel_train.base.refused_pairs import RefusedPair, refuse_pairs
from accel_train.base.seeding import derive_key, generators_kept, seed_generators
from accel_train.base.torch_private import tell_worker_info
from accel_train.config.arithmetic import BatchSplit
from accel_train.config.schema import Config
from accel_train.data.batch_lists import BatchLists
from accel_train.data.fetching import fetch, make_batch, may_drop_samples, shortfall
from accel_train.data.sampling import Draw, Sampler, Source
from accel_train.data.splits import Splits, is_stream, length_of, redrawn_in
from accel_train.data.streams import Bookmark, Cursor, StreamReader, can_shard
from accel_train.data.workers import load_in_order
from accel_train.task import Task, defines, method_of

log = logging.getLogger(__name__)
REPLAY_REPORTS, SECONDS_BETWEEN_LINES = 200, 3.0


class MicroBatch(NamedTuple):
    """The samples of one forward pass, on the host."""

    number: int
    """Its place in the global batch."""
    batch: Any
    samples: list[tuple[str, list[Any]]]
    """The sets and indices it came from, to name them when something goes wrong."""
    size: int = 0
    """The number of samples. The dataset may have given fewer than were asked for."""


class LoadedStep(NamedTuple):
    micro_batches: list[MicroBatch]
    places: dict[int, tuple[Cursor, Bookmark | None]]
    """In a stream, after this step, by the number of its reader."""
    replayed: float | None = None
    """In place of a step: how far a resume has read the stream again."""

    def pinned(self, gpu: int) -> "LoadedStep":
        with torch.cuda.device(gpu):  # a new thread starts on the first GPU, and would take memory there
            return self._replace(micro_batches=[m._replace(batch=pinned(m.batch)) for m in self.micro_batches])


class TrainLoader:
    """`steps(n)` yields, for each step from `n` on, the micro-batches of this process."""

    def __init__(
        self, task: Task, splits: Splits, config: Config, split: BatchSplit, rank: int, key: int, rules: int
    ) -> None:
        self.task, self.config, self.split, self.rank, self.key = task, config, split, rank, key
        self.stream = next((dataset for dataset in splits.train.values() if is_stream(dataset)), None)
        self.lanes = max(1, config.workers)
        self.shards = 1
        self.cursors: dict[int, Cursor] = {}
        self._bookmarks: dict[int, Bookmark | None] = {}
        self._unread_places: dict[int, tuple[Cursor, Bookmark | None]] = {}
        self.splits_itself = splits.splits_itself and self.stream is not None
        self.epochs_set: dict[int, int] = {}
        self.epoch_length: int | None = None
        self.lists: BatchLists | None = None
        self._rules = rules
        self._redrawn = {id(dataset): _redrawn_in_training(dataset, rules) for dataset in splits.train.values()}
        self._redrawn_and_held_out = _also_held_out(splits) if rules > FIRST_RULES else []
        self.may_be_short = rules > FIRST_RULES and any(map(may_drop_samples, splits.train.values()))
        """Whether a micro-batch may hold fewer samples than were asked for."""
        self._loaded: Generator[LoadedStep, None, None] | None = None
        self._ahead: LoadedStep | Exception | None = None
        self._device: torch.device | None = None
        self._may_load_ahead = False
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
            raise RefusedPair("stream in a mixture")
        lengths = [length for length in (length_of(self.stream), config.data.subset) if length]
        self.epoch_length = min(lengths, default=None)
        if self.splits_itself or (config.data.subset is None and can_shard(self.stream, split.processes * self.lanes)):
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
        self.start(first_step, device, self.config.workers)
        try:
            while True:
                step = self._take()
                self._unread_places = step.places
                yield step.micro_batches
        finally:
            self._stop()

    def start(self, first_step: int, device: torch.device, workers: int) -> None:
        """From here on, `steps` loads from this step, and with so many workers."""
        self._stop()
        pin = partial(LoadedStep.pinned, gpu=torch.cuda.current_device()) if device.type == "cuda" else None
        # A dataset may draw on the GPU. A worker cannot, and must not touch the device.
        self._device = None if workers else device
        # A dataset may read what the task changes around a step.
        changes_state = any(defines(self.task, method) for method in ("before_step", "after_step", "state_dict"))
        self._may_load_ahead = device.type != "cpu" and not workers and not changes_state
        self._loaded = load_in_order(partial(self._produce, first_step), workers, pin)

    def _stop(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
        self._loaded = self._ahead = None

    def count_as_read(self) -> None:
        """The step that `steps` gave last will be taken, so a checkpoint's place in the stream lies behind it."""
        for lane, (cursor, bookmark) in self._unread_places.items():
            self.cursors[lane], self._bookmarks[lane] = cursor, bookmark

    def _take(self) -> LoadedStep:
        loaded, ahead, self._ahead = self._loaded, self._ahead, None
        assert loaded is not None
        if isinstance(ahead, Exception):
            raise ahead
        step, last_line = ahead or next(loaded), None
        while step.replayed is not None:
            last_line = last_line or time.monotonic()
            if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info(f"Reading the stream up to its position: {step.replayed:.0%}")
            step = next(loaded)
        return step

    def load_ahead(self, step: int) -> None:
        """Load this step now, while the device works on the one before. Workers do that by themselves."""
        if not self._may_load_ahead or self._loaded is None or self._ahead:
            return
        if self.epochs_set and self.epoch_at(step + 1) != self.epoch_at(step - 1):  # evaluation may see set_epoch
            return
        with generators_kept(self._device):
            try:
                self._ahead = next(self._loaded)
            except Exception as error:  # raised when its step comes, so that this one is not lost
                self._ahead = error

    def _produce(self, first_step: int, worker: int, workers: int) -> Iterator[LoadedStep]:
        steps = itertools.count(first_step + worker, workers)
        return self._indexed_steps(steps) if self.stream is None else self._streamed_steps(steps, first_step > 0)

    def _indexed_steps(self, steps: Iterator[int]) -> Iterator[LoadedStep]:
        numbers = self.split.micro_batches_of(self.rank)
        for step in steps:
            yield LoadedStep([self.micro_batch(step, number) for number in numbers], {})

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
        pieces: list[Any] = []
        samples, asked = [], 0
        for draw in self.draws(step, number):
            source, is_redrawn = draw.source, self._redrawn[id(draw.source.dataset)]
            if is_redrawn:
                self.set_epoch(draw)
            # Each `__getitems__` starts from the same key, so that those which draw the batch's shape agree on it.
            is_shared = not pieces or not isinstance(pieces[-1], list)
            seed_generators(derive_key(self.key, "load", step, number, 0 if is_shared else len(pieces)), self._device)
            piece = fetch(self.task, source.name, source.dataset, draw.indices)
            pieces.append(cloned(piece) if is_redrawn else piece)  # the next call may overwrite what it is a view of
            samples.append((source.name, draw.indices))
            asked += len(draw.indices)
        given = shortfall(pieces, asked) if self.may_be_short else None
        if given == 0:
            raise UserError(
                f"__getitems__ of the {samples[0][0]} set gave none of the samples {shortlist(samples[0][1])}."
            )
        return MicroBatch(number, make_batch(self.task, pieces), samples, given or asked)

    def set_epoch(self, draw: Draw) -> None:
        dataset, epoch = draw.source.dataset, draw.epoch - draw.epoch % self.config.data.redraw_every
        if self._redrawn[id(dataset)] and self.epochs_set.get(id(dataset)) != epoch:
            seed_generators(derive_key(self.key, "epoch", epoch), self._device)
            for inner in self._redrawn[id(dataset)]:
                inner.set_epoch(epoch)
            self.epochs_set[id(dataset)] = epoch

    def rewind_held_out(self) -> None:
        """Evaluation sees a set that it shares with training as in epoch 0, so that its scores compare."""
        if self._redrawn_and_held_out:
            with generators_kept(self._device):
                seed_generators(derive_key(self.key, "epoch", 0), self._device)
                for inner in self._redrawn_and_held_out:
                    inner.set_epoch(0)
            self.epochs_set = dict.fromkeys(self.epochs_set, -1)

    def _streamed_steps(self, steps: Iterator[int], is_resumed: bool) -> Iterator[LoadedStep]:
        assert self.stream is not None
        reader, size = None, self.split.micro_batch_size
        for step in steps:
            lane = step % self.lanes if self.shards > 1 else 0
            reader = reader or self._reader(lane)
            micro_batches = []
            for own, number in enumerate(self.split.micro_batches_of(self.rank)):
                position = self.split.first_position(step, number)
                if self.shards > 1:
                    position = (step // self.lanes * self.split.accumulation + own) * size
                if is_resumed:  # each worker reports equally often, so they stay in turn
                    is_resumed = False
                    yield from (LoadedStep([], {}, share) for share in reader.replay(position, REPLAY_REPORTS))
                batch = method_of(self.task, "collate_samples")(reader.take(position))
                micro_batches.append(
                    MicroBatch(number, batch, [("stream", list(range(position, position + size)))], size)
                )
            yield LoadedStep(micro_batches, {lane: (reader.cursor, reader.bookmark)})

    def _reader(self, lane: int) -> StreamReader:
        dataset, data, limit = self.stream, self.config.data, self.config.data.subset
        assert dataset is not None
        shard = self.rank * self.lanes + lane if self.shards > 1 else 0
        if self.splits_itself:
            limit = limit and math.ceil(limit / self.shards)
            if self.config.workers:
                seed_generators(derive_key(self.key, "worker", shard))
                tell_worker_info(lane, self.lanes, dataset)
        elif self.shards > 1:
            dataset = dataset.shard(self.shards, shard)
        reader = StreamReader(
            dataset=dataset,
            redrawn=redrawn_in(dataset) if self._redrawn[id(self.stream)] else [],
            redraw=data.redraw_every,
            key=derive_key(self.key, "stream", shard),
            chunk=self.split.micro_batch_size,
            limit=limit,
            device=self._device,
            cursor=self.cursors.get(lane, (0, 0)),
        )
        if bookmark := self._bookmarks.get(lane):
            reader.resume_at(bookmark)
        return reader

    def state_dict(self) -> dict[str, Any]:
        return {"layout": self.layout(), "cursors": dict(self.cursors), "bookmarks": dict(self._bookmarks)}

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        if state["layout"] == self.layout():
            self.cursors, self._bookmarks = dict(state["cursors"]), dict(state.get("bookmarks", {}))
        elif self.stream is not None:
            hazard = Hazard(
                "data",
                "The stream is split differently than before, so it starts a new pass, and some samples come twice.",
                "Resume with the same processes, --workers and --batch-size, or add --accept-changes.",
            )
            refuse(FIRST_RULES if self.config.accept_changes else self._rules, hazard)
            number = 1 + max((number for number, _ in state["cursors"].values()), default=0)
            self.cursors = {0: (number, step * self.split.batch_size)}
            if self.shards > 1:
                per_step = self.split.batch_size // self.split.processes
                self.cursors = {
                    s % self.lanes: (number, s // self.lanes * per_step) for s in range(step, step + self.lanes)
                }

    def layout(self) -> list[int]:
        """All that the positions in a stream depend on."""
        return [self.split.batch_size, *([self.split.processes, self.lanes] if self.shards > 1 else [])]


def _redrawn_in_training(dataset: Any, rules: int) -> list[Any]:
    return redrawn_in(dataset) if rules > FIRST_RULES or hasattr(dataset, "set_epoch") else []


def _also_held_out(splits: Splits) -> list[Any]:
    """Like the set under both halves of a `random_split`."""
    held_out = {id(inner) for dataset in (splits.val | splits.test).values() for inner in redrawn_in(dataset)}
    trained = (inner for dataset in splits.train.values() if not is_stream(dataset) for inner in redrawn_in(dataset))
    return [inner for inner in trained if id(inner) in held_out]


def _refuse_beside_batch_sampler(splits: Splits, config: Config, is_streamed: bool) -> None:
    refuse_pairs(
        {
            "sampler of a stream": is_streamed,
            "sampler of several sets": len(splits.train) > 1,
            "sampler with sample weights": splits.sample_weights is not None,
            "sampler with weights": config.data.weights,
            "sampler of a subset": config.data.subset,
        }
    )
