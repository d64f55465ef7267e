"""Run a loading function here or in worker processes, with the same results either way.

Not through `DataLoader`: its workers share locks and a queue with their parent, which waits for ever when one is killed
at the wrong moment. Here each worker has a pipe of its own, so that its death is only the end of that pipe.
"""

import gc
import itertools
import multiprocessing
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize, get_temp_dir
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel_train.base.errors import UserError
from accel_train.base.torch_private import ExceptionWrapper
from accel_train.runtime.signals import held_for_fork
from accel_train.runtime.threads import using_threads

PREFETCH = 2
SECONDS_TO_START = (3.0, 10.0, 30.0)
SMALL_BYTES = 16 * 2**10
MOST_SHARED = 64
"""torch sends each tensor as shared memory, which keeps a file open in both processes for as long as it lives."""

Item = TypeVar("Item")
Produce = Callable[[int, int], Iterable[Item]]
"""From (worker, number of workers), every item whose number leaves that remainder."""
Answer = Callable[[Any, int, int], Iterable[Any]]
"""The same, from a request too. None is no request: it tells a worker that there is room for one more item."""


def load_in_order(
    produce: Produce[Item], workers: int, pin: Callable[[Item], Item] | None = None
) -> Generator[Item, None, None]:
    """`pin` runs on each item: with workers in a thread, while the one before is in use."""
    return _load_in_workers(produce, workers, pin) if workers else _load_here(produce, pin)


def _load_here(produce: Produce[Item], pin: Callable[[Item], Item] | None) -> Generator[Item, None, None]:
    items = iter(produce(0, 1))
    while True:
        with using_threads(1):  # as in a worker: a large sum rounds differently with more
            item = next(items, None)
        if item is None:
            return
        yield pin(item) if pin else item


def _load_in_workers(
    produce: Produce[Item], count: int, pin: Callable[[Item], Item] | None
) -> Generator[Item, None, None]:
    with ExitStack() as cleanup:
        # Entered first to be left last: the thread may be waiting for a worker.
        thread = cleanup.enter_context(ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)))
        with held_for_fork():  # so a stop for the whole group cannot end the workers before the save
            workers = [_Worker(partial(_only_answer, produce), number, count, cleanup) for number in range(count)]
        for worker in workers:
            worker.ask("begin")
        items = itertools.takewhile(lambda item: item is not None, map(_Worker.receive, itertools.cycle(workers)))
        yield from _one_ahead(map(pin, items), thread) if pin else items


def _only_answer(produce: Produce[Item], request: str, worker: int, workers: int) -> Iterable[Item]:
    return produce(worker, workers)


class KeptWorkers:
    """Workers that answer one request after another, so that none is forked while a thread saves or uploads.

    The child of such a fork may inherit a lock that nobody will release.
    """

    def __init__(self, answer: Answer, count: int, cleanup: ExitStack) -> None:
        self.are_ready = True
        self._ending = cleanup.enter_context(ExitStack())
        with held_for_fork():
            self._workers = [_Worker(answer, number, count, self._ending) for number in range(count)]

    def load(self, request: Any, should_stop: Callable[[], object]) -> Generator[Any, None, None]:
        """The items that `answer` gives, in order. Left before its end, it ends the workers."""
        self.are_ready, busy = False, deque(self._workers)
        try:
            for worker in busy:
                worker.ask(request)
            while busy and busy[0].wait(should_stop):
                if (item := busy[0].receive()) is None:
                    busy.popleft()
                else:
                    busy.rotate(-1)
                    yield item
        finally:
            self.are_ready = not busy
            if busy:
                self.close()

    def close(self) -> None:
        self.are_ready = False
        self._ending.close()


def _one_ahead(items: Iterator[Item], thread: ThreadPoolExecutor) -> Iterator[Item]:
    coming = thread.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = thread.submit(next, items, None)
        yield item


class _Worker:
    def __init__(self, answer: Answer, number: int, count: int, cleanup: ExitStack) -> None:
        get_temp_dir()  # made here, where it is also removed: a killed worker would leave its own behind
        is_forked = sys.platform == "linux"
        context: Any = multiprocessing.get_context("fork" if is_forked else None)
        # A fork may inherit a lock that another thread holds, as gloo's do just after a collective, and never start.
        for patience in (*SECONDS_TO_START, None) if is_forked else (None,):
            self._pipe, theirs = context.Pipe()
            arguments = (answer, number, count, theirs, self._pipe)
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            with theirs, _without_garbage_collection():
                self._process.start()
            if patience is None or self._pipe.poll(patience):
                break
            self._end()
        # Also runs at exit, where multiprocessing would send a signal that the worker blocks, and then wait for it.
        cleanup.callback(Finalize(None, self._end, exitpriority=0))
        with suppress(EOFError, OSError):  # it has died, which `receive` says
            self._pipe.recv()

    def _end(self) -> None:
        self._process.kill()
        self._process.join()

    def ask(self, request: Any) -> None:
        with suppress(OSError):  # it has died, which `receive` says
            self._pipe.send(request)

    def wait(self, should_stop: Callable[[], object]) -> bool:
        """Until it has sent something, or has died. False if `should_stop` came first."""
        while not self._pipe.poll(0.2):
            if should_stop():
                return False
        return True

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


def _serve(answer: Answer, number: int, count: int, pipe: Connection, parents_end: Connection) -> None:
    # Collecting the parent's garbage here would free its CUDA objects, which aborts a forked process.
    gc.freeze()
    gc.enable()
    parents_end.close()
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):  # the parent is gone
        pipe.send("started")
        while True:  # the parent fetches the memory of each tensor from this process
            if (request := pipe.recv()) is not None:
                _send_all(partial(answer, request), number, count, pipe)


def _send_all(produce: Produce[Any], number: int, count: int, pipe: Connection) -> None:
    try:
        for sent, item in enumerate(produce(number, count), start=1):
            pipe.send_bytes(_Pickler.dumps(item))
            if sent >= PREFETCH:
                pipe.recv()
        pipe.send(None)
    except UserError as error:
        pipe.send(error)  # without a traceback, which would bury the message
    except Exception:
        pipe.send(ExceptionWrapper(where=f"in loader worker {number}"))


class _Pickler(ForkingPickler):
    """Small tensors, and large ones beyond the first few, go through the pipe itself."""

    _shared = 0

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
        if not is_plain or value.is_quantized or value.is_nested or value.requires_grad or not value.numel():
            return NotImplemented
        if value.nbytes > SMALL_BYTES and self._shared < MOST_SHARED:
            self._shared += 1
            return NotImplemented
        dense = value.resolve_conj().resolve_neg().clone()  # with the same layout, on which kernels' rounding depends
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().tobytes()
        return _rebuild, (data, dense.dtype, tuple(dense.shape), dense.stride())


def _rebuild(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).as_strided(shape, strides).clone()
