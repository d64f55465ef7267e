"""What bf16 and --compile gain or lose on each recipe's built-in input. The three take turns, a stretch at a time."""

import os
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import tyro
from turns import HandOver, take_turns

import accel_train
from accel_train.config.task_lookup import RECIPES

MODES = {"fp32": "--precision no", "bf16": "--precision bf16", "--compile": "--precision no --compile"}
QUIET = "--eval.every None --checkpoint.never --log.level warning"
STRETCH = 10


def train(recipe: str, flags: str, steps: int, folder: Path, hand_over: HandOver) -> None:
    """Hands over the seconds of each stretch, and its mean loss."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"  # as on a first launch
    arguments = ["--out", f"{folder}/run", *f"{flags} {QUIET} --steps {steps + 1}".split()]
    with accel_train.command(recipe, arguments) as (task, config):
        run = accel_train.run(task, config)
        while True:
            began = time.perf_counter()
            loss = statistics.mean(next(run).loss for _ in range(STRETCH))
            hand_over((time.perf_counter() - began, loss))


def gains(recipes: tuple[str, ...] = tuple(RECIPES), steps: int = 300) -> None:
    print(f"On {'a GPU' if torch.cuda.is_available() else f'{torch.get_num_threads()} threads'}, {steps} steps each")
    for recipe in recipes:
        contenders = {mode: partial(train, recipe, flags, steps) for mode, flags in MODES.items()}
        taken = take_turns(contenders, steps // STRETCH)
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
