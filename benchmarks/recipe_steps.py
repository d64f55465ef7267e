"""Each recipe's step on a GPU: its time, the share of that in which the GPU works, and its slowest kernels."""

import tempfile
import time
import traceback
from contextlib import closing
from itertools import islice

import torch
import tyro
from devices import IS_TOY, kernel_times, wait

import accel_train
from accel_train.commands.flags import parse_command

RECIPES = ("splat", "radiance", "surface", "sdf", "multiview", "motion", "text")
WARM_UP, TIMED, PROFILED = (1, 1, 1) if IS_TOY else (20, 30, 3)


def measure(recipe: str) -> str:
    flags = ["--log.level", "warning", "--checkpoint.never"]
    if IS_TOY:
        from device_runs import SMALL_RECIPES

        flags += SMALL_RECIPES[recipe].split()
    with (
        tempfile.TemporaryDirectory() as out,
        closing(accel_train.run(*parse_command([recipe, "--out", out, *flags], recipe))) as steps,
    ):

        def take(count: int) -> None:
            list(islice(steps, count))
            wait()

        torch.cuda.reset_peak_memory_stats()
        take(WARM_UP)
        began = time.perf_counter()
        take(TIMED)
        seconds = (time.perf_counter() - began) / TIMED
        kernels = kernel_times(lambda: take(PROFILED), PROFILED)
    slowest = "; ".join(f"{name[:48]} {1000 * own:.2f}" for name, own, _ in kernels[:3])
    busy, count = sum(own for _, own, _ in kernels) / seconds, sum(launches for *_, launches in kernels)
    return (
        f"  {recipe:10}{1000 * seconds:8.2f} ms  GPU busy {busy:4.0%}{count:6.0f} kernels"
        f"{torch.cuda.max_memory_allocated() / 1e9:6.1f} GB  {slowest}"
    )


def main(recipes: tuple[str, ...] = RECIPES) -> None:
    """On the built-in inputs, early in a run."""
    has_failed = False
    for recipe in recipes:
        try:
            print(measure(recipe), flush=True)
        except Exception:
            has_failed = True
            print(f"  {recipe} failed: {traceback.format_exc()[-1200:]}", flush=True)
    raise SystemExit(has_failed)


if __name__ == "__main__":
    tyro.cli(main)
