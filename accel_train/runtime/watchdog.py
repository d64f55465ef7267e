"""Notice a run that stands still, and say where each process is. It only warns: timeouts end the run."""

import faulthandler
import json
import logging
import re
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accel_train.base.errors import shortlist
from accel_train.base.torch_private import default_store
from accel_train.runtime.collectives import Peers, uses_nccl
from accel_train.runtime.logs import Logs
from accel_train.runtime.signals import StopSignals

log = logging.getLogger(__name__)
TICK_SECONDS = 0.5
LEAST_STALL_SECONDS, TIMES_USUAL = 60.0, 20
SECONDS_TO_STOP = 10.0
SECONDS_TO_ANSWER = 4 * TICK_SECONDS
FROZEN_SECONDS = 60.0
BEFORE_ABORT = (
    "--distributed.timeout-minutes is nearly over, and NCCL then aborts each process that is still waiting. If so, run "
    "the same command to resume, or raise that limit if a process was only slow."
)
QUERY = "watchdog/call"
PACKAGE = str(Path(__file__).parents[1])
LIBRARIES = (PACKAGE, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
COLLECTIVE = re.compile(r"runtime/collectives\.py|torch/distributed/|parallel/distributed\.py")


class Watchdog:
    """A thread in each process. One that sees a stall asks all where they are, through the store: no collective."""

    def __init__(self, peers: Peers, signals: StopSignals, logs: Logs, timeout_minutes: float) -> None:
        self._peers, self._signals, self._logs = peers, signals, logs
        self._half_timeout = 30 * timeout_minutes
        self._last_words_at = 0.9 * 60 * timeout_minutes if peers.count > 1 and uses_nccl() else float("inf")
        """At its timeout NCCL aborts the process, which can then say nothing."""
        self._store: Any = default_store() if peers.count > 1 else None
        self._thread_id = threading.get_ident()
        self._stretch: tuple[int | str | None, float] | None = (None, time.monotonic())
        """The step, the set of an evaluated batch, or None for other work; since when. None: the caller's turn."""
        self._longest_batch: dict[str, float] = {}
        self._usual: float | None = None
        self._answered = self._store.add(QUERY, 0) if self._store else 0
        self._is_armed = False

    def begin_step(self, step: int) -> None:
        now, (earlier, since) = time.monotonic(), self._stretch or (None, 0.0)
        if earlier is not None:  # quick to rise and slow to fall, since steps may take turns at being long
            self._usual = max(now - since, 0.9 * (self._usual or 0))
        self._stretch, self._thread_id = (step, now), threading.get_ident()

    def begin_other_work(self) -> None:
        self._stretch = (None, time.monotonic())

    def begin_callers_turn(self) -> None:
        self._before_turn, self._stretch = (self._stretch, time.monotonic()), None

    def end_callers_turn(self) -> None:
        stretch, began = self._before_turn
        self._stretch = stretch and (stretch[0], stretch[1] + time.monotonic() - began)

    @contextmanager
    def outside_steps(self) -> Iterator[None]:
        """Within it, time does not count towards the step."""
        stretch, began = self._stretch, time.monotonic()
        self._stretch = (None, began)
        try:
            yield
        finally:
            self._stretch = stretch and (stretch[0], stretch[1] + time.monotonic() - began)

    @contextmanager
    def evaluating(self, name: str) -> Iterator[Callable[[], None]]:
        """Call what it gives after each batch of the set."""

        def next_batch() -> None:
            now, (_, since) = time.monotonic(), self._stretch or (None, 0.0)
            self._longest_batch[name] = max(now - since, self._longest_batch.get(name, 0))
            self._stretch = (name, now)

        with self.outside_steps():
            self._stretch = (name, time.monotonic())
            yield next_batch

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
        last_words_for = None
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
                elif stretch and stretch[0] and stretch != last_words_for and now - stretch[1] > self._last_words_at:
                    last_words_for = stretch
                    self._report(BEFORE_ABORT, closed)
                elif stretch and now - stretch[1] > self._limit(stretch[0]) * 4**reports:
                    reports += 1
                    self._report_stall(stretch[0], now - stretch[1], closed)
                else:
                    self._answer()

    def _limit(self, step: int | str | None) -> float:
        usual = self._longest_batch.get(step, 0) if isinstance(step, str) else self._usual
        if step is None or usual is None:  # the first step may compile for minutes
            return self._half_timeout
        return max(3 * usual, min(self._half_timeout, max(LEAST_STALL_SECONDS, TIMES_USUAL * usual)))

    def _report_stall(self, step: int | str | None, seconds: float, closed: threading.Event) -> None:
        if isinstance(step, str):
            level = logging.WARNING if step in self._longest_batch else logging.INFO  # the first may be that slow
            self._report(f"Evaluation has finished no batch of the {step} set for {seconds:.0f} s.", closed, level)
            return
        if step is None:
            self._report(f"Still at work after {seconds:.0f} s, outside the training steps.", closed, logging.INFO)
            return
        usual = f", where {self._usual:.2g} s is usual" if self._usual else ""
        self._report(f"Step {step} has taken {seconds:.0f} s so far{usual}.", closed)

    def _report(self, headline: str, closed: threading.Event, level: int = logging.WARNING) -> None:
        places = self._ask_all(closed) if self._store else [self._own_place()]
        if not places:
            return
        ranks: dict[str, list[int]] = defaultdict(list)
        for rank, (place, _) in enumerate(places):
            ranks[place].append(rank)
        lines = [f"{'processes' if own[1:] else 'process'} {shortlist(own)}: {place}" for place, own in ranks.items()]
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
        """Answer another process's query, and return whether there was one."""
        if not self._store or (number := self._store.add(QUERY, 0)) == self._answered:
            return False
        self._answered = number
        self._store.set(f"{QUERY}/{number}/{self._peers.rank}", json.dumps(self._own_place()))
        return True

    def _ask_all(self, closed: threading.Event) -> list[tuple[str, bool]]:
        """Each process's place. Empty if another process has just asked, and will warn."""
        store, second = self._store, int(time.time())
        if self._answer() or store.add(f"{QUERY}/at/{second // 2}", 1) > 1:
            return []
        store.add(QUERY, 1)
        self._answer()
        keys = [f"{QUERY}/{self._answered}/{rank}" for rank in range(self._peers.count)]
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


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"Thread {names.get(number, number)}:\n{''.join(traceback.format_stack(frame))}"
        for number, frame in sys._current_frames().items()  # noqa: SLF001 (public despite its name)
    )


def whereabouts(thread_id: int) -> str:
    """In words: the innermost call of the thread, and the innermost one in the user's code or in the loop."""
    frame = sys._current_frames().get(thread_id)  # noqa: SLF001
    if frame is None:
        return "has left the thread that trained"
    stack = traceback.extract_stack(frame)
    own = [call for call in stack if not call.filename.startswith(LIBRARIES) or _is_loop_or_recipe(call.filename)]
    innermost, place = stack[-1], (own or stack)[-1]
    if COLLECTIVE.search(innermost.filename):
        return f"waits for the others, from {_named(place)}"
    if innermost.name == "_engine_run_backward":
        return f"is in the backward pass, or waits there for the others, from {_named(place)}"
    return f"is in {_named(innermost)}" + (f", from {_named(place)}" if place is not innermost else "")


def _is_loop_or_recipe(file: str) -> bool:
    return file.startswith((f"{PACKAGE}/loop.py", f"{PACKAGE}/recipes/"))


def _named(call: traceback.FrameSummary) -> str:
    return f"{call.name} ({Path(call.filename).name}:{call.lineno})"
