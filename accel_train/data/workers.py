"""Run a loading function here or in worker processes, with the same results either way."""

import signal
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing import connection
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from accel_train.errors import UserError
from accel_train.signals import STOP_SIGNALS
from accel_train.threads import one_thread

Item = TypeVar("Item")
Produce = Callable[[int, int], Iterable[Item]]
"""From (worker, number of workers), every item whose number leaves that remainder."""


def load_in_order(produce: Produce[Item], workers: int, pin_memory: bool) -> Generator[Item, None, None]:
    return _load_in_workers(produce, workers, pin_memory) if workers else _load_here(produce)


def _load_here(produce: Produce[Item]) -> Generator[Item, None, None]:
    items = iter(produce(0, 1))
    while True:
        with one_thread():
            item = next(items, None)
        if item is None:
            return
        yield item


class _Producer(IterableDataset):
    def __init__(self, produce: Produce[Any]) -> None:
        self.produce = produce

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker is not None
        # A stream that saw it was in a worker would split itself, on top of our split.
        torch.utils.data._utils.worker._worker_info = None
        try:
            yield from self.produce(worker.id, worker.num_workers)
        except UserError as error:
            yield error  # raised here, torch would bury the message in a traceback


def _unchanged(item: Item) -> Item:
    return item


def _load_in_workers(produce: Produce[Item], workers: int, pin_memory: bool) -> Generator[Item, None, None]:
    # Workers inherit the blocked signals, so a stop that is sent to the whole group cannot end them before the save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                _Producer(produce),
                batch_size=None,
                num_workers=workers,
                collate_fn=_unchanged,
                pin_memory=pin_memory,
                multiprocessing_context="fork" if sys.platform == "linux" else None,
            )
            items: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Or torch would raise a worker's death from a signal handler, in the middle of whatever runs then.
    torch.utils.data._utils.signal_handling._remove_worker_pids(id(items))
    items._worker_pids_set = False
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    except (RuntimeError, OSError, EOFError) as error:
        connection.wait([process.sentinel for process in items._workers], timeout=0.2)
        if dead := next((process for process in items._workers if process.exitcode), None):
            raise UserError(
                f"A loader worker died (process {dead.pid}, exit code {dead.exitcode}); -9 often means that memory ran "
                "out. Run the same command with fewer --workers, or with --workers 0 to see the cause."
            ) from error
        raise
    finally:
        # Killed, because torch would wait seconds for a busy worker and then send it a signal that it blocks.
        for process in items._workers:
            process.kill()
        items._shutdown_workers()
