"""Launch on this machine's GPUs or, without any, on the stand-in."""

import pytest
import torch
from launching import ROOT, Job, assert_same_run, on_gpu

HERE, LARGE = ROOT / "tests" / "gpu", ROOT / "tests" / "large_tasks.py"
DEVICE = HERE / "device_tasks.py"
is_real = torch.cuda.is_available()
needs_cuda = pytest.mark.skipif(not is_real, reason="the stand-in cannot show this")
on_two = pytest.mark.usefixtures("two_processes")
FLAGS = "--task.dropout 0.2 --steps 12 --micro-batch-size 8 --checkpoint.every 3 --ema-decay 0.9 --deterministic"
SMALL_RECIPES = {
    "radiance": "--task.downscale 4 --task.turntable-frames 1 --batch-size 256",
    "splat": "--task.downscale 6 --task.turntable-frames 1 --task.budget 160 --eval.samples 1",
    "surface": "--task.downscale 4 --task.mesh-resolution 16 --batch-size 128",
    "sdf": "--batch-size 256 --task.mesh-resolution 16",
    "multiview": "--task.size 32 24 --task.width 32 --task.layers 1 --task.rooms 1 1 --batch-size 2 --eval.samples 2",
    "motion": "--task.width 16 --eval.samples 1 --media.samples 0",
    "text": "--batch-size 2 --eval.samples 2 --media.samples 0",
}


def run(task, out, flags, processes=1, **environment):
    output = Job(str(task), out, flags, processes, env=on_gpu(**environment)).succeed().output
    assert "on cuda" in output
    return output


def assert_resumes(task, out, other, flags, processes=1):
    run(task, out, flags, processes)
    Job(str(task), other, flags, processes, env=on_gpu(FAULT="step 8 SIGKILL")).fail()
    output = run(task, other, flags, processes)
    assert "Resuming" in output
    assert "does not reproduce" not in output
    assert_same_run(out, other)
