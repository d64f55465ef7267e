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
"""A phase listens within the run that it is part of."""


class StopSignals:
    """While there is unsaved training, a signal is noted for the next vote. At other times it raises at once."""

    def __init__(self) -> None:
        self.received = 0
        self.has_work_to_save = False
        self.is_paused = False
        self._had_ctrl_c = False
        self._previous: dict[int, Any] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        closed = threading.Event()
        _listening.append(self)
        if launcher.is_launched():
            threading.Thread(target=self._watch_launcher, args=(closed,), daemon=True).start()
        try:
            yield
        finally:
            closed.set()
            _listening.remove(self)
            if threading.current_thread() is threading.main_thread():
                for number, handler in self._previous.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_interactive = "ipykernel" in sys.modules or hasattr(sys, "ps1")
        if number == signal.SIGINT and is_interactive and (self.is_paused or self._had_ctrl_c):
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
