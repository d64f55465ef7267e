"""Kills, signals, full disks, NaNs and exceptions, with real processes."""

import json
import os
import runpy
import signal
import time

import pytest
import torch
from launching import (
    ROOT,
    Job,
    assert_close,
    assert_same_run,
    checkpoints,
    curve,
    forked_launcher,
    is_alive,
    records,
    results,
    steps,
    train,
    weights,
)

from accel_train import UserError

FLAGS = "--task.dropout 0.2 --task.noise 0.1 --steps 40 --micro-batch-size 8 --checkpoint.every 10 --eval.every 15"
ENDLESS = "--steps 100000 --checkpoint.every None --eval.every None --log.every 1"


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train("Measured", tmp_path_factory.mktemp("whole"), f"{FLAGS} --eval.best mse --task.test-size 4")


def has_trained(out, steps=3):
    return lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text().count("\n") >= steps


def assert_all_end(family):
    deadline = time.monotonic() + 20
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not [process for process in family if is_alive(process)]


@pytest.mark.parametrize(
    ("kill_at", "armed_by"),
    [
        ("os.rename config.yaml", "run.json"),  # start-up
        ("open checksums.sha256", "checkpoints/step-00000015"),  # mid-save
        ("os.rename best.safetensors", "checkpoints/step-00000020"),  # a new best, before its checkpoint
        ("os.remove optimizer.bin", "checkpoints/step-00000030"),  # clean-up of an old checkpoint
        ("os.rename model.safetensors", "run.json"),  # mid-export
        ("os.rename report.html", "results.json"),  # after the results, before the run counts as finished
    ],
)
def test_kill_at_a_delicate_moment_loses_nothing(out, uninterrupted, kill_at, armed_by):
    flags, env = f"{FLAGS} --eval.best mse --task.test-size 4", {"KILL_AT": kill_at, "ARMED": out / armed_by}
    assert Job("Measured", out, flags, env=env, script=ROOT / "tests" / "train_until_killed.py").wait().status == -9
    assert_same_run(train("Measured", out, flags), uninterrupted)
    assert_close(weights(out, "best.safetensors"), weights(uninterrupted, "best.safetensors"), tolerance=0)
    assert not list(out.rglob("*.partial"))
    assert not list(out.rglob("damaged-*"))


@pytest.mark.parametrize("fault", ["metrics 20 SIGKILL", "export 0 SIGKILL", "metrics 5 SIGTERM"])
def test_kill_or_signal_in_the_tasks_own_evaluation_or_export_loses_nothing(out, uninterrupted, fault):
    flags = f"{FLAGS} --eval.best mse --task.test-size 4"
    Job("Measured", out, flags, env={"FAULT": fault}).fail()
    if "SIGTERM" in fault:
        assert checkpoints(out)[-1] == 15
        assert not curve(out, "val/mse")
    assert_same_run(train("Measured", out, flags), uninterrupted)


def test_short_soak(tmp_path, capsys):
    runpy.run_path(ROOT / "benchmarks" / "soak.py")["soak"](kills=4, seed=1, folder=tmp_path)
    assert "4 kills\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "target", "number"),
    [
        ("cpu", "launcher", signal.SIGTERM),
        ("cpu", "group", signal.SIGINT),
        ("cpu", "group", signal.SIGUSR1),
        ("cpu_ddp", "launcher", signal.SIGTERM),
        ("cpu_ddp", "launcher", signal.SIGKILL),
        ("cpu_ddp", "one process", signal.SIGUSR1),
    ],
)
def test_signal_saves_and_leaves_no_orphan(out, config, target, number):
    processes = 2 if config == "cpu_ddp" else 1
    job = Job("Regression", out, f"{ENDLESS} --workers 2", processes, forked_launcher(config), {"STEP_SECONDS": 0.01})
    job.wait_until(has_trained(out))
    family = job.family()
    assert len(family) >= 1 + 3 * processes
    pid = job.trainers()[-1][0] if target == "one process" else job.processes[0].pid
    (os.killpg if target == "group" else os.kill)(pid, number)
    job.fail()
    assert_all_end(family)
    assert checkpoints(out) == [records(out)[-1]["step"]]
    # A one-process launcher that SIGUSR1 killed took stderr along; the log file has the words in any case.
    assert "run the same command" in job.output + (out / "logs" / "process-0.log").read_text()
    train("Regression", out, ENDLESS, stop_at=checkpoints(out)[0] + 1)


@pytest.mark.parametrize("config", [None, "cpu", "cpu_ddp"])
def test_second_ctrl_c_quits_at_once(out, config):
    via, processes = config and forked_launcher(config), 2 if config == "cpu_ddp" else 1
    job = Job("Regression", out, ENDLESS, processes, via, {"FAULT": "step 2 hang"})
    job.wait_until((job.marks / "hanging").exists)
    family = job.family()
    os.killpg(job.processes[0].pid, signal.SIGINT)
    time.sleep(1)
    assert all(map(is_alive, family))
    os.killpg(job.processes[0].pid, signal.SIGINT)
    assert_all_end(family)  # the step would take ten minutes, and torchrun would wait for thirty seconds
    job.fail()


