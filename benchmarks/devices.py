"""The device that the benchmarks run on. With STAND_IN set, that is the tests' stand-in, and all sizes are toys."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

IS_TOY = "STAND_IN" in os.environ
if IS_TOY:
    sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/gpu")]
    import stand_in

    stand_in.install()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def kernel_times(work: Callable[[], object], repeats: int) -> list[tuple[str, float, float]]:
    """Each kernel's name, seconds and launches in one of the work's repeats, the slowest first."""
    kind = "CPU" if IS_TOY else "CUDA"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        work()
        wait()
    events = [event for event in profile.key_averages() if event.device_type.name == "CUDA"]
    times = [(event.key, event.device_time_total / 1e6 / repeats, event.count / repeats) for event in events]
    return sorted(times, key=lambda row: -row[1])
