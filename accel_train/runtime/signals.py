"""Turn signals, and the loss of the launcher, into a request to stop."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from accel_train.base import launcher
from accel_train.base.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
ORPHAN_GRACE_SECONDS = 120.0


_listening: list["StopSignals"] = []
"""Every open launch of this process. The one that ran last stands last."""
_callers_handlers: dict[int, Any] = {}
_wakeup: list[int] = []
"""The ends of the pipe that Python writes each signal to at once, also while the main thread is stuck in C."""
log = logging.getLogger(__name__)


def _is_main_thread() -> bool:
    """No other may set a handler."""
    return threading.current_thread() is threading.main_thread()


def _handle(number: int, frame: FrameType | None) -> None:
    if not _listening:  # the last run was closed in a thread, which cannot put handlers back
        signal.signal(number, _callers_handlers.pop(number) or signal.SIG_DFL)
        signal.raise_signal(number)
        return
    if number != signal.SIGINT:  # Ctrl-C is meant for the run that is watched
        for other in _listening[:-1]:
            other.received = other.received or number
    _listening[-1].receive(number)


@contextmanager
def held_for_fork() -> Iterator[None]:
    """A process that is forked within it starts with the stop signals blocked. Here they come afterwards.

    Another thread may still take one meanwhile. An exception from its handler, in the hooks that Python runs around a
    fork, would be swallowed, and leave logging's lock held for ever.
    """
    arrived: list[int] = []
    taken = [number for number in STOP_SIGNALS if _is_main_thread() and signal.getsignal(number) is _handle]
    for number in taken:
        signal.signal(number, lambda number, _: arrived.append(number))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number in taken:
            signal.signal(number, _handle)
        for received in arrived:
            _handle(received, None)


def _take_signals() -> None:
    for number in STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup and (handler := signal.signal(number, _handle)) is not _handle:
            _callers_handlers[number] = handler
    if not _wakeup:
        _wakeup.extend(os.pipe())
        for end in _wakeup:
            os.set_blocking(end, False)
    if (taken := signal.set_wakeup_fd(_wakeup[1], warn_on_full_buffer=False)) != -1:  # as by asyncio, which keeps it
        signal.set_wakeup_fd(taken, warn_on_full_buffer=False)
    _arrived()


def _give_signals_back() -> None:
    while _callers_handlers:
        number, handler = _callers_handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if (taken := signal.set_wakeup_fd(-1)) not in _wakeup:
        signal.set_wakeup_fd(taken)


def _arrived() -> int:
    """The first stop signal since the last call, or 0."""
    with suppress(BlockingIOError, IndexError):
        return next((n for n in os.read(_wakeup[0], 4096) if n in STOP_SIGNALS and signal.getsignal(n) is _handle), 0)
    return 0


class StopSignals:
    """While there is unsaved training, a signal is noted for the step's end. At other times it raises at once."""

    def __init__(self) -> None:
        self.received = 0
        self.has_work_to_save = False
        self.is_callers_turn = False
        """Meanwhile, a Ctrl-C in a notebook is the caller's."""
        self._had_ctrl_c = False
        self._terminals = [stream for stream in (1, 2) if os.isatty(stream)]
        self._modules, self._next_look = 0, 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        closed = threading.Event()
        _listening.append(self)
        if _is_main_thread():
            _take_signals()
        if launcher.is_launched():
            threading.Thread(target=self._watch_launcher, args=(closed,), daemon=True).start()
        try:
            yield
        finally:
            closed.set()
            if _is_main_thread() and _listening == [self]:  # a generator may end in another thread than it began in
                _give_signals_back()
            _listening.remove(self)

    def take_back(self) -> None:
        """Put our handlers in again, after an import and once a second: pycolmap, for one, replaces them from C."""
        if len(sys.modules) == self._modules and time.monotonic() < self._next_look:
            return
        self._modules, self._next_look = len(sys.modules), time.monotonic() + 1
        if not _is_main_thread():
            return
        for number in list(_callers_handlers):
            other = signal.getsignal(number)
            if other is not _handle:
                _callers_handlers[number] = other
                if number == signal.SIGUSR1 or (number == signal.SIGHUP and other == signal.SIG_IGN):
                    del _callers_handlers[number]  # that is the user's choice, and loses no work
                    continue
                log.warning(
                    f"{getattr(other, '__qualname__', other)!s} was set to handle {signal.Signals(number).name}. "
                    "The run takes that signal back until it ends, so that it can save first."
                )
            signal.signal(number, _handle)

    def pending(self) -> int:
        """A stop signal that has come, even if its handler could not run yet. For another thread."""
        return self.received or _arrived()

    def end_callers_turn(self) -> None:
        self.is_callers_turn = False
        if _listening[-1] is not self:
            _listening.sort(key=lambda other: other is self)

    def receive(self, number: int) -> None:
        for stream in self._terminals:
            if number == signal.SIGHUP and not os.isatty(stream):  # or the next `print` would raise in mid-step
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        is_interactive = "ipykernel" in sys.modules or hasattr(sys, "ps1")
        if number == signal.SIGINT and is_interactive and (self.is_callers_turn or self._had_ctrl_c):
            raise KeyboardInterrupt  # meant for the user's own cell, and never worth their interpreter
        # One Ctrl-C can arrive as SIGINT and then, from `accelerate launch`, as SIGTERM. torchrun instead passes
        # on the first as SIGINT and the second as SIGTERM.
        is_repeat = number == signal.SIGINT or (number == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ)
        if self._had_ctrl_c and is_repeat:
            os._exit(128 + signal.SIGINT)
        self._had_ctrl_c |= number == signal.SIGINT
        is_first = not self.received
        self.received = self.received or number
        if is_first and not self.has_work_to_save:
            raise Interrupted(number)

    def _watch_launcher(self, closed: threading.Event) -> None:
        while not launcher.is_gone():
            if closed.wait(0.1):
                return
        self.received = self.received or signal.SIGHUP
        # With nothing to save, go now: an orphan that waits for its peers could join those of the next launch.
        if any(other.has_work_to_save for other in _listening) and closed.wait(ORPHAN_GRACE_SECONDS):
            return
        os._exit(128 + signal.SIGHUP)
