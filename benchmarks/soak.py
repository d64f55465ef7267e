"""Draw runs at random, kill each at random moments until it finishes, and compare it with a run left alone.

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
from pathlib import Path

import tyro

os.environ.update(ACCELERATE_USE_CPU="true")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from generated.drawing import draw
from generated.laws import Trial
from launching import Job, assert_close, assert_same_run, weights

from accel_train.storage.run_folder import is_finished

SIGNALS = [signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT]
KILLS_PER_DRAW = 8
VERDICTS = ("The resume reproduced", "Could not compare")


class Drawn:
    """A draw of tests/generated as a command, which is longer, so that most signals come while it trains."""

    def __init__(self, seed: int, folder: Path) -> None:
        drawn = draw(seed, *(["two"] if seed % 3 == 0 else [])).without("loop").without("length")
        self.trial, self.processes = Trial(drawn, folder), 2 if "two" in drawn else 1
        every = "" if "by-epochs" in drawn else "--checkpoint.every 4"
        self.flags = f"{drawn.flags(folder / 'start')} {every} --checkpoint.keep 2 --steps 60"

    def start(self, out: Path) -> Job:
        return Job(self.trial.task, out, self.flags, self.processes)


def launch(drawn: Drawn, out: Path, after: float, number: int, chance: random.Random) -> Job:
    """Send the signal to one process or to all, after that many seconds."""
    job = drawn.start(out)
    if _has_one_ended(job, after):
        return job.succeed()
    for process in chance.sample(job.processes, chance.randint(1, drawn.processes)):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
    assert _has_one_ended(job, 120), f"It does not stop:\n{job.output}"
    job.kill()  # as a launcher ends the others
    return job


def _has_one_ended(job: Job, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while all(process.poll() is None for process in job.processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def soak(kills: int = 1000, seed: int = 0, folder: Path | None = None) -> None:
    chance, folder, tally = random.Random(seed), folder or Path(tempfile.mkdtemp(prefix="soak-")), Counter()
    Job("Regression", folder / "warm-up", "--steps 1").succeed()  # so that the imports are not timed
    while tally["kills"] < kills:
        own = folder / f"draw-{(number := chance.getrandbits(32))}"
        drawn, reference, out = Drawn(number, own), own / "reference", own / "killed"
        if drawn.trial.drawn.may_be_refused:
            continue
        print(f"{tally['kills']} kills; now {drawn.trial.drawn}", flush=True)
        drawn.trial.train_start()
        began = time.monotonic()
        drawn.start(reference).succeed()
        duration, goal = time.monotonic() - began, min(kills, tally["kills"] + KILLS_PER_DRAW)
        while tally["kills"] < goal:
            while not is_finished(out):
                sent = chance.choice(SIGNALS)
                after = chance.uniform(0.15, 0.65) * duration if tally["kills"] < goal else 600
                said = launch(drawn, out, after, sent, chance).output
                assert "does not reproduce" not in said, said
                tally.update(f"resumes that said: {verdict}" for verdict in VERDICTS if verdict in said)
                if not is_finished(out):
                    tally.update(["kills", sent.name])
                    tally["kills that left a half-written file"] += any(out.rglob("*.partial"))
            assert_same_run(out, reference)
            if "best" in drawn.trial.drawn:
                assert_close(weights(out, "best.safetensors"), weights(reference, "best.safetensors"), tolerance=0)
            assert not any(out.rglob("damaged-*"))
            tally["bit-identical runs"] += 1
            shutil.rmtree(out)
        tally.update(["draws", f"draws on {drawn.processes} process(es)"])
        shutil.rmtree(own)
    print(*(f"{count:6} {what}" for what, count in sorted(tally.items())), sep="\n")


if __name__ == "__main__":
    tyro.cli(soak)
