"""Peak memory of the largest of four sharded CPU processes, over that of one process that trains the same model.

python benchmarks/sharded_memory.py
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import accel_train

LAYERS, WIDTH = 48, 2048
FLAGS = (
    "--batch-size 8 --checkpoint.every 2 --checkpoint.keep 1 --eval.every 2 --eval.best val/loss --distributed.shard"
)


@dataclass
class Large(accel_train.Task):
    """800 MB of parameters."""

    def build_data(self):
        return accel_train.Data(torch.randn(64, WIDTH), torch.randn(8, WIDTH))

    def build_model(self):
        with torch.device("meta"):
            return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def losses(self, model, batch, progress):
        return {"mse": (model(batch) - batch).square().mean()}


def peak_mb(processes: int, out: Path, steps: int) -> float:
    """Of the largest process, from its start to its end, as the kernel counts it: mapped files included."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    command = [sys.executable, *launcher, "-m", "accel_train", f"{__file__}:Large", "--out", out, "--steps", str(steps)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    child = subprocess.Popen([*command, *FLAGS.split()], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    peaks = {}
    for processes in (1, 4):
        with tempfile.TemporaryDirectory() as folder:
            peaks[processes] = [peak_mb(processes, Path(folder) / "run", steps) for steps in (4, 8)]
    for name, one, four in zip(("start to export", "resume to export"), peaks[1], peaks[4], strict=True):
        print(f"{name:18} one process {one:5.0f} MB   largest of four {four:5.0f} MB   {four / one:.3f}×")


if __name__ == "__main__":
    main()
