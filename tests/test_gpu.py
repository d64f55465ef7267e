"""What only CUDA can show: `make test-gpu`."""

import os

import pytest
import torch
from launching import Job, assert_close, assert_same_run, launcher, results

from accel_train.config.task_lookup import RECIPES

pytestmark = pytest.mark.gpu
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

ON_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"), "ACCELERATE_USE_CPU": None}
FLAGS = "--task.dropout 0.2 --steps 40 --micro-batch-size 8 --checkpoint.every 10 --ema-decay 0.9 --deterministic"


@pytest.mark.parametrize("extra", ["--precision no", "--precision bf16", "--precision fp16", "--compile"])
def test_killed_run_ends_on_the_same_weights(out, other, extra):
    assert "on cuda" in Job("Growing", out, f"{FLAGS} {extra}", via=launcher("gpu"), env=ON_GPU).succeed().output
    Job("Growing", other, f"{FLAGS} {extra}", via=launcher("gpu"), env=ON_GPU | {"FAULT": "step 25 SIGKILL"}).fail()
    assert "Resuming" in Job("Growing", other, f"{FLAGS} {extra}", via=launcher("gpu"), env=ON_GPU).succeed().output
    assert_same_run(out, other)


def test_fp16_scale_settles(out):
    Job(
        "Regression", out, "--precision fp16 --loss-weights mse 1000 --steps 40", via=launcher("gpu"), env=ON_GPU
    ).succeed()
    assert 0 < results(out)["train/skipped_steps"] < 20


@needs_two_gpus
@pytest.mark.parametrize(("config", "how"), [("multi_gpu", "DDP"), ("fsdp", "FSDP2")])
def test_two_gpus_equal_one(out, other, config, how):
    assert how in Job("Measured", out, f"{FLAGS} --precision no", 2, launcher(config), ON_GPU).succeed().output
    Job("Measured", other, f"{FLAGS} --precision no", via=launcher("gpu"), env=ON_GPU).succeed()
    assert_close(out, other)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_repeats_bit_for_bit(out, other, recipe):
    for folder in (out, other):
        Job(recipe, folder, "--steps 150 --deterministic --precision bf16", via=launcher("gpu"), env=ON_GPU).succeed()
    assert_same_run(out, other)


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_loop_waits_for_the_gpu_once_per_step(out, precision):
    flags = f"--steps 12 --log.every 100 --workers 1 --loss-weights mse 1e-3 --precision {precision}"
    job = Job("Waiting", out, flags, via=launcher("gpu"), env=ON_GPU).succeed()
    assert job.output.count("called a synchronizing CUDA operation") == 5


@needs_two_gpus
def test_synchronised_batch_norm_refuses_an_empty_micro_batch(out):
    flags = "--task.batch-norm --distributed.sync-batch-norm --micro-batch-size 1"
    assert "count of 0" in Job("Masked", out, flags, 2, launcher("multi_gpu"), ON_GPU).fail().output
