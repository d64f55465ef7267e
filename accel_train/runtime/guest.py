"""A run is a guest in its process: what it changes process-wide holds only while its own code runs."""

import pickle
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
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


def _swap(settings: Iterable[_Setting]) -> None:
    for setting in settings:
        if (standing := setting.read()) != setting.waiting:
            setting.write(setting.waiting)
            setting.waiting = standing


class Guest:
    """Keeps the caller's random generators and settings, and hands them back at each yield and at the end."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._settings: list[_Setting] = []
        self._own_numpy = np.random.MT19937(0)

    def __enter__(self) -> "Guest":
        # NumPy's whole state, with its cached normal number, is too slow to copy at each yield.
        self._numpy_at_start = np.random.get_state(legacy=False)
        self.step_in()
        return self

    def __exit__(self, *_: object) -> None:
        self.step_aside()
        if pickle.dumps(get_bit_generator().state["state"]) == pickle.dumps(self._numpy_at_start["state"]):
            np.random.set_state(self._numpy_at_start)

    def use_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            self._device, self._module = device, torch.get_device_module(device)
            self._callers_on_device = self._module.get_rng_state(device)

    def change(self, read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
        """Give a process-wide setting this value, for as long as the run's code runs."""
        self._settings.append(_Setting(read, write, value))
        _swap(self._settings[-1:])

    def change_attribute(self, owner: Any, name: str, value: Any) -> None:
        self.change(partial(getattr, owner, name), partial(setattr, owner, name), value)

    def step_in(self) -> None:
        """From here on the process is the run's, which must seed its generators."""
        self._callers = random.getstate(), get_bit_generator(), torch.default_generator.get_state()
        set_bit_generator(self._own_numpy)
        if self._device:
            self._callers_on_device = self._module.get_rng_state(self._device)
        _swap(self._settings)

    def step_aside(self) -> None:
        """From here on the process is the caller's."""
        _swap(reversed(self._settings))
        python, numpy, host = self._callers
        random.setstate(python)
        set_bit_generator(numpy)
        torch.default_generator.set_state(host)
        if self._device:
            self._module.set_rng_state(self._callers_on_device, self._device)
