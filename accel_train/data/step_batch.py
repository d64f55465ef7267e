"""This process's micro-batches of one step, as the loop gets them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from accel_train.data.train_loader import MicroBatch, TrainLoader


class StepBatch(Sequence[MicroBatch]):
    """A list that may load at its first use, which is after the task's `before_step`.

    It prefetches too: when the loop has been through it, the device is busy, so the next step's are loaded then. The
    parts read a slice of it, which is a plain list.
    """

    def __init__(self, load: Callable[[], list[MicroBatch]], loader: TrainLoader, next_step: int | None) -> None:
        self._load, self._loader, self._next_step = load, loader, next_step
        self._micro_batches: list[MicroBatch] = []

    def loaded(self) -> list[MicroBatch]:
        if not self._micro_batches:
            self._micro_batches = self._load()
        return self._micro_batches

    def __len__(self) -> int:
        return len(self._micro_batches or self.loaded())

    def __getitem__(self, index: Any) -> Any:
        return self.loaded()[index]

    def __iter__(self) -> Iterator[MicroBatch]:
        yield from self._micro_batches or self.loaded()
        if self._next_step is not None:
            self._loader.load_ahead(self._next_step)
