"""The run's signal handlers, beside those of the user and in other threads."""

import signal
import sys
import threading

import pytest
from launching import assert_close, checkpoints, steps, train

from accel_train import Interrupted


@pytest.fixture
def received():
    before = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    yield []
    for number, handler in before.items():
        signal.signal(number, handler)


def set_handler_in_mid_run(run, number, received, monkeypatch):
    next(run)
    signal.signal(number, lambda number, _: received.append(number))
    monkeypatch.setitem(sys.modules, "a_library_that_sets_handlers", signal)
    next(run)


def test_users_handler_of_sigusr1_stays(out, received, monkeypatch):
    run = steps("Regression", out, "--steps 4")
    set_handler_in_mid_run(run, signal.SIGUSR1, received, monkeypatch)
    signal.raise_signal(signal.SIGUSR1)
    assert [step.step for step in run] == [3, 4]
    assert received == [signal.SIGUSR1]


def test_sigterm_is_taken_back_until_the_run_has_saved(out, received, monkeypatch):
    run = steps("Regression", out, "--steps 4")
    set_handler_in_mid_run(run, signal.SIGTERM, received, monkeypatch)
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(Interrupted):
        next(run)
    assert checkpoints(out) == [2]
    assert received == []
    signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM]


def test_run_that_ends_in_another_thread_gives_the_same_weights_and_its_signals_back(out, other, received):
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    run = steps("Regression", out, "--steps 4 --task.dropout 0.2")
    next(run)
    thread = threading.Thread(target=list, args=(run,))
    thread.start()
    thread.join()
    signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM]
    assert_close(out, train("Regression", other, "--steps 4 --task.dropout 0.2"), tolerance=0)
