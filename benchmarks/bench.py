"""Ratios of time and memory, each from loops that take turns within this one run: `make bench`."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import tyro
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from devices import DEVICE, IS_TOY
from loops import LOOPS, ON_GPUS
from turns import HandOver, take_turns
from works import LOG_EVERY, WORKS, Timed, Work

import accel_train
from accel_train.base.files import partial_path
from accel_train.storage import checkpoints as store

HERE = Path(__file__).parent
TRAIN = [HERE.parent / "train.py", f"{HERE}/works.py:Work"]
Part = Literal["steps", "gpu-steps", "processes", "checkpoint", "start"]


def compare(title: str, contenders: dict[str, Callable[[Path], dict[str, float]]], rounds: int) -> None:
    """Each contender gives {what: amount}. Prints the medians, and by rounds the ratio to the first contender's."""
    taken: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                AcceleratorState._reset_state(reset_partial_state=True)
                taken[name].append(measure(Path(folder) / "run"))
    print(f"\n{title}")
    first = next(iter(taken.values()))
    for name, own in taken.items():
        cells = []
        for what in own[0]:
            ratios = [mine[what] / theirs[what] for mine, theirs in zip(own, first, strict=True)]
            amount, spread = statistics.median(row[what] for row in own), f"{min(ratios):.2f}–{max(ratios):.2f}"
            cells.append(f"{amount:9.4g} {what}  {statistics.median(ratios):.2f}× ({spread})")
        print(f"  {name:32}{'  '.join(cells)}", flush=True)


def run_loop(loop: str, work: str, folder: Path, hand_over: HandOver) -> None:
    def after_stretch(seconds: float) -> None:
        if DEVICE == "cuda":  # where the time may run out before the summary
            print(f"    {work}, {loop}: {1000 * seconds:.4g} ms", file=sys.stderr, flush=True)
        hand_over(seconds)

    WORKS[work].steps, Timed.after_stretch = 10**6, after_stretch
    multiprocessing.set_start_method("fork", force=True)  # or a DataLoader would spawn its workers
    if DEVICE == "cuda":
        torch.set_num_threads(1)  # so many processes start at once
    (LOOPS | ON_GPUS)[loop](work, folder)


def time_per_step(work: str, stretches: int, loops: Sequence[str]) -> bool:
    """Returns whether every loop has run."""
    turns = take_turns({name: partial(run_loop, name, work) for name in loops}, 1 + stretches, start_together=True)
    taken = {name: seconds[1:] for name, seconds in turns.items() if len(seconds) > stretches}
    print(f"\n{work}: median time per step on {DEVICE}; and the median and quartiles of the turns' ratios")
    first = next(iter(taken.values()), [])
    for name, own in taken.items():
        low, middle, high = statistics.quantiles(a / b for a, b in zip(own, first, strict=True))
        print(f"  {name:32}{1000 * statistics.median(own):9.4g} ms   {middle:.2f}× ({low:.2f}–{high:.2f})", flush=True)
    if failed := [name for name in loops if name not in taken]:
        print(f"  failed: {', '.join(failed)}", flush=True)
    return not failed


