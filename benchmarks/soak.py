"""Kill runs at random moments until they finish, and compare each with a run that was left alone.

python benchmarks/soak.py --kills 200
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tyro

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from launching import Job, assert_close, assert_same_run, weights

from accel_train.storage.run_folder import is_finished, read_record

FLAGS = (
    "--steps 60 --batch-size 16 --micro-batch-size 4 --workers 2 --task.dropout 0.2 --task.noise 0.1 --task.batch-norm "
    "--task.test-size 9 --ema-decay 0.9 --optim.schedule cosine --optim.warmup 5 --log.every 3 --eval.every 15 "
    "--eval.best val/a/mse --checkpoint.every 2 --checkpoint.keep 2 --log.level warning"
)


def launch(out: Path, processes: int, kill_after: float | None) -> bool:
    """Whether it was killed, with its loader workers, before it had finished."""
    job = Job("Everything", out, FLAGS, processes)
    try:
        job.processes[0].wait(kill_after)
    except subprocess.TimeoutExpired:
        job.kill()
        return not is_finished(out)
    job.succeed()
    return False


def soak(kills: int = 200, seed: int = 0, folder: Path | None = None) -> None:
    """Half of the kills go to runs on one process, and half to runs on two."""
    chance, folder = random.Random(seed), folder or Path(tempfile.mkdtemp(prefix="soak-"))
    Job("Regression", folder / "warm-up", "--steps 1").succeed()  # so that the imports are not timed
    for processes in (1, 2):
        reference, out, began = folder / f"reference-{processes}", folder / f"killed-{processes}", time.monotonic()
        launch(reference, processes, None)
        duration = time.monotonic() - began
        tally: Counter[str] = Counter()
        while tally["kills"] < kills // 2:
            while launch(out, processes, chance.uniform(0, 0.6 * duration) if tally["kills"] < kills // 2 else None):
                tally.update(["kills", *["kills that left a half-written file"] * any(out.rglob("*.partial"))])
            assert read_record(out)["launches"][-1]["processes"] == processes
            assert_same_run(out, reference)
            assert_close(weights(out, "best.safetensors"), weights(reference, "best.safetensors"), tolerance=0)
            assert not any(out.rglob("damaged-*"))
            tally["bit-identical runs"] += 1
            shutil.rmtree(out)
        print(f"{processes} process(es): {dict(tally)}", flush=True)


if __name__ == "__main__":
    tyro.cli(soak)
