"""Kill runs at random moments until they finish, and compare each with a run that was left alone.

python benchmarks/soak.py --kills 200
"""

import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from launching import Job, assert_close, assert_same_run, weights

FLAGS = (
    "--steps 60 --batch-size 16 --micro-batch-size 4 --workers 2 --task.dropout 0.2 --task.noise 0.1 --task.batch-norm "
    "--task.test-size 9 --ema-decay 0.9 --optim.schedule cosine --optim.warmup 5 --log.every 3 --eval.every 7 "
    "--eval.best val/a/mse --checkpoint.every 2 --checkpoint.keep 2"
)


def start(out: Path, processes: int) -> Job:
    """Returns once the imports are over: a kill during them would test nothing."""
    job = Job("Everything", out, FLAGS, processes)
    job.wait_until(lambda: (job.marks / "process-0").exists())
    return job


def soak(kills: int = 200, seed: int = 0, folder: Path | None = None) -> None:
    """Half of the kills go to runs on one process, and half to runs on two."""
    chance, folder = random.Random(seed), folder or Path(tempfile.mkdtemp(prefix="soak-"))
    for processes in (1, 2):
        reference, out = folder / f"reference-{processes}", folder / f"killed-{processes}"
        job, began = start(reference, processes), time.monotonic()
        job.wait_until((reference / "report.html").exists)
        duration = time.monotonic() - began
        job.succeed()
        tally: Counter[str] = Counter()
        while tally["kills"] < kills // 2:
            while True:
                job = start(out, processes)
                if tally["kills"] < kills // 2:
                    time.sleep(chance.uniform(0, 0.5 * duration))
                    if '"finished": true' not in (
                        (out / "run.json").read_text() if (out / "run.json").exists() else ""
                    ):
                        job.kill()
                        tally.update(["kills", *(["with a half-written file"] * any(out.rglob("*.partial")))])
                        continue
                job.succeed()
                break
            assert_same_run(out, reference)
            assert_close(weights(out, "best.safetensors"), weights(reference, "best.safetensors"), tolerance=0)
            assert not any(out.rglob("damaged-*"))
            tally["bit-identical runs"] += 1
            shutil.rmtree(out)
        print(f"{processes} process(es): {dict(tally)}", flush=True)


if __name__ == "__main__":
    tyro.cli(soak)
