"""Notice a run that stands still, and say which process stands where. It only speaks: timeouts end the run."""

import faulthandler
import json
import logging
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from accel_train.base.errors import shortlist
from accel_train.base.torch_private import default_store
from accel_train.runtime.collectives import Peers
from accel_train.runtime.logs import Logs
from accel_train.runtime.signals import StopSignals
from accel_train.runtime.stacks import all_stacks, whereabouts

log = logging.getLogger(__name__)
TICK_SECONDS = 0.5
LEAST_STALL_SECONDS, TIMES_USUAL = 60.0, 20
SECONDS_TO_STOP = 10.0
SECONDS_TO_ANSWER = 4 * TICK_SECONDS
FROZEN_SECONDS = 60.0
ROLL_CALL = "watchdog/call"


class Watchdog:
    """A thread in each process. One that sees a stall calls the roll, through the store, which needs no collective."""

    def __init__(self, peers: Peers, signals: StopSignals, logs: Logs, timeout_minutes: float) -> None:
        self._peers, self._signals, self._logs = peers, signals, logs
        self._half_timeout = 30 * timeout_minutes
        self._store: Any = default_store() if peers.count > 1 else None
        self._thread_id = threading.get_ident()
        self._stretch: tuple[int | None, float] | None = (None, time.monotonic())
        """The step that is being taken, or None for other work, and since when. None in the caller's turn."""
        self._usual: float | None = None
        self._answered = self._store.add(ROLL_CALL, 0) if self._store else 0
        self._is_armed = False

    def begin_step(self, step: int) -> None:
        now, (earlier, since) = time.monotonic(), self._stretch or (None, 0.0)
        if earlier is not None:  # quick to rise and slow to fall, since steps may take turns at being long
            self._usual = max(now - since, 0.9 * (self._usual or 0))
        self._stretch, self._thread_id = (step, now), threading.get_ident()

    def begin_other_work(self) -> None:
        self._stretch = (None, time.monotonic())

    @contextmanager
    def outside_steps(self, is_callers_turn: bool = False) -> Iterator[None]:
        """Within it, time does not count towards the step."""
        stretch, began = self._stretch, time.monotonic()
        self._stretch = None if is_callers_turn else (None, began)
        try:
            yield
        finally:
            self._stretch = stretch and (stretch[0], stretch[1] + time.monotonic() - began)

    @contextmanager
    def watching(self) -> Iterator[None]:
        closed = threading.Event()
        thread = threading.Thread(target=self._watch, args=(closed,), name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join(SECONDS_TO_ANSWER)
            self._arm(False)

    def _watch(self, closed: threading.Event) -> None:
        seen, reports, stop_signal, stop_by = self._stretch, 0, 0, float("inf")
        while not closed.wait(TICK_SECONDS):
            stretch, now = self._stretch, time.monotonic()
            self._arm(stretch is not None and stretch[0] is not None)
            if not stop_signal and (stop_signal := self._signals.pending()):
                stop_by = now + SECONDS_TO_STOP + 2 * (self._usual or 0)
            if stretch != seen:
                seen, reports = stretch, 0
                continue
            with suppress(RuntimeError):  # the store has gone with its process, which the next collective will say
                if stretch and now > stop_by:
                    stop_by, name = float("inf"), signal.Signals(stop_signal).name
                    self._report(f"{name} has come, and the run has not been able to stop yet.", closed)
                elif stretch and now - stretch[1] > self._limit(stretch[0]) * 4**reports:
                    reports += 1
                    self._report_stall(stretch[0], now - stretch[1], closed)
                else:
                    self._answer()

    def _limit(self, step: int | None) -> float:
        if step is None or self._usual is None:  # the first step may compile for minutes
            return self._half_timeout
        return max(3 * self._usual, min(self._half_timeout, max(LEAST_STALL_SECONDS, TIMES_USUAL * self._usual)))

    def _report_stall(self, step: int | None, seconds: float, closed: threading.Event) -> None:
        if step is None:
            self._report(f"Still at work after {seconds:.0f} s, outside the training steps.", closed, logging.INFO)
            return
        usual = f", where {self._usual:.2g} s is usual" if self._usual else ""
        self._report(f"Step {step} has taken {seconds:.0f} s so far{usual}.", closed)

    def _report(self, headline: str, closed: threading.Event, level: int = logging.WARNING) -> None:
        places = self._call_roll(closed) if self._store else [self._own_place()]
        if not places:
            return
        ranks: dict[str, list[int]] = defaultdict(list)
        for rank, (place, _) in enumerate(places):
            ranks[place].append(rank)
        lines = [f"process{'es' * (len(own) > 1)} {shortlist(own)}: {place}" for place, own in ranks.items()]
        if any(is_callers_turn for _, is_callers_turn in places):
            level = logging.INFO
        text = "\n  ".join([headline, *lines, "Each process's file in logs/ has the stacks of all its threads."])
        log.log(level, text)
        if not self._peers.is_main:  # whose lines go to its file only
            with suppress(OSError):
                print(f"Warning: {text}" if level == logging.WARNING else text, file=sys.stderr, flush=True)

    def _own_place(self) -> tuple[str, bool]:
        log.debug(f"The stacks of all threads:\n{all_stacks()}")
        return whereabouts(self._thread_id), self._stretch is None

    def _answer(self) -> bool:
        """Answer a roll call, and return whether there was one."""
        if not self._store or (number := self._store.add(ROLL_CALL, 0)) == self._answered:
            return False
        self._answered = number
        self._store.set(f"{ROLL_CALL}/{number}/{self._peers.rank}", json.dumps(self._own_place()))
        return True

    def _call_roll(self, closed: threading.Event) -> list[tuple[str, bool]]:
        """Each process's place. Empty if another process has just asked, and will speak."""
        store, second = self._store, int(time.time())
        if self._answer() or store.add(f"{ROLL_CALL}/at/{second // 2}", 1) > 1:
            return []
        store.add(ROLL_CALL, 1)
        self._answer()
        keys = [f"{ROLL_CALL}/{self._answered}/{rank}" for rank in range(self._peers.count)]
        deadline = time.monotonic() + SECONDS_TO_ANSWER
        while not store.check(keys) and time.monotonic() < deadline and not closed.wait(0.05):
            pass
        silent = ("gives no answer: it is stuck in a call that holds Python's lock, or its machine is gone", False)
        return [tuple(json.loads(store.get(key))) if store.check([key]) else silent for key in keys]

    def _arm(self, is_in_step: bool) -> None:
        """A call that holds Python's lock stops this thread too. faulthandler's own thread then writes the stacks."""
        file = self._logs.file
        if is_in_step and file and not faulthandler.is_enabled():  # whoever has enabled it may have set its one timer
            faulthandler.dump_traceback_later(min(FROZEN_SECONDS, max(self._half_timeout, 5)), file=file)
            self._is_armed = True
        elif self._is_armed:
            faulthandler.cancel_dump_traceback_later()
            self._is_armed = False
