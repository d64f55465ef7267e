"""What grows with a run, at a usual size and at ten times that: python benchmarks/long_runs.py"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import accel_train
from accel_train.storage.checkpoints import CHECKSUMS
from accel_train.storage.stored_history import store_history

# A child's peak memory starts at its parent's, so a small process in between starts the command.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass
class Sized(accel_train.Task):
    tensors: int = 1
    val_samples: int = 0

    def default_settings(self):
        return {"steps": 3, "eval.batch_size": 1000, "log.level": "warning"}

    def build_data(self):
        return accel_train.Data(TensorDataset(torch.ones(64)), TensorDataset(torch.ones(self.val_samples or 1)))

    def build_model(self):
        return nn.ParameterList(torch.ones(4) for _ in range(self.tensors))

    def losses(self, model, batch, progress):
        return {"size": torch.cat(list(model)).square().mean()}

    def metrics(self, model, batch):
        return {"error": batch[0] * model[0][0]}


def history(folder: Path, records: int) -> dict[str, float]:
    accel_train.fit(Sized(), out=folder)
    path, first, second = folder / "metrics.jsonl", folder / "first", folder / "second"
    record = json.loads(path.read_text().splitlines()[0])
    with path.open("w") as file:
        file.writelines(json.dumps(record | {"step": step}) + "\n" for step in range(records))
    first.mkdir(), second.mkdir()
    with path.open("rb") as file:
        store_history(file.fileno(), path.stat().st_size, first, None)
        (first / CHECKSUMS).write_text("".join(f"{'0' * 64}  {part.name}\n" for part in sorted(first.iterdir())))
        store_history(file.fileno(), path.stat().st_size, second, first)
    written = sum(part.stat().st_size for part in second.iterdir() if part.stat().st_nlink == 1)
    command = [sys.executable, "-m", "accel_train", "report", folder]
    peak = subprocess.run([sys.executable, "-c", PRINT_PEAK, *command], stdout=subprocess.PIPE, check=True).stdout
    return {"MB that a later checkpoint writes": written / 1e6, "MB for the report": int(peak) / 1e3}


def resume(folder: Path, tensors: int) -> dict[str, float]:
    task = Sized(tensors)
    for _ in range(2):
        began, steps = time.perf_counter(), accel_train.run(task, accel_train.configure(task, out=folder))
        next(steps)
        seconds = time.perf_counter() - began
        steps.close()
    return {"seconds to the first step": seconds}


def validate(folder: Path, samples: int) -> dict[str, float]:
    """Each process counts its own time, from the last step to the end."""
    seconds = {}
    for processes in (1, 2):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        command = [*launcher, __file__, str(folder / str(processes)), str(samples)]
        printed = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True)
        seconds[f"CPU seconds on {processes}"] = sum(map(float, printed.stdout.split()))
    return seconds


def validate_here(out: str, samples: str) -> None:
    with accel_train.command(Sized, ["--out", out, "--task.val-samples", samples]) as parsed:
        for _ in accel_train.run(*parsed):
            began = time.process_time()
        os.write(1, f"{time.process_time() - began}\n".encode())


def main() -> None:
    for measure, usual, unit in ((history, 10**5, "records"), (resume, 500, "tensors"), (validate, 10**5, "samples")):
        for size in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                found = measure(Path(folder) / "run", size)
            print(f"{size:9,} {unit}: " + ", ".join(f"{value:.3g} {what}" for what, value in found.items()), flush=True)


if __name__ == "__main__":
    validate_here(*sys.argv[1:]) if sys.argv[1:] else main()
