"""What bf16 and --compile gain or lose on each recipe's built-in input."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import tyro

import accel_train
from accel_train.lookup import RECIPES

MODES = {"fp32": [], "bf16": ["--precision", "bf16"], "--compile": ["--compile"]}
STRETCH = 20


def measure(recipe: str, flags: list[str], steps: int) -> tuple[float, float, float]:
    """Seconds for all steps; and of the last third, its quietest seconds per step and its mean loss."""
    clock, losses = [], []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"  # as on a first launch
        quiet = ["--eval.every", "None", "--checkpoint.never", "--log.level", "error", "--precision", "no"]
        arguments = [recipe, "--out", f"{folder}/run", "--steps", str(steps + 1), *quiet, *flags]
        with accel_train.command(arguments=arguments) as parsed, contextlib.closing(accel_train.run(*parsed)) as run:
            began = time.perf_counter()
            for step in run:
                clock.append(time.perf_counter())
                losses.append(step.loss)
                if step.step == steps:
                    break
    late = clock[-steps // 3 :]
    quietest = min(last - first for first, last in zip(late, late[STRETCH:], strict=False)) / STRETCH
    return clock[-1] - began, quietest, statistics.mean(losses[-steps // 3 :])


def gains(recipes: tuple[str, ...] = tuple(RECIPES), steps: int = 300) -> None:
    print(f"On {'a GPU' if torch.cuda.is_available() else f'{torch.get_num_threads()} threads'}, {steps} steps each")
    for recipe in recipes:
        rows = {}
        for mode, flags in MODES.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                total, per_step, loss = rows[mode] = fresh.submit(measure, recipe, flags, steps).result()
            print(
                f"{recipe:10} {mode:10} {1000 * per_step:7.1f} ms per step ({per_step / rows['fp32'][1]:.2f}×)"
                f"  {total:5.0f} s in all  loss {loss:.4g}",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(gains)
