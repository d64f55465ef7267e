"""A resume compares itself with the launch before, and names the first thing that differs."""

import sys
from dataclasses import dataclass

import pytest
import torch
from launching import Job, assert_close, assert_same_run, checkpoints, steps, train
from loop_edits import edited
from tasks import Points, Regression

import accel_train
from accel_train import UserError

FLAGS = "--steps 12 --batch-size 8 --micro-batch-size 4 --checkpoint.every 4 --optim.lr 0.01"
CALLS = []


class Killed(BaseException):
    """Nothing is saved on its way out."""


def killed(task, out, at=7, flags=FLAGS, loop=None):
    run = steps(task, out, flags, loop)
    while next(run).step < at:
        pass
    with pytest.raises(Killed):
        run.throw(Killed)


@dataclass
class InAGlobal(Regression):
    def losses(self, model, batch, progress):
        CALLS.extend([progress.step] if model.training else [])
        return super().losses(model, batch, progress) | {"decay": model.head.bias.square().sum() * len(CALLS)}


class Counting(Points):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index) | ({"x": torch.ones(4)} if self.reads > 30 else {})


@dataclass
class InADataset(Regression):
    def build_data(self):
        return accel_train.Data(Counting(100, 0))


class Hastening(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        for _ in range(self.count):
            super().step()


@dataclass
class InAnOptimizer(Regression):
    def build_optimizer(self, model):
        return Hastening(model.parameters(), 0.01)


@dataclass
class InAHook(Regression):
    def before_step(self, model, progress):
        if progress.step == 1:
            model.head.weight.register_hook(lambda gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ("InAGlobal", "the loss term decay was"),
        ("InADataset", "the batch is another"),
        ("InAnOptimizer", "the weights after the update are others"),
        ("InAHook", "the gradient's norm was"),
    ],
)
def test_hidden_state_is_named_by_its_first_difference(out, capsys, task, named):
    flags = FLAGS.removesuffix(" --optim.lr 0.01")
    killed(f"{__file__}:{task}", out, flags=flags)
    train(f"{__file__}:{task}", out, flags)
    assert f"does not reproduce the launch before: in step 5, {named}" in capsys.readouterr().err
    assert "does not reproduce" in (out / "run.json").read_text()


def test_state_of_a_copied_loop_is_named_by_the_rate(out, tmp_path, capsys):
    counting = "...\ntaken.append(1)\nfor group in optimizer.param_groups:\n    group['lr'] /= len(taken)"
    loop = edited(tmp_path, ("cadence = Cadence", "...\ntaken = []"), ("schedules.apply", counting))
    killed("Regression", out, loop=loop)
    train("Regression", out, FLAGS, loop=loop)
    assert "in step 5, the rate lr was 0.002 and is 0.01" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "before", "after", "verdict"),
    [
        ("SIGKILL", 1, 1, "steps 5 and 6 of the launch before (batches, rates, losses, weights; bit for bit)"),
        ("SIGTERM", 1, 1, "step 8 of the launch before (batches, rates, losses, weights; bit for bit)"),
        ("SIGTERM", 2, 2, "step 8 of the launch before (batches, rates, losses, weights; bit for bit)"),
        ("SIGTERM", 2, 1, "step 8 of the launch before (batches, rates, losses, weights; up to rounding)"),
    ],
)
def test_sound_run_is_reproduced_after_a_kill_or_a_signal(out, other, fault, before, after, verdict):
    flags = f"{FLAGS} --task.dropout 0.2 --ema-decay 0.9"
    job = Job("Growing", out, flags, before, env={"FAULT": f"step 6 {fault}", "STEP_SECONDS": 0.05}).fail()
    assert checkpoints(out)[-1] == (4 if fault == "SIGKILL" else 7), job.output
    assert f"The resume reproduced {verdict}" in Job("Growing", out, flags, after).succeed().output
    Job("Growing", other, flags, after).succeed()
    assert_same_run(out, other) if before == after else assert_close(out, other)


def test_hidden_state_is_found_on_another_process_count(out):
    task, flags = f"{__file__}:InAnOptimizer", FLAGS.removesuffix(" --optim.lr 0.01")
    killed(task, out, flags=flags)
    assert "in step 5, the weights after the update are others" in Job(task, out, flags, 2).succeed().output


SOURCE = """
from dataclasses import dataclass

from tasks import Regression


@dataclass
class Edited(Regression):
    def losses(self, model, batch, progress):
        return {"mse": (model(batch["x"]) - batch["y"]).square().mean()}
"""


def test_harmless_edit_resumes_and_another_is_refused_with_nothing_written(out, other, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def task(name, old="", new=""):
        (tmp_path / f"{name}.py").write_text(SOURCE.replace(old, new))
        return f"{tmp_path / name}.py:Edited"

    def files():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.name != ".lock"}

    killed(task("as_it_was"), out)
    before = files()
    with pytest.raises(UserError, match=r"edited: Edited\.losses\n.*in step 5, the loss term mse was"):
        train(task("harmful", ".square()", ".abs()"), out, FLAGS)
    assert files() == before
    train(
        task("harmless", 'return {"mse": (model(batch["x"])', 'x = batch["x"]\n        return {"mse": (model(x)'),
        out,
        FLAGS,
    )
    assert "The edit has changed none of them" in capsys.readouterr().out
    assert_same_run(out, train(task("untouched"), other, FLAGS))


def test_edit_of_the_update_is_refused_on_other_hardware_too(out, tmp_path, monkeypatch):
    for factor in (1, 0):
        shrinking = f"\n    def after_step(self, model, progress):\n        model.head.bias.mul_({factor})\n"
        (tmp_path / f"shrinking_{factor}.py").write_text(SOURCE + shrinking)
    killed(f"{tmp_path}/shrinking_1.py", out)
    monkeypatch.setattr("accel_train.data.contents._cpu_model", lambda: "another")
    with pytest.raises(UserError, match=r"in step 5, the weights after the update are others \(head\.bias"):
        train(f"{tmp_path}/shrinking_0.py", out, FLAGS)


def test_edit_without_a_note_needs_the_flag(out, tmp_path):
    for name, source in (("first", SOURCE), ("second", SOURCE.replace(".square()", ".pow(2)"))):
        (tmp_path / f"noteless_{name}.py").write_text(source)
    train(f"{tmp_path}/noteless_first.py", out, FLAGS, stop_at=6)
    with pytest.raises(UserError, match="No note"):
        train(f"{tmp_path}/noteless_second.py", out, FLAGS)


def test_longer_run_is_no_lost_state(out, capsys):
    killed("Regression", out, flags=f"{FLAGS} --optim.schedule cosine")
    train("Regression", out, f"{FLAGS} --optim.schedule cosine --steps 20")
    said = capsys.readouterr()
    assert "changed on purpose" in said.out
    assert "does not reproduce" not in said.err
