"""Training time, which leaves out evaluation and the caller's turn."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from accel_train.runtime.watchdog import Watchdog


class Clock:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._start = watchdog, time.perf_counter()
        self._waited = self._forward = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event, int]] = []

    def lap(self) -> float:
        start, self._start = self._start, time.perf_counter()
        return self._start - start

    def leave_out(self, seconds: float) -> None:
        self._start += seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with self._watchdog.outside_steps():
                yield
        finally:
            self.leave_out(time.perf_counter() - began)

    def add_wait_for_data(self, seconds: float) -> None:
        self._waited += seconds

    def take_wait_for_data(self) -> float:
        waited, self._waited = self._waited, 0.0
        return waited

    @contextmanager
    def timing_forward(self, device: torch.device, stands_for: int) -> Iterator[None]:
        """A forward pass waits for no other process, so its time shows a slow one. A GPU times itself, with no wait."""
        if device.type == "cuda":
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._events.append((start, end, stands_for))
        else:
            began = time.perf_counter()
            yield
            self._forward += stands_for * (time.perf_counter() - began)

    def take_forward_seconds(self) -> float:
        """After the step's wait for the device, when its events have passed."""
        on_device = sum(count * start.elapsed_time(end) / 1000 for start, end, count in self._events if end.query())
        seconds, self._forward, self._events = self._forward + on_device, 0.0, []
        return seconds
