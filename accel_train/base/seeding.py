"""Keyed random numbers: what is drawn depends on where the run stands, never on what was drawn before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_key(*parts: int | str | None) -> int:
    """63 well-mixed bits. Stored runs depend on this function: it must never change."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator_states() -> tuple[object, ...]:
    """Comparable states of the host's generators, to see whether some code draws from them."""
    numpy_state = np.random.get_state()
    return random.getstate(), repr(numpy_state[2:]), bytes(numpy_state[1]), bytes(torch.get_rng_state().tolist())  # type: ignore[index]


def seed_generators(key: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy, torch's CPU generator and that of `device`."""
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)  # torch.manual_seed visits every backend, and takes 100 times as long
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(key)


@contextmanager
def generators_kept(device: torch.device | None = None) -> Iterator[None]:
    """Whatever is seeded or drawn within it, the generators go on afterwards from where they stood."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
