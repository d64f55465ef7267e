"""What a copy of the loop, or a task, does to the optimizer and its rate means what it means in plain PyTorch."""

from dataclasses import dataclass

import pytest
import torch
from launching import assert_close, assert_same_run, curve, fit, results, train, weights
from loop_edits import edited
from tasks import Net, Regression, task_with
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, StepLR

import accel_train
from accel_train import UserError

EACH_STEP = {"steps": 6, "log": {"every": 1}}
HALVE = "for group in optimizer.param_groups:\n    group['lr'] *= 0.5"


def rates(out):
    return list(curve(out, "train/lr").values())


def test_edit_for_one_step_does_not_compound_under_a_scheduler(tmp_path, out):
    task = task_with(build_scheduler=lambda _, optimizer, total_steps: StepLR(optimizer, 3))
    accel_train.fit(task, edited(tmp_path, ("schedules.apply", f"...\n{HALVE}")), out=out, optim={"lr": 1}, **EACH_STEP)
    assert rates(out) == pytest.approx([0.5] * 3 + [0.05] * 3)


def test_rate_that_is_lowered_after_a_skipped_step_stays_lower(tmp_path, out):
    loop = edited(tmp_path, ("guard.skip", f"...\n{HALVE}"))
    assert rates(train("Poisoned", out, "--steps 6 --log.every 1 --optim.lr 0.1", loop=loop)) == [0.1] * 4 + [0.05] * 2


def test_load_state_dict_replaces_state_and_options(tmp_path, out, other):
    keep = ("checkpoints.restore()", "...\nfirst = optimizer.state_dict()\nfirst['param_groups'][0]['lr'] = 0.25")
    loaded = edited(tmp_path, keep, ("optimizer.zero_grad()", "...\noptimizer.load_state_dict(first)"))
    by_hand = "...\noptimizer.state.clear()\noptimizer.param_groups[0]['lr'] = 0.25"
    train("Regression", out, "--steps 4", loop=loaded)
    assert_same_run(
        out, train("Regression", other, "--steps 4", loop=edited(tmp_path, ("optimizer.zero_grad()", by_hand)))
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("optimizer.param_groups.append({})", "new parameter group"),
        ("with accelerator.accumulate(objective):\n    pass", "middle of an accumulation"),
    ],
)
def test_edit_that_would_be_lost_is_refused(tmp_path, out, code, message):
    with pytest.raises(UserError, match=message):
        train("Regression", out, "--micro-batches 2", loop=edited(tmp_path, ("guard.begin()", f"{code}\n...")))


@dataclass
class Unfreezing(Regression):
    gamma: float = 0.5
    by_lambda: bool = False

    def build_model(self):
        model = Net(dropout=0.1)
        model.body.requires_grad_(False).eval()
        return model

    def before_step(self, model, progress):
        model.body.requires_grad_(progress.step >= 2)

    def build_optimizer(self, model):
        parts = [part for part in model.children() if next(part.parameters()).requires_grad]
        return torch.optim.SGD([{"params": part.parameters()} for part in parts], 0.1)

    def build_scheduler(self, optimizer, total_steps):
        return LambdaLR(optimizer, lambda n: self.gamma**n) if self.by_lambda else ExponentialLR(optimizer, self.gamma)


@pytest.mark.parametrize("by_lambda", [False, True])
def test_thaw_that_adds_a_group_keeps_the_schedule_and_the_resume(out, other, by_lambda, capsys):
    fit(Unfreezing(by_lambda=by_lambda), out, **EACH_STEP)
    assert "'body' trains from this step on, and is still in evaluation mode" in capsys.readouterr().err
    assert list(curve(out, "train/lr/group1").values()) == pytest.approx([0.1 * 0.5**n for n in range(6)])
    fit(Unfreezing(by_lambda=by_lambda), other, stop_at=4, **EACH_STEP)
    assert_close(fit(Unfreezing(by_lambda=by_lambda), other, **EACH_STEP), out, tolerance=0)


def test_accepted_change_of_a_schedulers_argument_takes_effect(out):
    fit(Unfreezing(), out, stop_at=4, **EACH_STEP)
    assert results(fit(Unfreezing(gamma=1.0), out, accept_changes=True, **EACH_STEP))["train/lr/group1"] == 0.1


def test_optimizer_draws_new_numbers_after_each_closure(out):
    drawn = []

    class Searching(torch.optim.SGD):
        def step(self, closure):
            drawn.extend((closure(), torch.rand(()).item())[1] for _ in range(3))

    fit(task_with(build_optimizer=lambda _, model: Searching(model.parameters())), out, steps=2)
    assert len(set(drawn)) == 6


def test_metric_that_the_loop_adds_is_no_loss_term(tmp_path, out):
    loop = edited(tmp_path, ("metrics = evaluator.validate()", "...\nmetrics['val/psnr'] = -metrics['val/mse']"))
    settings = {"out": out, "steps": 6, "eval": {"every": 2, "best": "psnr"}}
    seen = list(accel_train.validations(Regression(), accel_train.configure(Regression(), **settings), loop))
    assert results(out)["best_step"] == max(seen, key=lambda validation: validation.metrics["val/psnr"]).step == 6


def test_trainable_only_export_keeps_what_an_earlier_phase_trained(out, other):
    flags = "--freeze blocks --export-trainable-only --phases a steps=2 b steps=2,freeze=[blocks,body]"
    assert {name.split(".")[0] for name in weights(train("Regression", out, flags))} == {"body", "head"}
    (out / "model.safetensors").replace(other)
    out.rename(out.with_name("moved"))
    assert isinstance(accel_train.load_model(other, Regression).blocks[0], nn.Linear)


def test_sampler_epoch_that_is_listed_in_mid_step_leaves_the_loops_draws_alone(tmp_path, out, other):
    loop = edited(tmp_path, ("guard.begin()", "model.head.bias.data += torch.rand(3)\n..."))
    train("Sampled", out, "--steps 20 --workers 1", loop=loop)
    assert_close(out, train("Sampled", other, "--steps 20", loop=loop), tolerance=0)
