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

    def hand_over(self) -> None:
        """From here on other code has the process: the user's, or another run."""
        self.watchdog.begin_callers_turn()
        self.guest.step_aside()
        self.signals.is_callers_turn = True

    def take_over(self) -> None:
        self.signals.end_callers_turn()
        self.guest.step_in()
        self.watchdog.end_callers_turn()
        self.logs.take_lines()

    @contextmanager
    def callers(self) -> Iterator[None]:
        self.hand_over()
        try:
            yield
        finally:
            self.take_over()
