"""Loss terms that cannot train, or whose names do not match, end the run with the reason."""

import pytest
from launching import checkpoints, curve, fit
from tasks import Masked, Regression, task_with

from accel_train import UserError


def detached(self, model, batch, progress):
    return {"mse": Regression.losses(self, model, batch, progress)["mse"].detach()}


def test_run_in_which_no_term_has_a_gradient_is_refused(out):
    with pytest.raises(UserError, match=r"No loss term \(mse\) has had a gradient in 20 steps"):
        fit(task_with(losses=detached), out, steps=30)


def test_task_that_trains_in_after_step_needs_no_gradient(out, capsys):
    fit(task_with(losses=detached, after_step=lambda _, model, progress: model.head.bias.add_(1)), out, steps=2)
    assert "No loss term (mse) has had a gradient in 2 steps" in capsys.readouterr().err
    assert checkpoints(out) == [2]


def test_count_under_a_misspelt_name_is_refused(out):
    task = task_with(Masked, counts=lambda _, batch: {"msee": batch["mask"].sum()})
    with pytest.raises(UserError, match=r"msee.*So mse would count by samples"):
        fit(task, out, steps=2)


def test_tasks_own_phase_may_weigh_a_term_that_this_data_lacks(out):
    settings = {"loss_weights": {"mse": 1}, "phases": {"only": {"steps": 2, "loss_weights": {"depth": 0.5}}}}
    fit(task_with(default_settings=lambda _: settings), out, log={"every": 1})
    assert list(curve(out, "train/mse")) == [1, 2]
