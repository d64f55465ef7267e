"""What bf16 and --compile gain or lose on each recipe's built-in input. The three take turns, a stretch at a time."""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch
import tyro

import accel_train
from accel_train.flags import parse_command
from accel_train.lookup import RECIPES

MODES = {"fp32": "--precision no", "bf16": "--precision bf16", "--compile": "--precision no --compile"}
QUIET = "--eval.every None --checkpoint.never --log.level warning"
STRETCH = 10

run = None  # each process has one


def start(recipe: str, folder: str, flags: str) -> None:
    global run
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"  # as on a first launch
    run = accel_train.run(*parse_command(["--out", f"{folder}/run", *flags.split()], recipe))


def advance() -> tuple[float, float]:
    """The seconds of a stretch, and its mean loss."""
    began = time.perf_counter()
    loss = statistics.mean(next(run).loss for _ in range(STRETCH))
    return time.perf_counter() - began, loss


def stop() -> None:
    run.close()


def measure(recipe: str, steps: int) -> dict[str, list[tuple[float, float]]]:
    with ExitStack() as stack:
        processes, taken = {}, {mode: [] for mode in MODES}
        for mode, flags in MODES.items():
            settings = (
                recipe,
                stack.enter_context(tempfile.TemporaryDirectory()),
                f"{flags} {QUIET} --steps {steps + 1}",
            )
            processes[mode] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, settings)
            stack.enter_context(processes[mode])
        for _ in range(steps // STRETCH):
            for mode, process in processes.items():
                taken[mode].append(process.submit(advance).result())
        for process in processes.values():
            process.submit(stop).result()
    return taken


def gains(recipes: tuple[str, ...] = tuple(RECIPES), steps: int = 300) -> None:
    print(f"On {'a GPU' if torch.cuda.is_available() else f'{torch.get_num_threads()} threads'}, {steps} steps each")
    for recipe in recipes:
        taken = measure(recipe, steps)
        late = {mode: stretches[len(stretches) // 2 :] for mode, stretches in taken.items()}
        for mode, stretches in late.items():
            seconds, losses = zip(*stretches, strict=True)
            ratios = [own / plain for own, (plain, _) in zip(seconds, late["fp32"], strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            print(
                f"{recipe:10} {mode:10} {1000 * statistics.median(seconds) / STRETCH:6.1f} ms per step"
                f"  {middle:.2f}× ({low:.2f}–{high:.2f})  {sum(own for own, _ in taken[mode]):4.0f} s in all"
                f"  loss {statistics.mean(losses):.4g}",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(gains)
