"""The optimizer that the loop holds answers as one of torch's does."""

import pytest
from launching import assert_close, curve, fit, train
from loop_edits import edited
from tasks import Net, task_with
from torch import nn, optim

import accel_train
from accel_train import UserError


def two_optimizers(_, model):
    return [
        optim.SGD(model.body.parameters(), 0.1, 0.9),
        optim.Adam([*model.blocks.parameters(), *model.head.parameters()], 0.2),
    ]


def optimizer_after_a_step(folder, build_optimizer):
    found = []
    loop = edited(folder, ("optimizer.zero_grad()", "found.append(optimizer.optimizer)"), found=found)
    accel_train.fit(task_with(build_optimizer=build_optimizer), loop, out=folder / "run", steps=1)
    return found[0]


def test_several_optimizers_show_their_shared_defaults_and_all_their_state(tmp_path):
    optimizer = optimizer_after_a_step(tmp_path, two_optimizers)
    assert optimizer.defaults["lr"] == 0.1
    assert optimizer.defaults.keys().isdisjoint({"momentum", "betas"})
    assert len(optimizer.state) == len(list(Net().parameters()))
    assert [line for line in repr(optimizer).splitlines() if line.endswith("(")] == ["SGD (", "Adam ("]
    with pytest.raises(KeyError, match="No optimizer has this parameter"):
        optimizer.state["steps"] = 1


def test_single_optimizer_takes_state_under_any_key(tmp_path):
    optimizer = optimizer_after_a_step(tmp_path, lambda _, model: optim.SGD(model.parameters(), 0.1))
    optimizer.state["steps"] = 1
    assert optimizer.members[0].state["steps"] == 1


def test_gradients_can_be_zeroed_in_place(tmp_path, out, other):
    seen = []
    code = "optimizer.zero_grad(set_to_none=False)\nseen.append(model.head.bias.grad.tolist())"
    train("Regression", out, "--steps 2", loop=edited(tmp_path, ("optimizer.zero_grad()", code), seen=seen))
    assert seen == [[0, 0, 0]] * 2
    assert_close(out, train("Regression", other, "--steps 2"), tolerance=0)


@pytest.mark.parametrize(("option", "flag"), [("lr", "lr"), ("weight_decay", "weight-decay")])
def test_flag_that_the_tasks_own_optimizer_would_ignore_is_refused(out, option, flag):
    with pytest.raises(UserError, match=f"--optim.{flag} would do nothing"):
        fit(task_with(build_optimizer=two_optimizers), out, optim={option: 0.5})


def test_layer_wise_scale_applies_once_without_a_schedule(out):
    def build_optimizer(_, model):
        return optim.SGD([{"params": model.parameters(), "lr_scale": 0.5}], 0.1)

    settings = {"steps": 4, "log": {"every": 1}}
    fit(task_with(build_optimizer=build_optimizer), out, stop_at=2, **settings)
    fit(task_with(build_optimizer=build_optimizer), out, **settings)
    assert list(curve(out, "train/lr").values()) == [0.05] * 4


class Counting(optim.SGD):
    """Keeps a running value in a list of its group."""

    def step(self):
        [group] = self.param_groups
        group["steps"][0] += 1
        group["lr"] = 0.1 / group["steps"][0]
        super().step()


def test_list_that_an_optimizer_changes_in_its_group_survives_a_stop(out, other):
    def task():
        return task_with(build_optimizer=lambda _, model: Counting([{"params": model.parameters(), "steps": [0]}]))

    fit(task(), out, steps=4, stop_at=2)
    assert_close(fit(task(), out, steps=4), fit(task(), other, steps=4), tolerance=0)


def test_part_that_is_frozen_for_now_stays_in_a_rebuilt_optimizer(out):
    def before_step(_, model, progress):
        model.body.requires_grad_(progress.step != 1)
        if progress.step == 1:
            model.head.bias = nn.Parameter(model.head.bias.clone())

    def build_optimizer(_, model):
        sizes.append(len(trainable := [p for p in model.parameters() if p.requires_grad]))
        return optim.SGD(trainable, 0.1)

    sizes, task = [], task_with(before_step=before_step, build_optimizer=build_optimizer)
    steps = accel_train.run(task, accel_train.configure(task, out=out, steps=3))
    assert [step.model.body[0].weight.requires_grad for step in steps] == [True, False, True]
    assert sizes == [6, 6]


@pytest.mark.parametrize(("weight", "overflows"), [(0.01, False), (1e6, True)])
def test_loop_that_does_not_clip_steps_by_unscaled_fp16_gradients_or_not_at_all(
    tmp_path, out, other, weight, overflows
):
    loop = edited(
        tmp_path,
        ("norms = clip_gradients", "norms = {'grad_norm': torch.zeros(())}"),
        ("optimizer.step(", "optimizer.step()"),
    )
    flags = f"--steps 1 --optim.name sgd --loss-weights mse {weight}"
    train("Regression", out, f"{flags} --optim.lr 10 --precision fp16", loop=loop)
    assert_close(out, train("Regression", other, f"{flags} --optim.lr {0 if overflows else 10}"), tolerance=1e-3)
