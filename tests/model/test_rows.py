"""`with_rows` and `Statistic`, against plain PyTorch with the surgery written out."""

from dataclasses import dataclass

import pytest
import torch
from growing_tasks import Splitting
from launching import ROOT, Job, assert_close, assert_same_run, fit, steps, train, weights
from tasks import Points, Regression
from torch import nn

from accel_train import UserError, with_rows

TASK = f"{ROOT}/tests/growing_tasks.py:Splitting"
FLAGS = "--steps 10 --batch-size 16 --micro-batch-size 4 --optim.lr 0.05 --ema-decay 0.5 --checkpoint.every 2"


@dataclass
class Table(Regression):
    """Each row has a loss of its own, which is the same in every step, so moving rows about must change none."""

    moves: bool = True

    def build_model(self):
        return nn.ParameterDict({"rows": torch.arange(1.0, 13).view(4, 3).sin()})

    def before_step(self, model, progress):
        if self.moves and progress.step == 3:
            model["rows"] = with_rows(model["rows"], torch.tensor([True, False, True, True]), torch.ones(1, 3))
            model["rows"] = with_rows(model["rows"], torch.tensor([2, 3, 0, 0]))

    def losses(self, model, batch, progress):
        return {"rows": model["rows"].pow(4).sum() / 10}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adam", {"amsgrad": True}),
        ("sgd", {"momentum": 0.9}),
        ("rmsprop", {"centered": True}),
        ("adagrad", {}),
        ("rprop", {}),
    ],
)
def test_rows_bring_their_optimizer_state_and_ema_along(out, other, name, options):
    settings = {"steps": 6, "ema_decay": 0.5, "optim": {"name": name, "lr": 0.05, "options": options}}
    moved, still = (
        weights(fit(Table(moves=moves), at, **settings))["rows"] for moves, at in ((True, out), (False, other))
    )
    torch.testing.assert_close(moved[[0, 2, 3]], still[[3, 0, 0]])


def test_added_row_starts_afresh(out):
    row = nn.Parameter(torch.ones(3))
    optimizer, average = torch.optim.RMSprop([row], lr=0.05), torch.ones(3)
    for update in (3, 4, 5):
        (row.pow(4).sum() / 10).backward()
        optimizer.step(), optimizer.zero_grad()
        average.lerp_(row.detach(), 1 - (1 + update) / (10 + update))
    fit(Table(), out, steps=6, ema_decay=0.5, optim={"name": "rmsprop", "lr": 0.05})
    torch.testing.assert_close(weights(out)["rows"][1], average)


@pytest.mark.parametrize("name", ["adafactor", "lbfgs"])
def test_state_without_rows_is_refused_by_name(out, name):
    with pytest.raises(UserError, match=f"(?i)with_rows.*{name}"):
        fit(Table(), out, steps=5, optim={"name": name, "lr": 0.01})


@pytest.mark.parametrize("flags", ["--micro-batches 4 --log.gradients-every 1 --eval.at-start", "--precision fp16"])
def test_statistic_is_that_of_one_pass_over_the_whole_batch(out, flags):
    step = next(launched := steps(TASK, out, f"--task.train-size 16 --batch-size 16 --optim.lr 0 {flags}"))
    points, model = Points(16, 0), step.model
    closeness = (-(points.x[:, None] - model.centers).square().mean(2)).exp()
    [gradient] = torch.autograd.grad((closeness @ model.heights - points.y).square().mean(), closeness)
    torch.testing.assert_close(model.pull.total, gradient.abs().sum(0), rtol=5e-3, atol=0)
    assert model.samples.total == 16
    launched.close()


def test_skipped_step_adds_nothing(out):
    class Poisoned(Splitting):
        def losses(self, model, batch, progress):
            return {"mse": super().losses(model, batch, progress)["mse"] * (torch.nan if progress.step == 0 else 1)}

    found = weights(fit(Poisoned(), out, steps=2, batch_size=8))
    assert found["samples.total"] == 8
    assert found["pull.total"].isfinite().all()


def test_growth_survives_a_kill_and_is_the_same_on_two_processes(out, other, tmp_path):
    assert len(weights(train(TASK, out, FLAGS))["centers"]) == 7
    Job(TASK, other, FLAGS, env={"FAULT": "growing 5 SIGKILL"}).fail()
    assert_same_run(train(TASK, other, FLAGS), out)
    Job(TASK, tmp_path / "two", FLAGS, processes=2).succeed()
    assert_close(tmp_path / "two", out)


def test_growth_has_the_same_bits_on_two_processes_with_exact_sums(out, other):
    Job(TASK, out, f"{FLAGS} --distributed.exact-sum", processes=2).succeed()
    assert_close(out, train(TASK, other, f"{FLAGS} --distributed.exact-sum"), tolerance=0)


@pytest.mark.parametrize(
    ("shape", "added", "message"), [((), None, r"has \(\)\.$"), ((4, 3), torch.ones(1, 2), r"and `added` \(1, 2\)")]
)
def test_rows_of_another_shape_are_refused(shape, added, message):
    with pytest.raises(UserError, match=message):
        with_rows(nn.Parameter(torch.ones(shape)), added=added)
