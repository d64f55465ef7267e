"""Contenders run one stretch at a time, each in its own process, so that all meet the same moods of the machine."""

import multiprocessing
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

HandOver = Callable[[Any], None]
"""Takes the figures of a stretch, and returns when it is this contender's turn again."""
Contender = Callable[[Path, HandOver], None]


def take_turns(contenders: dict[str, Contender], turns: int, start_together: bool = False) -> dict[str, list[Any]]:
    """Each one's figures, turn by turn. The first turn includes its start, and after the last it is killed.

    With `start_together`, the first turns overlap, and so only warm up. One that fails has fewer figures.
    """
    context, pipes = multiprocessing.get_context("spawn"), {}
    taken: dict[str, list[Any]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for name, contender in contenders.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=_contend, args=(contender, Path(folder) / name, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(kill_with_children, process.pid)
            pipes[name].poll(0 if start_together else None)
        for turn in range(turns):
            for name, pipe in pipes.items():
                with suppress(EOFError, OSError):  # it has printed why
                    if turn:
                        pipe.send(None)
                    taken[name].append(pipe.recv())
    return taken


def kill_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def _contend(contender: Contender, folder: Path, pipe: Connection) -> None:
    def hand_over(figures: Any) -> None:
        pipe.send(figures)
        pipe.recv()

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which the kill would leak
    contender(folder, hand_over)
