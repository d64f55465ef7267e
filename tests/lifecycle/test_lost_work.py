"""What a cluster does to a run must not cost the steps that it has taken."""

import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from launching import ROOT, Job, assert_close, assert_same_run, checkpoints, fit, records, results, steps, train
from tasks import Measured

from accel_train import Interrupted, UserError
from accel_train.storage import stored_history

CLUSTER = ROOT / "tests" / "cluster_tasks.py"


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_closed_terminal_saves_unless_that_is_ignored(out, other, tmp_path):
    assert Job("Regression", out, "--steps 9", env={"FAULT": "step 4 SIGHUP"}).wait().status == 128 + signal.SIGHUP
    assert checkpoints(out) == [5]
    (nohup := tmp_path / "nohup.py").write_text(
        "import runpy, signal\nsignal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
        f"runpy.run_path('{ROOT}/train.py', run_name='__main__')"
    )
    Job("Regression", other, "--steps 9", env={"FAULT": "step 4 SIGHUP"}, script=nohup).succeed()


def test_library_cannot_take_the_stop_signal(out):
    Job(f"{CLUSTER}:Grabbing", out, "--steps 9", env={"FAULT": "step 0 SIGTERM"}).fail()
    assert checkpoints(out) == [1]


@pytest.mark.parametrize(("fault", "processes"), [("pictures 0", 1), ("pictures 0", 2), ("metrics 7", 2)])
def test_error_in_evaluation_or_pictures_saves_the_good_steps_first(out, other, fault, processes):
    task, flags = f"{CLUSTER}:Differing", "--steps 12 --eval.every 7 --eval.batch-size 4 --micro-batch-size 8"
    assert "the planted fault" in Job(task, out, flags, processes, env={"FAULT": f"{fault} raise"}).fail().output
    assert checkpoints(out) == [7]
    train(task, out, flags)
    assert_close(out, train(task, other, flags))
    assert [list(record) for record in records(out)] == [list(record) for record in records(other)]


def test_failed_read_never_erases_the_record(out, monkeypatch):
    train("Regression", out, "--steps 4", stop_at=2)
    before, read = (out / "run.json").read_bytes(), Path.read_bytes
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Cannot read .*run\.json"):
        patch.setattr(Path, "read_bytes", lambda p: (failing_with(errno.EACCES) if p.name == "run.json" else read)(p))
        train("Regression", out, "--steps 4")
    assert (out / "run.json").read_bytes() == before


def test_file_system_without_modes_links_or_flushing_will_do(out, other, monkeypatch):
    train("Regression", other, "--steps 30 --checkpoint.every 10")
    monkeypatch.setattr(stored_history, "PART_BYTES", 100)
    for name, number in (("chmod", errno.EPERM), ("link", errno.EPERM), ("fsync", errno.EINVAL)):
        monkeypatch.setattr(os, name, failing_with(number))
    train("Regression", out, "--steps 30 --checkpoint.every 10", stop_at=25)
    assert_same_run(train("Regression", out, "--steps 30 --checkpoint.every 10"), other)


def test_file_system_that_cannot_rename_shows_at_the_start(out, monkeypatch):
    monkeypatch.setattr(os, "rename", failing_with(errno.ENOSYS))
    with pytest.raises(UserError, match="which checkpoints need"):
        next(steps("Regression", out))


def test_deleted_curves_are_written_again(out, other):
    for step in steps("Regression", out, "--steps 30 --checkpoint.every 10"):
        if step.step == 15:
            shutil.rmtree(out / "tensorboard")
            (out / "metrics.jsonl").unlink()
    assert records(out) == records(train("Regression", other, "--steps 30"))
    assert list(out.glob("tensorboard/events*"))


def test_stream_replay_can_be_stopped_and_is_not_training_time(out, monkeypatch):
    task, flags = f"{CLUSTER}:Rereading", "--steps 50 --batch-size 2 --log.every 1"
    train(task, out, flags, stop_at=49)
    assert Job(task, out, flags, env={"FAULT": "read 20 SIGTERM"}).wait().status == 128 + signal.SIGTERM
    assert checkpoints(out) == [49]
    monkeypatch.setenv("READ_SECONDS", "0.04")
    assert "Reading the stream up to its position" in Job(task, out, flags).succeed().output
    *_, before, last = [json.loads(line)["perf/seconds"] for line in (out / "metrics.jsonl").open()]
    assert last - before < 98 * 0.04


def test_batches_of_many_tensors_stay_within_the_limit_on_open_files(out):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 200, limits[1]))
    try:
        assert results(train(f"{CLUSTER}:Fragmented", out, "--steps 4 --batch-size 2 --workers 1"))["step"] == 4
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_checkpoints_share_the_history_and_survive_a_flaw_in_it(out, other, monkeypatch):
    monkeypatch.setattr(stored_history, "PART_BYTES", 1000)
    flags = "--steps 40 --log.every 1 --checkpoint.every 10"
    train("Regression", out, flags, stop_at=30)
    parts = sorted(out.glob("checkpoints/*/metrics-00000.part"))
    assert len(parts) == 3
    assert len({part.stat().st_ino for part in parts}) == 1
    parts[0].write_bytes(b"x" * 1000)
    assert_same_run(train("Regression", out, flags), train("Regression", other, flags))


def test_pictures_that_a_signal_cuts_short_are_logged_once(out, other):
    class Cut(Measured):
        def visualize(self, model, batch):
            if signals:
                os.kill(os.getpid(), signals.pop())
            return super().visualize(model, batch)

    signals = [signal.SIGUSR1]
    with pytest.raises(Interrupted):
        fit(Cut(), out, steps=2)
    assert_same_run(fit(Cut(), out, steps=2), fit(Cut(), other, steps=2))
