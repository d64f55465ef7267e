"""Take turns with the caller of a run's generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from accel_train.runtime.guest import Guest
from accel_train.runtime.logs import Logs
from accel_train.runtime.signals import StopSignals
from accel_train.runtime.watchdog import Watchdog


@dataclass(frozen=True)
class Turns:
    """All that a launch holds of its process."""

    guest: Guest
    signals: StopSignals
    logs: Logs
    watchdog: Watchdog

    @contextmanager
    def callers(self) -> Iterator[None]:
        """Within it, other code has the process: the user's, or another run."""
        try:
            with self.signals.paused(), self.guest.stepped_aside(), self.watchdog.outside_steps(is_callers_turn=True):
                yield
        finally:
            self.logs.take_lines()
