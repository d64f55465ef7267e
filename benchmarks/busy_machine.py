"""Steps per second of `radiance`, alone and beside four busy loops, under each way for OpenMP's threads to wait.

python benchmarks/busy_machine.py
"""

import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import tyro
from turns import take_turns

WAYS = {
    "OpenMP's default": {"GOMP_SPINCOUNT": "300000"},
    "OMP_WAIT_POLICY=PASSIVE": {"OMP_WAIT_POLICY": "PASSIVE"},
    "accel-train": {},
}


def train(environment, loops, seconds, folder, hand_over):
    os.environ.update(environment)
    import accel_train  # now that the environment is set

    with accel_train.command("radiance", ["--out", f"{folder}", "--steps", "1e6", "--log.level", "warning"]) as parsed:
        steps = accel_train.run(*parsed)
        next(steps)
        while True:
            with ExitStack() as stack:
                for _ in range(loops):
                    stack.callback(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]).kill)
                began, count = time.perf_counter(), 0
                while time.perf_counter() - began < seconds:
                    count += bool(next(steps))
                speed = count / (time.perf_counter() - began)
            hand_over(speed)


def busy_machine(turns: int = 8, seconds: float = 1.0, spins: tuple[int, ...] = ()) -> None:
    """`spins` are other values of GOMP_SPINCOUNT to try."""
    ways = WAYS | {f"{count} spins": {"GOMP_SPINCOUNT": str(count)} for count in spins}
    for loops in (0, 4):
        taken = take_turns({name: partial(train, way, loops, seconds) for name, way in ways.items()}, turns)
        for name, speeds in taken.items():
            print(f"{loops} busy loops  {name:26}{statistics.median(speeds):6.1f} steps/s", flush=True)


if __name__ == "__main__":
    tyro.cli(busy_machine)
