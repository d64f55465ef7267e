"""A run is a guest in its process: what it changes process-wide holds only while its own code runs."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator


@dataclass
class _Setting:
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    waiting: Any
    """The value of whichever side is not running."""

    def swap(self) -> None:
        standing = self.read()
        self.write(self.waiting)
        self.waiting = standing


class Guest:
    """Keeps the caller's random generators and settings, and hands them back at each yield and at the end."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._settings: list[_Setting] = []
        self._own_numpy = np.random.MT19937(0)

    def __enter__(self) -> "Guest":
        # NumPy's whole state, with its cached normal number, is too slow to copy at each yield.
        self._numpy_at_start = np.random.get_state(legacy=False)
        self._take_generators()
        return self

    def __exit__(self, *_: object) -> None:
        self._leave()
        if repr(get_bit_generator().state["state"]) == repr(self._numpy_at_start["state"]):
            np.random.set_state(self._numpy_at_start)

    def use_device(self, device: torch.device) -> None:
        self.device = device
        self._take_device_generator()

    def change(self, read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
        """Give a process-wide setting this value, for as long as the run's code runs."""
        self._settings.append(_Setting(read, write, value))
        self._settings[-1].swap()

    def change_attribute(self, owner: Any, name: str, value: Any) -> None:
        self.change(lambda: getattr(owner, name), lambda new: setattr(owner, name, new), value)

    @contextmanager
    def stepped_aside(self) -> Iterator[None]:
        """Within it, the process is the caller's. The run must seed its generators afterwards."""
        self._leave()
        try:
            yield
        finally:
            self._return()

    @contextmanager
    def stepped_in(self) -> Iterator[None]:
        """For a moment within the caller's turn, the process is the run's."""
        self._return()
        try:
            yield
        finally:
            self._leave()

    def _return(self) -> None:
        self._take_generators()
        for setting in self._settings:
            setting.swap()

    def _take_generators(self) -> None:
        self._callers = random.getstate(), get_bit_generator(), torch.get_rng_state()
        set_bit_generator(self._own_numpy)
        self._take_device_generator()

    def _take_device_generator(self) -> None:
        if self.device.type != "cpu":
            self._callers_on_device = torch.get_device_module(self.device).get_rng_state(self.device)

    def _leave(self) -> None:
        for setting in reversed(self._settings):
            setting.swap()
        python, numpy, host = self._callers
        random.setstate(python)
        set_bit_generator(numpy)
        torch.set_rng_state(host)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self._callers_on_device, self.device)
