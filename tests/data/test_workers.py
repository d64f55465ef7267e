"""Loader workers keep the order, and never leave the training process waiting for ever."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch
from launching import checkpoints, train

from accel_train import Interrupted, UserError
from accel_train.data import workers
from accel_train.data.workers import KeptWorkers, load_in_order

pytestmark = pytest.mark.timeout(120)
with_and_without_pinning = pytest.mark.parametrize("pin", [None, lambda item: item], ids=["plain", "pinned"])


@with_and_without_pinning
@pytest.mark.parametrize("length", [0, 1, 10])
def test_items_come_in_order_and_end(length, pin):
    items = load_in_order(lambda worker, workers: map(torch.tensor, range(worker, length, workers)), 3, pin)
    assert [item.item() for item in items] == list(range(length))


def test_pinning_runs_in_another_thread_one_item_ahead():
    second_is_pinned = threading.Event()

    def pin(item):
        if item == 1:
            second_is_pinned.set()
        return item, threading.current_thread()

    items = load_in_order(lambda *_: range(3), 1, pin)
    number, thread = next(items)
    assert number == 0
    assert second_is_pinned.wait(60)
    assert thread is not threading.current_thread()
    items.close()
    assert not thread.is_alive()


def test_worker_stays_two_items_ahead(tmp_path):
    items = load_in_order(lambda *_: ((tmp_path / str(n)).write_text("made") for n in range(100)), 1)
    next(items)
    while not (tmp_path / "2").exists():
        time.sleep(0.01)
    time.sleep(0.2)
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]
    items.close()


@with_and_without_pinning
def test_closing_ends_a_busy_worker(pin):
    def produce(worker, workers):
        yield os.getpid()
        time.sleep(600)

    items = load_in_order(produce, 1, pin)
    worker = psutil.Process(next(items))
    items.close()
    assert not worker.is_running()


@with_and_without_pinning
def test_worker_killed_in_the_middle_of_a_batch_is_an_error(pin):
    items = load_in_order(lambda *_: itertools.repeat((os.getpid(), bytes(10**7))), 1, pin)
    pid, _ = next(items)
    time.sleep(0.3)  # until the next one has filled the pipe
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(UserError, match=f"worker died .process {pid}, exit code -9"):
        list(items)


@with_and_without_pinning
@pytest.mark.parametrize("kind", [KeyError, EOFError, UserError])
def test_error_keeps_its_kind_and_comes_in_its_turn(kind, pin):
    def produce(worker, workers):
        yield worker
        raise kind("planted")

    items = load_in_order(produce, 2, pin)
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(kind, match="planted") as caught:
        next(items)
    assert ("in produce" in str(caught.value)) == (kind is not UserError)


def test_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="cannot pickle"):
        next(load_in_order(lambda *_: [threading.Lock()], 1))


def test_script_that_leaves_its_loader_open_ends_and_leaves_nothing(tmp_path):
    script = """
import itertools, os, torch
from accel_train.data.workers import load_in_order
items = load_in_order(lambda *_: itertools.repeat(torch.tensor(os.getpid())), 2)
print(next(items).item())
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    pid = int(subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=100))
    assert not psutil.pid_exists(pid)
    assert not os.listdir(tmp_path)


def test_signal_in_the_middle_of_a_fork_stops_the_launch(out, monkeypatch):
    """As when another thread has taken it: its handler then runs wherever the main thread is."""
    fork = os.fork

    def fork_with_swallowed_errors():
        if child := fork():
            with suppress(BaseException):
                signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        return child

    monkeypatch.setattr(os, "fork", fork_with_swallowed_errors)
    with pytest.raises(Interrupted):
        train("Regression", out, "--steps 3 --workers 1")
    assert not checkpoints(out)


def test_kept_workers_answer_every_request_without_a_new_fork():
    def answer(length, worker, workers):
        return ((number, os.getpid()) for number in range(worker, length, workers))

    with ExitStack() as cleanup:
        workers = KeptWorkers(answer, 2, cleanup)
        answers = [list(workers.load(length, lambda: False)) for length in (5, 1, 0, 4)]
    assert [[number for number, _ in items] for items in answers] == [list(range(n)) for n in (5, 1, 0, 4)]
    assert len({pid for items in answers for _, pid in items}) == 2


def test_stuck_worker_does_not_keep_a_stop_waiting():
    with ExitStack() as cleanup:
        workers = KeptWorkers(lambda *_: [threading.Event().wait()], 1, cleanup)
        assert not list(workers.load(1, should_stop=lambda: True))
        assert not workers.are_ready


def test_worker_that_hangs_as_it_starts_is_forked_again(monkeypatch, tmp_path):
    serve = workers._serve

    def hang_once(*arguments):
        if not (mark := tmp_path / "has hung").exists():
            mark.touch()
            time.sleep(600)
        serve(*arguments)

    monkeypatch.setattr(workers, "_serve", hang_once)
    monkeypatch.setattr(workers, "SECONDS_TO_START", (1.0, 10.0))
    assert list(load_in_order(lambda number, count: range(number, 5, count), workers=2)) == [0, 1, 2, 3, 4]
