"""Draw configurations at random, kill each at random moments until it finishes, and compare it with a run left alone.

python benchmarks/soak.py --kills 1000
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from launching import Job, assert_close, assert_same_run, weights

from accel_train.storage.run_folder import is_finished

FLAGS = (
    "--steps 40 --task.dropout 0.2 --task.noise 0.1 --log.every 3 --eval.every 10 --checkpoint.every 2 "
    "--checkpoint.keep 2 --log.level warning"
)
TASKS = {
    "growth, mixture and task state": "Everything --eval.best val/a/mse --task.test-size 9",
    "plain": "Measured --eval.best mse --task.test-size 9",
    "stream": "Streamed",
    "self-sharding stream": "Streamed --task.sharded",
    "batch sampler": "Sampled --eval.best mse",
    "batch sampler and torch scheduler": "Scheduled",
    "contrastive": "Contrastive",
}
SIGNALS = [signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT]
KILLS_PER_CONFIGURATION = 20


@dataclass(frozen=True)
class Configuration:
    task: str
    flags: str
    processes: int
    traits: list[str]


def draw_configuration(chance: random.Random) -> Configuration:
    kind, processes = chance.choice(list(TASKS)), chance.choice([1, 2])
    task, _, own = TASKS[kind].partition(" ")
    precision, workers = chance.choice(["no", "no", "bf16", "fp16"]), chance.choice([0, 0, 1, 2])
    can_shard = processes == 2 and precision != "fp16" and task not in ("Everything", "Contrastive")
    can_be_exact = precision != "fp16" and kind in ("plain", "stream", "batch sampler")
    options = {
        "sharding": can_shard and chance.random() < 0.5 and "--distributed.shard",
        "EMA": chance.random() < 0.5 and "--ema-decay 0.9",
        "phases": chance.random() < 0.25 and "--phases warm steps=1,freeze=[body] tune steps=1",
        "schedule": task != "Scheduled" and chance.random() < 0.5 and "--optim.schedule cosine --optim.warmup 5",
        "batch norm": task not in ("Sampled", "Scheduled") and chance.random() < 0.3 and "--task.batch-norm",
    }
    if can_be_exact and not (options["sharding"] or options["batch norm"]) and chance.random() < 0.3:
        options["exact sums"] = "--distributed.exact-sum"
    split = "--micro-batches 2" + ("" if "sampler" in kind else " --batch-size 16")
    flags = [FLAGS, own, split, f"--precision {precision} --workers {workers}", *filter(None, options.values())]
    traits = [kind, f"{processes} process(es)", f"precision {precision}", f"{workers} worker(s)"]
    return Configuration(task, " ".join(flags), processes, traits + [name for name in options if options[name]])


def launch(drawn: Configuration, out: Path, after: float, number: int, chance: random.Random) -> bool:
    """Send the signal to one process or to all, after that many seconds. Returns whether the run was cut short."""
    job = Job(drawn.task, out, drawn.flags, drawn.processes)
    if _has_one_ended(job, after):
        job.succeed()
        return False
    for process in chance.sample(job.processes, chance.randint(1, drawn.processes)):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
    assert _has_one_ended(job, 120), f"It does not stop:\n{job.output}"
    job.kill()  # as a launcher ends the others
    return not is_finished(out)


def _has_one_ended(job: Job, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while all(process.poll() is None for process in job.processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def soak(kills: int = 1000, seed: int = 0, folder: Path | None = None) -> None:
    chance, folder, tally = random.Random(seed), folder or Path(tempfile.mkdtemp(prefix="soak-")), Counter()
    reference, out = folder / "reference", folder / "killed"
    Job("Regression", folder / "warm-up", "--steps 1").succeed()  # so that the imports are not timed
    while tally["kills"] < kills:
        drawn, began = draw_configuration(chance), time.monotonic()
        print(f"{tally['kills']} kills; now {drawn.processes} × {drawn.task} {drawn.flags}", flush=True)
        Job(drawn.task, reference, drawn.flags, drawn.processes).succeed()
        duration, goal = time.monotonic() - began, min(kills, tally["kills"] + KILLS_PER_CONFIGURATION)
        while tally["kills"] < goal:
            while True:
                number = chance.choice(SIGNALS)
                after = chance.uniform(0.05, 0.45) * duration if tally["kills"] < goal else 600
                if not launch(drawn, out, after, number, chance):
                    break
                tally.update(["kills", number.name])
                tally["kills that left a half-written file"] += any(out.rglob("*.partial"))
            assert_same_run(out, reference)
            if "--eval.best" in drawn.flags:
                assert_close(weights(out, "best.safetensors"), weights(reference, "best.safetensors"), tolerance=0)
            assert not any(out.rglob("damaged-*"))
            tally["bit-identical runs"] += 1
            shutil.rmtree(out)
        tally.update(["configurations", *drawn.traits])
        shutil.rmtree(reference)
    print(*(f"{count:6} {what}" for what, count in sorted(tally.items())), sep="\n")


if __name__ == "__main__":
    tyro.cli(soak)
