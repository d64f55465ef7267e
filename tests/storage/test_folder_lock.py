"""Two launches never mix in one folder, also where the file system has no locks."""

import errno
import signal

import pytest
from launching import Job, assert_same_run, checkpoints, train

from accel_train import UserError
from accel_train.storage.folder_lock import FolderLock

WITHOUT_LOCKS = """
import errno, fcntl, os, socket
import accel_train
from accel_train.storage import folder_lock

def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.lockf = no_locks if os.environ["LOCKS"] == "none" else lambda *_: None
socket.gethostname = lambda: os.environ["NODE"]
folder_lock.SECONDS_BETWEEN_BEATS, folder_lock.SECONDS_TO_WATCH = 0.1, 2.0
with accel_train.command() as (task, config):
    for _ in accel_train.run(task, config):
        pass
"""
FLAGS = "--steps 200 --checkpoint.every 10 --checkpoint.keep 1"


@pytest.fixture
def launch(tmp_path, out):
    (tmp_path / "train.py").write_text(WITHOUT_LOCKS)
    jobs = []

    def start(node, locks="none", seconds=0.0):
        env = {"NODE": node, "LOCKS": locks, "STEP_SECONDS": seconds}
        jobs.append(Job("Regression", out, FLAGS, env=env, script=tmp_path / "train.py"))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.mark.parametrize(("node", "locks"), [("a", "none"), ("b", "none"), ("b", "within each machine")])
def test_second_launch_is_refused_while_the_first_lives_and_resumes_once_it_is_killed(launch, out, other, node, locks):
    first = launch("a", locks, seconds=0.1)
    first.wait_until(lambda: checkpoints(out))
    assert f"in use by another launch (process {first.processes[0].pid} on a)" in launch(node, locks).fail().output
    first.kill()
    assert "Resuming" in launch(node, locks).succeed().output
    assert_same_run(out, train("Regression", other, FLAGS))


def test_launch_that_stood_still_writes_no_checkpoint_over_the_one_that_took_over(launch, out):
    first = launch("a", seconds=0.05)
    first.wait_until(lambda: checkpoints(out))
    first.family()[0].send_signal(signal.SIGSTOP)
    launch("b").succeed()
    finished = {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.suffix != ".log"}
    first.family()[0].send_signal(signal.SIGCONT)
    first.fail()
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.suffix != ".log"} == finished


def test_lock_that_the_kernel_refuses_names_its_owner(tmp_path, monkeypatch):
    def held(*_):
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr("fcntl.lockf", held)
    (tmp_path / ".lock").write_text("process 7 on node-1")
    with pytest.raises(UserError, match=r"in use by another launch \(process 7 on node-1\)"):
        FolderLock(tmp_path).acquire()
