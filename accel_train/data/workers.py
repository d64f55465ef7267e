"""Run a loading function here or in worker processes, with the same results either way.

Not through `DataLoader`: its workers share locks and a queue with their parent, which waits for ever when one is killed
at the wrong moment. Here each worker has a pipe of its own, so that its death is only the end of that pipe.
"""

import gc
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize, get_temp_dir
from typing import Any, TypeVar

import torch

from accel_train.base.errors import UserError
from accel_train.base.torch_private import ExceptionWrapper
from accel_train.data.transport import pickled
from accel_train.runtime.signals import held_for_fork
from accel_train.runtime.threads import using_threads

PREFETCH = 2

Item = TypeVar("Item")
Produce = Callable[[int, int], Iterable[Item]]
"""From (worker, number of workers), every item whose number leaves that remainder."""


def load_in_order(
    produce: Produce[Item], workers: int, pin: Callable[[Item], Item] | None = None
) -> Generator[Item, None, None]:
    """With workers, `pin` runs on each item in a thread, while the one before is in use."""
    return _load_in_workers(produce, workers, pin) if workers else _load_here(produce)


def _load_here(produce: Produce[Item]) -> Generator[Item, None, None]:
    items = iter(produce(0, 1))
    while True:
        with using_threads(1):  # as in a worker: a large sum rounds differently with more
            item = next(items, None)
        if item is None:
            return
        yield item


def _load_in_workers(
    produce: Produce[Item], count: int, pin: Callable[[Item], Item] | None
) -> Generator[Item, None, None]:
    with ExitStack() as cleanup:
        # Entered first to be left last: the thread may be waiting for a worker.
        thread = cleanup.enter_context(ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)))
        with held_for_fork():  # so a stop for the whole group cannot end the workers before the save
            workers = [_Worker(produce, number, count, cleanup) for number in range(count)]
        items = itertools.takewhile(lambda item: item is not None, map(_Worker.receive, itertools.cycle(workers)))
        yield from _one_ahead(map(pin, items), thread) if pin else items


def _one_ahead(items: Iterator[Item], thread: ThreadPoolExecutor) -> Iterator[Item]:
    coming = thread.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = thread.submit(next, items, None)
        yield item


class _Worker:
    def __init__(self, produce: Produce[Any], number: int, count: int, cleanup: ExitStack) -> None:
        get_temp_dir()  # made here, where it is also removed: a killed worker would leave its own behind
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(produce, number, count, theirs, self._pipe), daemon=True)
        with theirs, _without_garbage_collection():
            self._process.start()
        # Also runs at exit, where multiprocessing would send a signal that the worker blocks, and then wait for it.
        cleanup.callback(Finalize(None, self._end, exitpriority=0))

    def _end(self) -> None:
        self._process.kill()
        self._process.join()

    def receive(self) -> Any:
        """The next item, or None after the last."""
        try:
            message = self._pipe.recv()
            self._pipe.send(None)  # room for one more
        except (EOFError, OSError, RuntimeError) as error:
            self._process.join(timeout=1)
            if self._process.exitcode is None:
                raise
            raise UserError(
                f"A loader worker died (process {self._process.pid}, exit code {self._process.exitcode}); -9 often "
                "means that memory ran out, and -7 that /dev/shm did. Run the same command with fewer --workers, or "
                "with --workers 0 to see the cause."
            ) from error
        if isinstance(message, UserError):
            raise message
        if isinstance(message, ExceptionWrapper):
            message.reraise()
        return message


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _serve(produce: Produce[Any], number: int, count: int, pipe: Connection, parents_end: Connection) -> None:
    # Collecting the parent's garbage here would free its CUDA objects, which aborts a forked process.
    gc.freeze()
    gc.enable()
    parents_end.close()
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):  # the parent is gone
        try:
            for sent, item in enumerate(produce(number, count), start=1):
                pipe.send_bytes(pickled(item))
                if sent >= PREFETCH:
                    pipe.recv()
            pipe.send(None)
        except UserError as error:
            pipe.send(error)  # without a traceback, which would bury the message
        except Exception:
            pipe.send(ExceptionWrapper(where=f"in loader worker {number}"))
        while True:  # the parent fetches the memory of each tensor from this process
            pipe.recv()
