"""The device paths: on this machine's GPUs or, without any, on the stand-in. `make test-gpu`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from device_runs import DEVICE, FLAGS, HERE, LARGE, SMALL_RECIPES, assert_resumes, is_real, needs_cuda, on_two, run
from launching import Job, assert_close, assert_same_run, launcher, on_gpu, results


@pytest.mark.parametrize(
    "extra",
    ["--precision no --workers 1", "--precision bf16", "--precision fp16", pytest.param("--compile", marks=needs_cuda)],
)
def test_killed_run_ends_on_the_same_weights(out, other, extra):
    assert_resumes("Everything", out, other, f"{FLAGS} --task.batch-norm --log.gradients-every 5 {extra}")


def test_task_that_keeps_state_and_draws_data_on_the_device_resumes(out, other):
    assert_resumes(f"{DEVICE}:Resident", out, other, FLAGS)


def test_fp16_scale_settles(out):
    run("Regression", out, "--precision fp16 --loss-weights mse 1000 --steps 40")
    assert 0 < results(out)["train/skipped_steps"] < 20


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("config", "how"), [("multi_gpu", "DDP"), ("fsdp", "FSDP2")])
def test_launch_config_uses_the_gpus(out, config, how):
    assert f"cuda, {how}, bf16" in Job("Measured", out, FLAGS, 2, launcher(config), on_gpu()).succeed().output


@on_two
def test_each_task_may_see_only_its_own_gpu(out):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] or "0"
    assert "DDP" in run("Regression", out, "--steps 2", 2, CUDA_VISIBLE_DEVICES=first)


@on_two
def test_synchronised_batch_norm_refuses_an_empty_micro_batch(out):
    flags = "--task.batch-norm --distributed.sync-batch-norm --micro-batch-size 1"
    assert "count of 0" in Job("Masked", out, flags, 2, env=on_gpu()).fail().output


def test_recomputed_module_that_is_called_by_keyword_draws_the_same_dropout(out, other):
    run(f"{DEVICE}:ByKeyword", out, FLAGS)
    run(f"{DEVICE}:ByKeyword", other, f"{FLAGS} --recompute inner")
    assert_close(out, other, tolerance=1e-6)


def test_sparse_batches_pass_through_workers_and_the_users_tf32_stays(out):
    run(f"{DEVICE}:Graph", out, "--steps 3 --workers 1")


def test_next_batch_is_loaded_before_the_wait_and_changes_nothing(out, other):
    flags = f"{FLAGS} --task.noise 0.1"
    events = [line for line in run(f"{DEVICE}:Traced", out, flags).splitlines() if line in ("load", "update")]
    assert events == ["load"] * 4 + (["load"] * 4 + ["update"]) * 11 + ["update"]
    run(f"{DEVICE}:Traced", other, f"{flags} --workers 1")
    assert_same_run(out, other)


def test_micro_batch_size_is_found_on_the_device(out):
    assert "auto: 8 is the largest" in run(f"{LARGE}:Limited", out, "--steps 2 --micro-batch-size auto", ROOM=9)


@pytest.mark.parametrize("recipe", SMALL_RECIPES)
def test_recipe_trains_with_deterministic_kernels(out, other, recipe):
    flags = "--deterministic --precision bf16 " + ("--steps 150" if is_real else f"--steps 4 {SMALL_RECIPES[recipe]}")
    assert "Skipped step" not in run(recipe, out, flags)
    if is_real:  # the stand-in refuses other kernels, but computes on the CPU, which recipes/test_bf16.py covers
        run(recipe, other, flags)
        assert_same_run(out, other)


@pytest.mark.parametrize(
    ("task", "flags", "most"),
    [
        *(("Regression", f"--loss-weights mse 1e-3 --precision {kind}", 1) for kind in ("no", "bf16", "fp16")),
        *((recipe, SMALL_RECIPES[recipe], most) for recipe, most in {"radiance": 8, "surface": 6, "splat": 3}.items()),
        *((recipe, SMALL_RECIPES[recipe], 1) for recipe in ("motion", "multiview", "text")),
    ],
)
def test_waits_for_the_device_per_step(out, task, flags, most):
    job = Job(
        task, out, f"--steps 100 --log.every 100 {flags}", env=on_gpu(FIRST_STEP=2), script=HERE / "count_waits.py"
    )
    waits = json.loads(job.succeed().output.split("waits:")[1].splitlines()[0])
    assert 4 <= sum(waits.values()) <= 4 * most, waits


@pytest.mark.parametrize(("task", "unknown"), [("Resident", 0), ("Segmenting", 1)])
def test_check_finds_no_fault_in_a_sound_task(out, task, unknown):
    output = (
        Job(
            f"{DEVICE}:{task}",
            out,
            env=on_gpu(**({} if is_real else {"CUDA_VISIBLE_DEVICES": 0})),
            script=HERE / "check_task.py",
        )
        .succeed()
        .output
    )
    assert "No faults found" in output
    assert output.count("no deterministic form") == unknown


@pytest.mark.skipif(is_real, reason="a real GPU needs no such proof")
@pytest.mark.parametrize(("fault", "message"), [("mix", "same device"), ("numpy", "Use Tensor.cpu()")])
def test_stand_in_refuses_what_cuda_does(out, fault, message):
    assert message in Job(f"{DEVICE}:Careless", out, f"--task.fault {fault}", env=on_gpu()).fail().output


@pytest.mark.parametrize("what", ["dense", "compile"])
def test_triton_rasteriser_equals_the_dense_formula_and_compiles_for_an_h100_without_atomics(what):
    environment = os.environ | {"TRITON_INTERPRET": str(int(what == "dense" and not is_real))}
    subprocess.run([sys.executable, HERE / "triton_checks.py", what], env=environment, check=True)
