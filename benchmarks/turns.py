"""Contenders run one stretch at a time, each in its own process, so that all meet the same moods of the machine."""

import multiprocessing
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

HandOver = Callable[[Any], None]
"""Takes the figures of a stretch, and returns when it is this contender's turn again."""
Contender = Callable[[Path, HandOver], None]


def take_turns(contenders: dict[str, Contender], turns: int) -> dict[str, list[Any]]:
    """Each one's figures, turn by turn. The first turn includes its start, and after the last it is killed."""
    context, pipes, taken = multiprocessing.get_context("spawn"), {}, {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for name, contender in contenders.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=_contend, args=(contender, Path(folder) / name, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            taken[name] = [pipes[name].recv()]
        for _ in range(turns - 1):
            for name, pipe in pipes.items():
                pipe.send(None)
                taken[name].append(pipe.recv())
    return taken


def _contend(contender: Contender, folder: Path, pipe: Connection) -> None:
    def hand_over(figures: Any) -> None:
        pipe.send(figures)
        pipe.recv()

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which the kill would leak
    contender(folder, hand_over)
