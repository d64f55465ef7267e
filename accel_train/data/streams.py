"""Read an `IterableDataset` as an endless stream with positions, which a resume finds again."""

import copy
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import torch

from accel_train.base.batches import leaves_of
from accel_train.base.errors import UserError
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.data.contents import are_alike, fingerprint_of_batch
from accel_train.data.fetching import SampleError
from accel_train.data.splits import is_hugging_face_stream
from accel_train.storage.plain_pickles import require_plain_state
from accel_train.storage.records import Fingerprint

log = logging.getLogger(__name__)
Cursor = tuple[int, int]
"""The number of the current pass, and the position at which it began."""
SAMPLES_COMPARED, VALUES_COMPARED = 8, 256

_END = object()


class Bookmark(TypedDict):
    """A few samples, by which a resume tells whether it has found its place, and the stream's own state before them."""

    position: int
    chunk: int
    state: Any
    fingerprint: Fingerprint


@dataclass
class _Stretch:
    """The samples that will make the next bookmark."""

    position: int
    state: Any
    expected: Fingerprint | None = None
    """What the launch before has read here."""
    samples: list[Any] = field(default_factory=list)


def can_shard(dataset: Any, readers: int) -> bool:
    """Whether the run can split it with `shard(num_shards, index)`, as Hugging Face's."""
    return (
        readers > 1 and callable(getattr(dataset, "shard", None)) and getattr(dataset, "num_shards", readers) >= readers
    )


@dataclass
class StreamReader:
    """Starts the stream again whenever it ends, so no process runs dry while another waits for it."""

    dataset: Any
    redrawn: list[Any]
    """What gets `set_epoch`, every `redraw` passes."""
    redraw: int
    key: int
    chunk: int
    """The samples of a micro-batch."""
    limit: int | None
    device: torch.device | None
    cursor: Cursor = (0, 0)

    def __post_init__(self) -> None:
        self.position = self.cursor[1]
        self.bookmark: Bookmark | None = None
        self._stretch: _Stretch | None = None
        self._span = self.chunk * math.ceil(SAMPLES_COMPARED / self.chunk)
        self._samples: Iterator[Any] | None = None
        self._has_state = all(callable(getattr(self.dataset, name, None)) for name in ("state_dict", "load_state_dict"))
        self._state_to_reset: Any = None

    def resume_at(self, bookmark: Bookmark) -> None:
        """Go there by the stream's own state, or else compare its samples when `replay` comes by."""
        if bookmark["chunk"] != self.chunk:  # they were drawn with other seeds
            return
        self.bookmark = bookmark
        if self._has_state and bookmark["state"] is not None:
            if self._jump(bookmark):
                return
            log.info("The stream's state_dict does not lead to the same samples, so the pass is read again.")
        self._stretch = _Stretch(bookmark["position"], bookmark["state"], bookmark["fingerprint"])

    def _jump(self, bookmark: Bookmark) -> bool:
        cursor, at_start = self.cursor, copy.deepcopy(self.dataset.state_dict())
        # A generator may begin by drawing the pass's order, or else go straight to a sample's augmentation.
        for draws_order in (False, True):
            with suppress(SampleError):
                self.cursor = cursor
                self._begin_pass(bookmark["state"])
                self.position = bookmark["position"]
                samples = [self._next(is_seeded=draws_order and number == 0) for number in range(self._span)]
                if are_alike(
                    bookmark["fingerprint"], fingerprint_of_batch(list(map(_thinned, samples[-SAMPLES_COMPARED:])))
                ):
                    self._state_to_reset = at_start if is_hugging_face_stream(self.dataset) else None
                    return True
        self.dataset.load_state_dict(at_start)
        self.cursor, self.position, self._samples = cursor, cursor[1], None
        return False

    def replay(self, position: int, parts: int) -> Iterator[float]:
        """Read and drop what lies before `position`, and yield the share that is done after each of `parts`."""
        start = self.position
        for part in range(1, parts + 1):
            while self.position < start + (position - start) * part // parts:
                self._read()
            yield part / parts

    def take(self, position: int) -> list[Any]:
        """The chunk that begins at `position`. What lies before it is read and dropped."""
        while self.position < position:
            self._read()
        self._stretch = self._stretch or _Stretch(position, self._state())
        return [self._read() for _ in range(self.chunk)]

    def _read(self) -> Any:
        """The next sample, which may end a bookmark's stretch."""
        cursor, sample, stretch = self.cursor, self._next(), self._stretch
        if self.cursor != cursor:  # a resume begins with this pass
            if stretch and stretch.expected:
                _warn_of_other_samples()
            self.bookmark = self._stretch = None
        elif stretch and self.position > stretch.position + self._span - SAMPLES_COMPARED:
            stretch.samples.append(_thinned(sample))
            if len(stretch.samples) == SAMPLES_COMPARED:
                found, self._stretch = fingerprint_of_batch(stretch.samples), None
                if stretch.expected and not are_alike(stretch.expected, found):
                    _warn_of_other_samples()
                self.bookmark = Bookmark(
                    position=stretch.position, chunk=self.chunk, state=stretch.state, fingerprint=found
                )
        return sample

    def _state(self) -> Any:
        if not self._has_state or self._samples is None:
            return None
        try:
            require_plain_state(state := self.dataset.state_dict(), "")
        except UserError:  # no checkpoint could hold it
            self._has_state = False
            return None
        return copy.deepcopy(state)

    def _begin_pass(self, state: Any) -> None:
        number = self.cursor[0]
        if self.redrawn:
            epoch = number - number % self.redraw
            seed_generators(derive_key(self.key, "epoch", epoch), self.device)
            for dataset in self.redrawn:
                dataset.set_epoch(epoch)
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        seed_generators(derive_key(self.key, "pass", number), self.device)
        self._samples = iter(self.dataset)

    def _next(self, is_seeded: bool = False) -> Any:
        number, start = self.cursor
        if self._samples is None:
            self._begin_pass(self._state_to_reset)  # Hugging Face's would begin at the loaded state again
            self._state_to_reset = None
        elif self.position % self.chunk == 0 and not is_seeded:
            seed_generators(derive_key(self.key, "chunk", self.position), self.device)
        assert self._samples is not None
        try:
            sample = _END if self.position - start == self.limit else next(self._samples, _END)
        except UserError:
            raise
        except Exception as error:
            raise SampleError(
                f"Sample {self.position - start} of the train stream cannot be read: {error!r}"
            ) from error
        if sample is not _END:
            self.position += 1
            return sample
        if self.position == start:
            raise UserError(
                f"The train stream, or one of its shards, is empty in pass {number}. Check the path and the filters "
                "in build_data, that __iter__ starts from the beginning each time, and that each worker has a shard."
            )
        self.cursor, self._samples = (number + 1, self.position), None
        return self._next()


def _thinned(sample: Any) -> list[Any]:
    """A few values of each field, as a copy: this runs in every step."""

    def some(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            return leaf.detach().flatten()[:: 1 + leaf.numel() // VALUES_COMPARED].clone()
        return leaf.flat[:: 1 + leaf.size // VALUES_COMPARED] if isinstance(leaf, np.ndarray) else leaf

    return list(map(some, leaves_of(sample)))


def _warn_of_other_samples() -> None:
    log.warning(
        "The resume does not reproduce the launch before: read again, the stream gives other samples than it gave "
        "then, so this pass may repeat some and miss others. Let it draw from the global generators and count no "
        "epochs itself (for webdataset: shuffle(n, rng=random)), or give it a state_dict and load_state_dict."
    )
