"""Turn signals, and the loss of the launcher, into a request to stop."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from accel_train.base import launcher
from accel_train.base.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
ORPHAN_GRACE_SECONDS = 120.0


_listening: list["StopSignals"] = []
"""Every open launch of this process. The one that ran last stands last."""
_callers_handlers: dict[int, Any] = {}


def _handle(number: int, frame: FrameType | None) -> None:
    if not _listening:  # the last run was closed in a thread, which cannot put handlers back
        signal.signal(number, _callers_handlers.pop(number) or signal.SIG_DFL)
        signal.raise_signal(number)
        return
    for other in _listening[:-1] if number != signal.SIGINT else ():  # Ctrl-C is meant for the run that is watched
        other.received = other.received or number
    _listening[-1].receive(number)


class StopSignals:
    """While there is unsaved training, a signal is noted for the step's end. At other times it raises at once."""

    def __init__(self) -> None:
        self.received = 0
        self.has_work_to_save = False
        self._is_paused = self._had_ctrl_c = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main_thread, closed = threading.current_thread() is threading.main_thread(), threading.Event()
        _listening.append(self)
        for number in STOP_SIGNALS if is_main_thread else ():
            if (handler := signal.signal(number, _handle)) is not _handle:
                _callers_handlers[number] = handler
        if launcher.is_launched():
            threading.Thread(target=self._watch_launcher, args=(closed,), daemon=True).start()
        try:
            yield
        finally:
            closed.set()
            while is_main_thread and _listening == [self] and _callers_handlers:
                taken, handler = _callers_handlers.popitem()
                signal.signal(taken, signal.SIG_DFL if handler is None else handler)
            _listening.remove(self)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the caller has the turn, a Ctrl-C in a notebook is its own."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            _listening.sort(key=lambda other: other is self)

    def receive(self, number: int) -> None:
        is_interactive = "ipykernel" in sys.modules or hasattr(sys, "ps1")
        if number == signal.SIGINT and is_interactive and (self._is_paused or self._had_ctrl_c):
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
