import errno
import json
import os
import shutil
import threading
import time
from dataclasses import dataclass

import pytest
import torch
from accelerate import Accelerator
from launching import assert_close, assert_same_run, checkpoints, curve, fit, results, steps, train, weights
from tasks import Net, Regression

from accel_train import UserError
from accel_train.lifecycle import checkpointing
from accel_train.storage import checkpoints as store


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--checkpoint.every 4 --checkpoint.keep 2", [20, 22]),
        ("--checkpoint.every 2 --checkpoint.keep 1 --checkpoint.keep-every 7", [7, 14, 21, 22]),
        ("--checkpoint.every-epochs 2 --checkpoint.keep 9", [7, 13, 19, 22]),  # 200 samples are 6.25 steps
        ("--checkpoint.every None", [22]),
        ("--checkpoint.never", []),
    ],
)
def test_which_checkpoints_are_kept(out, flags, kept):
    assert checkpoints(train("Regression", out, f"--steps 22 {flags}")) == kept


def test_best_checkpoint_is_kept_and_its_weights_come_back(out):
    flags = "--steps 20 --eval.every 4 --eval.best mse --eval.direction max --checkpoint.every 3 --checkpoint.keep 1"
    train("Regression", out, flags, stop_at=15)
    assert checkpoints(out) == [4, 15]
    best = weights(out, "best.safetensors")
    (out / "best.safetensors").unlink()
    train("Regression", out, flags)
    torch.testing.assert_close(weights(out, "best.safetensors"), best, rtol=0, atol=0)


def test_minutes_add_up_over_restarts_and_leave_out_evaluation(out, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    @dataclass
    class Timed(Regression):
        def losses(self, model, batch, progress):
            clock[0] += 6 if model.training else 1000
            return super().losses(model, batch, progress)

    settings = {"minutes": 1, "eval": {"every": 2}, "checkpoint": {"every_minutes": 0.3, "keep": 9}, "log.every": 1}
    fit(Timed(), out, stop_at=4, optim={"schedule": "linear", "lr": 1}, **settings)
    fit(Timed(), out, optim={"schedule": "linear", "lr": 1}, **settings)
    assert checkpoints(out) == [3, 4, 6, 9, 10]
    assert list(curve(out, "train/lr").values()) == pytest.approx([1 - n / 10 for n in range(10)])


def test_training_goes_on_while_a_checkpoint_is_written(out, other, monkeypatch):
    disk_is_free = threading.Event()
    write = checkpointing.write_pickle
    monkeypatch.setattr(checkpointing, "write_pickle", lambda *arguments: (disk_is_free.wait(30), write(*arguments)))
    for step in steps("Regression", out, "--steps 20 --checkpoint.every 10"):
        if step.step == 19:
            assert checkpoints(out) == []
            disk_is_free.set()
    train("Regression", other, f"--steps 20 --resume {out}/checkpoints/step-00000010")
    assert_same_run(out, other)  # so the snapshot did not move with training


def test_failure_in_the_background_surfaces_at_the_next_step(out, monkeypatch):
    def fail(value, path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpointing, "write_pickle", fail)
    with pytest.raises(UserError, match="No space left on device"):
        for step in steps("Regression", out, "--checkpoint.every 10"):
            assert step.step <= 11
            for thread in threading.enumerate():
                if thread.name == "checkpoint":
                    thread.join()


def test_plain_accelerate_loads_a_checkpoint(out):
    train("Regression", out, "--steps 3")
    accelerator, model = Accelerator(cpu=True), Net()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.load_state(out / "checkpoints" / "step-00000003")
    assert torch.equal(model.head.weight, weights(out)["head.weight"])
    assert optimizer.state[model.head.weight]["step"] == 3


def test_frozen_parameters_are_left_out_and_come_back_from_their_source(out, other, tmp_path):
    source = train("Regression", tmp_path / "source", "--steps 5 --seed 3")
    flags = f"--steps 10 --init-from {source} --freeze body blocks --checkpoint.leave-out-frozen --ema-decay 0.9"
    train("Regression", out, flags, stop_at=5)
    assert set(weights(out / "checkpoints" / "step-00000005")) == {"head.weight", "head.bias"}
    with pytest.raises(UserError, match="other values"):
        train("Regression", out, flags.replace(f"--init-from {source}", "--accept-changes"))
    assert_same_run(train("Regression", out, flags), train("Regression", other, flags))
    assert torch.equal(weights(out)["body.0.weight"], weights(source)["body.0.weight"])


def test_trained_parameters_cannot_be_left_out(out):
    with pytest.raises(UserError, match=r"head.weight.*lose their progress"):
        train("Regression", out, "--checkpoint.leave-out head")


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def reseal(path):
    files = json.loads((path / "state.json").read_text())["files"]
    (path / "checksums.sha256").write_text("".join(f"{store.sha256(path / file)}  {file}\n" for file in files))


@pytest.mark.parametrize("name", ["optimizer.bin", "processes.pt"])
def test_loading_a_checkpoint_never_runs_its_code(out, tmp_path, name):
    path = train("Regression", out, "--steps 9", stop_at=3) / "checkpoints" / "step-00000003"
    torch.save(Payload(tmp_path / "ran"), path / name)
    reseal(path)
    with pytest.raises(UserError, match="could run code"):
        train("Regression", out, "--steps 9")
    assert not (tmp_path / "ran").exists()


def test_state_that_needs_pickling_is_refused_before_the_first_step(out):
    @dataclass
    class Keeps(Regression):
        def state_dict(self):
            return {"path": out}

        def load_state_dict(self, state):
            pass

    with pytest.raises(UserError, match=r"state_dict\(\)\['path'\] is a PosixPath"):
        fit(Keeps(), out)
    assert not (out / "metrics.jsonl").exists()


def test_no_file_of_a_run_holds_the_environment_or_a_credential(out, monkeypatch):
    @dataclass
    class Private(Regression):
        api_key: str = "hunter2"
        source: str = "https://me:hunter2@example.org/data"
        pad_token: str = "<pad>"

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    monkeypatch.setattr("sys.argv", ["train.py", "--task.api-key", "hunter2", "--task.api_key=hunter2"])
    fit(Private(), out, steps=4, stop_at=2)
    assert results(fit(Private(), out, steps=4))["step"] == 4
    assert not [path for path in out.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert "<pad>" in (out / "config.yaml").read_text()


def test_full_disk_in_accelerates_own_save_leaves_only_whole_checkpoints(out, monkeypatch):
    def fill(_, folder):
        os.makedirs(folder)
        raise OSError(errno.ENOSPC, "No space left on device")

    train("Regression", out, "--steps 4", stop_at=2)
    monkeypatch.setattr(Accelerator, "save_state", fill)
    with pytest.raises(UserError, match="step-00000004 could not be written: No space left on device"):
        train("Regression", out, "--steps 4")
    assert checkpoints(out) == [2]
    assert not list(out.glob("checkpoints/.*"))


def test_run_whose_folder_is_deleted_saves_in_a_new_one_and_resumes_from_there(out, other):
    flags = "--steps 6 --checkpoint.every 3"
    with pytest.raises(UserError, match=r"moved or deleted while the run trained\. Step 3 is saved in a new folder"):
        for step in steps("Regression", out, flags):
            if step.step == 1:
                shutil.rmtree(out)
    assert [step.step for step in steps("Regression", out, flags)] == [4, 5, 6]
    assert_close(out, train("Regression", other, flags), tolerance=0)