@pytest.mark.parametrize("processes", [1, 2])
def test_failed_save_names_the_cause_and_spares_earlier_checkpoints(out, other, processes):
    flags = "--task.width 128 --steps 30 --checkpoint.every 10 --micro-batch-size 16"
    train("Regression", out, flags, stop_at=10)
    # With a limit on the size of files, a write fails part of the way, as on a full disk.
    output = Job("Regression", out, flags, processes, file_limit=100_000).fail().output
    assert output.count("File too large") == 1
    assert "step-00000020" in output
    assert "Traceback" not in output
    assert checkpoints(out) == [10]
    assert_same_run(train("Regression", out, flags), train("Regression", other, flags))


def test_full_disk_under_the_log_is_one_message(out):
    output = Job("Regression", out, "--steps 500 --log.every 1", file_limit=20_000).fail().output
    assert "File too large" in output
    assert "Traceback" not in output


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("kind", ["input", "value", "gradient"])
def test_step_that_is_not_finite_changes_nothing(out, other, kind, precision):
    flags = f"--task.batch-norm --task.kind {kind} --ema-decay 0.5 --precision {precision} --log.every 1"
    train("Poisoned", out, f"{flags} --task.bad-steps 9 --steps 10")
    train("Poisoned", other, f"{flags} --task.bad-steps 99 --steps 9")
    assert_close(out, other, tolerance=0)
    assert results(out)["train/skipped_steps"] == results(other)["train/skipped_steps"] + 1


@pytest.mark.parametrize("kind", ["value", "gradient"])
def test_nan_on_one_process_is_skipped_by_all_and_named(out, other, kind):
    flags = f"--task.kind {kind} --task.bad-rank 1 --batch-size 4 --task.train-size 4"
    output = Job("Poisoned", out, f"{flags} --steps 4", processes=2).succeed().output
    [line] = [line for line in output.splitlines() if "Skipped step 4" in line]
    assert "mse" in line
    assert len(line.split("samples ")[1].split(",")) == (2 if kind == "value" else 4)
    assert_close(out, train("Poisoned", other, f"{flags} --steps 3"))


def test_nans_in_a_row_stop_the_run_and_spare_its_last_good_checkpoint(out):
    flags = "--task.bad-steps 4 5 6 7 8 --optim.max-skips 5 --checkpoint.every 2 --checkpoint.keep 1"
    with pytest.raises(UserError, match="5 steps in a row"):
        train("Poisoned", out, flags)
    assert checkpoints(out) == [4]


def test_fp16_overflow_while_the_scale_settles_is_no_error_and_resumes_exactly(out, other):
    flags = "--precision fp16 --loss-weights mse 1000 --optim.max-skips 2 --steps 30 --log.every 5 --optim.name muon"
    train("Regression", out, flags)
    assert 3 < results(out)["train/skipped_steps"] < 20
    assert results(out)["train/loss_scale"] < 2**13
    train("Regression", other, flags, stop_at=4)
    assert_same_run(train("Regression", other, flags), out)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_is_really_on(out, precision, dtype):
    seen = set()
    for step in steps("Regression", out, f"--steps 2 --precision {precision}"):
        assert not torch.is_autocast_enabled("cpu")
        assert torch.is_grad_enabled()
        step.model.head.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    assert seen == {dtype}
    assert weights(out)["head.weight"].dtype == torch.float32


def test_exception_on_one_process_ends_the_job_with_that_error_first(out):
    output = Job("Regression", out, ENDLESS, 2, forked_launcher("cpu_ddp"), {"FAULT": "step 3 raise 1"}).fail().output
    first_traceback = output.split("Traceback")[1]
    assert "tasks.py" in first_traceback
    assert "ZeroDivisionError: the planted fault" in first_traceback
    assert "Connection" not in output


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_sample_is_named_by_its_index(out, workers, monkeypatch):
    monkeypatch.setenv("FAULT", "sample 71 raise")
    with pytest.raises(Exception, match=r"Sample 71 of the train set.*the planted fault"):
        train("Regression", out, f"--workers {workers}")


def test_dead_loader_worker_ends_the_job(out):
    job = Job("Regression", out, f"{ENDLESS} --workers 1", processes=2, env={"FAULT": "sample 71 SIGKILL 1"}).fail()
    assert "A loader worker died" in job.output
    assert "Connection" not in job.output


def test_out_of_memory_proposes_a_micro_batch_size_that_the_run_resumes_with(out, other, monkeypatch):
    monkeypatch.setenv("FAULT", "step 13 oom")
    with pytest.raises(UserError, match=r"(?s)Out of memory.*--micro-batch-size 16 "):
        train("Regression", out, "--steps 20 --checkpoint.every 10")
    monkeypatch.delenv("FAULT")
    train("Regression", out, "--steps 20 --checkpoint.every 10 --micro-batch-size 16")
    [notice] = json.loads((out / "run.json").read_text())["notices"]
    assert notice["step"] == 10
    assert "32 -> 16" in notice["text"]
    assert_close(out, train("Regression", other, "--steps 20"))


def test_second_launch_is_refused_and_a_dead_owner_never_blocks(out):
    job = Job("Regression", out, f"{ENDLESS} --workers 1", env={"STEP_SECONDS": 0.01})
    job.wait_until(has_trained(out))
    with pytest.raises(UserError, match=f"in use.*process {job.processes[0].pid}"):
        train("Regression", out, f"{ENDLESS} --fresh")
    family = job.family()
    job.processes[0].kill()  # its loader worker lives on for a moment
    job.fail()
    train("Regression", out, ENDLESS, stop_at=1)
    assert_all_end(family)
