"""A task's scheduler goes on where it was when the model changes or the run grows, and timm's are told the time."""

from dataclasses import dataclass

import pytest
import torch
from launching import curve, fit
from tasks import Net, Regression, Streamed, task_with
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from accel_train import UserError

EACH_STEP = {"log": {"every": 1}, "eval": {"every": 1, "best": "val/mse"}}


@dataclass
class Stalling(Regression):
    """No evaluation after the first counts as better, so every second one halves the rate."""

    def build_optimizer(self, model):
        parts = [part for part in model.children() if next(part.parameters()).requires_grad]
        return torch.optim.SGD([{"params": part.parameters()} for part in parts], 0.08)

    def build_scheduler(self, optimizer, total_steps):
        return ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.99)


HALVED = [0.08, 0.08, 0.08, 0.04, 0.04, 0.02]


def first_rates(out):
    return list(curve(out, "train/lr/group0").values())


def test_plateau_scheduler_keeps_its_count_in_a_longer_run(out):
    fit(Stalling(), out, steps=4, **EACH_STEP)
    fit(Stalling(), out, steps=6, **EACH_STEP)
    assert first_rates(out) == HALVED


def test_plateau_scheduler_keeps_its_count_when_a_parameter_is_replaced(out):
    def before_step(_, model, progress):
        if progress.step == 4:
            model.head.bias = nn.Parameter(model.head.bias.clone())

    fit(task_with(Stalling, before_step=before_step), out, steps=6, **EACH_STEP)
    assert first_rates(out) == HALVED


def test_plateau_scheduler_keeps_its_count_when_a_group_is_added(out):
    def build_model(_):
        model = Net()
        model.head.requires_grad_(False)
        return model

    def before_step(_, model, progress):
        model.head.requires_grad_(progress.step >= 4)

    fit(task_with(Stalling, build_model=build_model, before_step=before_step), out, steps=6, **EACH_STEP)
    assert first_rates(out) == HALVED
    assert list(curve(out, "train/lr/group2").values()) == [0.08, 0.04]  # as after add_param_group


def test_one_of_two_optimizers_may_go_without_a_scheduler_across_a_stop(out):
    def task():
        return task_with(
            build_optimizer=lambda _, model: [torch.optim.SGD(part.parameters(), 0.08) for part in model.children()],
            build_scheduler=lambda _, o, total: (
                StepLR(o, 1, 0.5) if o.param_groups[0]["params"][0].shape[1] == 4 else None
            ),
        )

    fit(task(), out, steps=4, stop_at=2, log={"every": 1})
    fit(task(), out, steps=4, log={"every": 1})
    assert first_rates(out) == [0.08, 0.04, 0.02, 0.01]
    assert list(curve(out, "train/lr/group1").values()) == [0.08] * 4


class InEpochs:
    """As timm's schedulers are."""

    t_in_epochs = True

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 1 / (1 + epoch)

    def step_update(self, updates):
        pass

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def in_epochs(task, optimizer, total_steps):
    return InEpochs(optimizer)


def test_scheduler_that_counts_in_epochs_is_told_each_and_needs_their_length(out, other):
    fit(task_with(build_scheduler=in_epochs), out, steps=5, batch_size=50, optim={"lr": 1}, log={"every": 1})
    assert list(curve(out, "train/lr").values()) == pytest.approx([1, 1, 1 / 2, 1 / 2, 1 / 3])
    with pytest.raises(UserError, match="InEpochs with t_in_epochs needs the length of the data"):
        fit(task_with(Streamed, build_scheduler=in_epochs), other, steps=5)
