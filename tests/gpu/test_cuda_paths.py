"""Where torch does something else on CUDA than on a CPU."""

import json

import pytest
from device_runs import DEVICE, HERE, on_two, run
from launching import ROOT, Job, assert_close, on_gpu, results


@on_two
@pytest.mark.parametrize("flags", ["", "--distributed.shard"])
def test_losses_and_blocks_get_their_arguments_as_on_one_process(out, other, flags):
    flags += " --steps 3 --micro-batches 2 --optim.name sgd --optim.lr 0.1"
    run(f"{DEVICE}:OwnArguments", out, flags, 2)
    run(f"{DEVICE}:OwnArguments", other, flags)
    assert results(out)["train/skips"] == results(out)["val/skips"] == 2
    assert_close(out, other)


@on_two
def test_metric_library_gathers_tensors_of_the_host(out, other):
    for folder, processes in ((out, 2), (other, 1)):
        run(f"{ROOT}/docs/examples/metric_objects.py:FromValues", folder, "--steps 1", processes)
    assert results(out)["val/auroc"] == pytest.approx(results(other)["val/auroc"], abs=1e-4)


@on_two
def test_subclass_of_batch_norm_is_refused_and_a_plain_one_keeps_its_hooks(out, other):
    flags = "--distributed.sync-batch-norm --steps 1"
    assert "(NormWithActivation)" in Job(f"{DEVICE}:Normalising", out, flags, 2, env=on_gpu()).fail().output
    output = Job(f"{DEVICE}:Normalising", other, f"{flags} --task.is-plain", 2, env=on_gpu()).succeed().output
    assert "SyncBatchNorm gives at least 0" in output


def test_tf32_goes_with_both_kinds_of_torchs_switches_and_leaves_them(out):
    job = Job("none", out, env=on_gpu(), script=HERE / "precision_switches.py").succeed()
    seen = json.loads(job.output.splitlines()[-1])
    assert seen == {"in the run": ["tf32"] * 3, "after": ["highest", "tf32", "medium"]}


@pytest.mark.parametrize(
    ("where", "operation", "line"),
    [("gradient", "grid_sampler_2d_backward", "F.grid_sample(features"), ("forward", "histc", "torch.histc(features")],
)
def test_operation_without_a_deterministic_form_is_named_with_its_line(out, where, operation, line):
    output = Job(f"{DEVICE}:Sampling", out, f"--task.where {where} --deterministic", env=on_gpu()).fail().output
    assert "Traceback" not in output
    assert "device_tasks.py:" in output
    assert operation in output
    assert line in output
    assert "leave the flag out" in output


@on_two
def test_timeout_is_announced_before_nccl_aborts(out):
    job = Job("Regression", out, "--distributed.timeout-minutes 0.2", 2, env=on_gpu(FAULT="step 3 hang 1"))
    job.wait_until(lambda: "NCCL then aborts" in job.output and "process 1: is in fault" in job.output)
    job.kill()


def test_photos_are_copied_to_the_device_once(out):
    flags = "--task.downscale 6 --task.turntable-frames 0 --task.budget 160 --eval.samples 1 --media.samples 0"
    assert "step 4: 3 photos in 3 places" in run(f"{HERE}/few_photos.py", out, f"{flags} --steps 5 --batch-size 1")