def on_processes(processes: int, flags: str, folder: Path) -> dict[str, float]:
    """The transformer on one thread each, with two micro-batches per process and step."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    flags += f" --task.name transformer --batch-size {32 * processes} --micro-batch-size 16 --log.every 5 --steps 50"
    command = [*launch, *TRAIN, "--out", folder, *flags.split()]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.PIPE)
    records = [json.loads(line) for line in (folder / "metrics.jsonl").open()]
    speed = statistics.median(record["perf/samples_per_second"] for record in records[1:])
    return {"samples/s": speed, "MB": 1000 * records[-1]["perf/peak_memory_gb"]}


def two_processes(rounds: int) -> None:
    contenders = {"one process": (1, ""), "two": (2, ""), "two, with exact sums": (2, "--distributed.exact-sum")}
    compare("transformer", {name: partial(on_processes, *how) for name, how in contenders.items()}, rounds)


def checkpoint_stall(rounds: int) -> None:
    task = Work(ballast=10**9 // 12)  # weights and Adam's two moments, of four bytes each

    def save_state(folder):
        accelerator, model = Accelerator(), task.build_model()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step()
        stalls = []
        for number in range(2):
            began = time.perf_counter()
            accelerator.save_state(folder / str(number))
            stalls.append(time.perf_counter() - began)
        return {"s, first": stalls[0], "s, later": stalls[1]}

    def ours(folder):
        stalls, asked = [], False
        for step in accel_train.run(task, accel_train.configure(task, out=folder, steps=10**6)):
            gaps = [b - a for a, b in zip(step.model.starts, step.model.starts[1:], strict=False)]
            if asked:
                stalls.append(gaps[-1] - min(gaps))
            # The next save is asked for once the last one is on the disk.
            asked = len(gaps) >= 3 and len(store.list_checkpoints(folder / "checkpoints")) == len(stalls)
            if len(stalls) == 2:
                step.request_stop()
            elif asked:
                step.request_save()
        return {"s, first": stalls[0], "s, later": stalls[1]}

    compare(
        "a checkpoint of 1 GB: how long training stands still", {"save_state": save_state, "accel-train": ours}, rounds
    )


def run_script(*command, leave=True):
    # Installed packages have their bytecode, so a checkout gets to keep its own too.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    if leave:
        env["LEAVE_AT_FIRST_STEP"] = "yes"
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], env=env, check=True, stdout=subprocess.PIPE)
    return {"s": time.perf_counter() - began, "MB": int(done.stdout.split()[-1]) / 1000} if leave else {}


def stopped_at(step: int, folder: Path) -> list:
    """A run that looks as if it had come this far, with all the history of that. Gives its flags."""
    for taken in accel_train.run(Work(), accel_train.configure(Work(), out=folder, steps=2 * step)):
        if taken.step == LOG_EVERY:
            taken.request_stop()
    [path] = store.list_checkpoints(folder / "checkpoints")
    manifest, later = store.read_manifest(path), path.with_name(store.checkpoint_name(step))
    unsealed = path.rename(partial_path(later))
    record = json.loads((unsealed / "metrics.jsonl").read_text())
    lines = "".join(json.dumps(record | {"step": n}) + "\n" for n in range(LOG_EVERY, step + 1, LOG_EVERY))
    (unsealed / "metrics.jsonl").write_text(lines)
    manifest["state"]["step"], manifest["history"]["records"] = step, len(lines)
    for name in (store.MANIFEST, store.CHECKSUMS):
        (unsealed / name).unlink()
    store.commit(later, manifest, {})
    return ["--steps", 2 * step]


def start_up(rounds: int) -> None:
    def ours(flags_for):
        return lambda folder: run_script(*TRAIN, "--out", folder, *flags_for(folder))

    plain = {"plain Accelerate": lambda folder: run_script(HERE / "plain_start.py", folder)}
    compare("start to first step", plain | {"accel-train": ours(lambda _: [])}, rounds)
    sizes = {"10⁴ samples": ours(lambda _: ["--task.samples", 10**4]), "10⁹": ours(lambda _: ["--task.samples", 10**9])}
    compare("start, by the size of the data", sizes, rounds)
    steps = {f"at step {step:,}": ours(lambda folder, step=step: stopped_at(step, folder)) for step in (100, 10**6)}
    compare("resume, to its first step", steps, rounds)

    def whole(steps):
        def measure(folder):
            run_script(*TRAIN, "--out", folder, "--steps", steps, "--checkpoint.every", 500, leave=False)
            return {
                "MB": 1000 * json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["perf/peak_memory_gb"]
            }

        return measure

    compare("peak memory, by the length of the run", {"1,000 steps": whole(1000), "10,000": whole(10_000)}, 1)


def bench(
    parts: tuple[Part, ...] = ("steps", "processes", "checkpoint", "start"),
    rounds: int = 7,
    loops: tuple[str, ...] = (),
    works: tuple[str, ...] = (),
) -> None:
    """Without `loops` or `works`, it takes all that suit the part."""
    have_run = []
    if "steps" in parts:
        for work in works or ("mlp", "mlp-tensors", "transformer"):
            have_run.append(time_per_step(work, (15 if "mlp" in work else 3) * rounds, loops or list(LOOPS)))
    if "gpu-steps" in parts:
        for work in works or ("mlp", "poser", "gpt2", "resnet"):
            have_run.append(time_per_step(work, 2 if IS_TOY else 4, loops or [*LOOPS, *ON_GPUS]))
    for part, function in {"processes": two_processes, "checkpoint": checkpoint_stall, "start": start_up}.items():
        if part in parts:
            function(rounds)
    sys.exit(not all(have_run))


if __name__ == "__main__":
    tyro.cli(bench)
