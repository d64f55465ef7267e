"""Draw tasks and settings at random, and hold each run to the laws of tests/generated.

python benchmarks/draws.py --count 2000

With TMPDIR=/dev/shm, its many checkpoints do not wait for a disk.
"""

import gc
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tyro

os.environ.update(ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from generated.drawing import Draw, draw
from generated.laws import hold_to_the_laws
from launching import skip_charts


def drawn_from(seed: int) -> Draw:
    """One in ten runs on two processes, and one in a hundred each is compiled, and on the stand-in for a GPU."""
    return draw(seed, *(["two"] if seed % 10 == 3 else {57: ["compile"], 81: ["stand-in"]}.get(seed % 100, [])))


def outcome_of(drawn: Draw) -> str:
    gc.collect()
    gc.freeze()  # so that no later collection goes through the imports again
    folder = Path(tempfile.mkdtemp(prefix="draw-"))
    try:
        refusal = hold_to_the_laws(drawn, folder)
    except Exception:
        print(f"\nBroken: {drawn}\n{traceback.format_exc()}Its runs are in {folder}", flush=True)
        return "broke a law"
    shutil.rmtree(folder)
    return f"refused: {refusal}" if refusal else "kept every law"


def main(count: int = 2000, first_seed: int = 0, workers: int = 2, only: str | None = None) -> None:
    """`only` is one draw, in the words that a failure prints."""
    draws = [Draw.of(only)] if only else [drawn_from(seed) for seed in range(first_seed, first_seed + count)]
    tally, began = Counter(), time.monotonic()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), skip_charts) as pool:
        for done, (drawn, outcome) in enumerate(zip(draws, pool.map(outcome_of, draws), strict=True), start=1):
            tally.update(
                [
                    outcome,
                    *(
                        f"{outcome}, with {tag}"
                        for tag in ("two", "shard", "compile", "stand-in")
                        if tag in drawn and "refused" not in outcome
                    ),
                ]
            )
            if done % 100 == 0:
                print(
                    f"{done} draws in {time.monotonic() - began:.0f} s: {tally['broke a law']} broke a law", flush=True
                )
    print(*(f"{number:6} {what}" for what, number in sorted(tally.items())), sep="\n")
    sys.exit(1 if tally["broke a law"] else 0)


if __name__ == "__main__":
    tyro.cli(main)
