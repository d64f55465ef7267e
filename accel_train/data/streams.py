"""Read an `IterableDataset` as an endless stream with positions, which a resume finds again by replay."""

from collections.abc import Iterator
from typing import Any

import torch

from accel_train.base.errors import UserError
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.data.fetching import SampleError

Cursor = tuple[int, int]
"""The number of the current pass, and the position at which it began."""

_END = object()


def can_shard(dataset: Any, readers: int) -> bool:
    """Whether the stream splits itself, with `shard(num_shards, index)` as Hugging Face's do."""
    return (
        readers > 1 and callable(getattr(dataset, "shard", None)) and getattr(dataset, "num_shards", readers) >= readers
    )


class StreamReader:
    """Starts the stream again whenever it ends, so no process runs dry while another waits for it."""

    def __init__(
        self,
        dataset: Any,
        key: int,
        chunk: int,
        cursor: Cursor,
        limit: int | None,
        redraw: int,
        device: torch.device | None,
    ) -> None:
        self.dataset, self.key, self.chunk, self.limit, self.redraw = dataset, key, chunk, limit, redraw
        self.cursor, self.position, self.device = cursor, cursor[1], device
        self.samples: Iterator[Any] | None = None

    def replay(self, position: int, parts: int) -> Iterator[float]:
        """Read and drop what lies before `position`, and yield the share that is done after each of `parts`."""
        start = self.position
        for part in range(1, parts + 1):
            while self.position < start + (position - start) * part // parts:
                self._next()
            yield part / parts

    def take(self, position: int) -> list[Any]:
        """The chunk that begins at `position`. What lies before it is read and dropped."""
        while self.position < position:
            self._next()
        return [self._next() for _ in range(self.chunk)]

    def _next(self) -> Any:
        number, start = self.cursor
        if self.samples is None:
            if hasattr(self.dataset, "set_epoch"):
                epoch = number - number % self.redraw
                seed_generators(derive_key(self.key, "epoch", epoch), self.device)
                self.dataset.set_epoch(epoch)
            seed_generators(derive_key(self.key, "pass", number), self.device)
            self.samples = iter(self.dataset)
        elif self.position % self.chunk == 0:
            seed_generators(derive_key(self.key, "chunk", self.position), self.device)
        try:
            sample = _END if self.position - start == self.limit else next(self.samples, _END)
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
                "in build_data, and that __iter__ starts from the beginning each time."
            )
        self.cursor, self.samples = (number + 1, self.position), None
        return self._next()
