"""Optimizers and schedulers as researchers bring them, each against the same object in a plain loop."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from launching import Job, assert_close, assert_same_run, curve, fit, results, train, weights
from tasks import Net, Regression, make_points, task_with
from torch import nn, optim
from torch.optim import lr_scheduler

import accel_train
from accel_train import UserError

X, Y, _ = make_points(100, 0)
FULL = {"steps": 8, "batch_size": 100, "log": {"every": 1}}


def plain(make_optimizer, make_scheduler=None, steps=8, with_closure=False):
    torch.manual_seed(0)
    model, rates = Net(), []
    optimizer = make_optimizer(model)
    scheduler = make_scheduler and make_scheduler(optimizer, steps)

    def closure():
        optimizer.zero_grad()
        loss = (model(X) - Y).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        if not isinstance(optimizer, optim.LBFGS):
            closure()
        optimizer.step(*[closure][:with_closure])
        if scheduler:
            scheduler.step()
    return model.state_dict(), rates


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, 0.9)


def stopped_and_resumed(make_task, out, **settings):
    fit(make_task(), out, stop_at=3, **FULL | settings)
    return fit(make_task(), out, **FULL | settings)


SCHEDULERS = {
    "warm-up from 0": lambda o, total: lr_scheduler.LambdaLR(o, lambda step: min(1, step / 4)),
    "one cycle": lambda o, total: lr_scheduler.OneCycleLR(o, 0.3, total),
    "cyclic": lambda o, total: lr_scheduler.CyclicLR(o, 0.01, 0.2, 2),
    "cosine": lambda o, total: lr_scheduler.CosineAnnealingLR(o, total),
    "milestones": lambda o, total: lr_scheduler.MultiStepLR(o, [2, 5]),
    "chained": lambda o, total: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
    "swa": lambda o, total: optim.swa_utils.SWALR(o, 0.01, 4),
}


def test_longer_run_and_another_rate_reach_a_torch_scheduler(out):
    def task():
        return task_with(build_scheduler=lambda _, o, total: SCHEDULERS["cosine"](o, total))

    fit(task(), out, **FULL, optim={"lr": 0.1})
    fit(task(), out, **FULL | {"steps": 16}, optim={"lr": 0.1}, stop_at=12)
    fit(task(), out, **FULL | {"steps": 16}, optim={"lr": 0.2}, accept_changes=True)
    rates = plain(sgd, SCHEDULERS["cosine"], steps=16)[1]
    assert list(curve(out, "train/lr").values())[8:] == pytest.approx(rates[8:12] + [2 * rate for rate in rates[12:]])


def test_scheduler_that_the_task_steps_itself_is_refused_unless_it_saves_it_too(out):
    def build_optimizer(self, model):
        self.scheduler = SCHEDULERS["warm-up from 0"](sgd(model), 8)
        return self.scheduler.optimizer

    methods = {"build_optimizer": build_optimizer, "after_step": lambda self, model, progress: self.scheduler.step()}
    with pytest.raises(UserError, match="Return it from build_scheduler"):
        fit(task_with(**methods), out, **FULL)
    methods["state_dict"] = lambda self: self.scheduler.state_dict()
    methods["load_state_dict"] = lambda self, state: self.scheduler.load_state_dict(state)
    assert_close(fit(task_with(**methods), out, **FULL), plain(sgd, SCHEDULERS["warm-up from 0"])[0])


@pytest.mark.parametrize(
    ("methods", "settings", "message"),
    [
        ({"build_scheduler": lambda _, o, n: lr_scheduler.StepLR(o, 1)}, {"optim.warmup": 2}, "Keep one of the two"),
        ({"build_scheduler": lambda _, o, n: lr_scheduler.ReduceLROnPlateau(o)}, {}, "add --eval.best"),
        ({"build_scheduler": lambda _, o, n: lr_scheduler.OneCycleLR(o, 1, n)}, {"minutes": 1}, "--minutes"),
        ({"build_scheduler": lambda _, o, n: [lr_scheduler.StepLR(o, 1)]}, {}, "one torch scheduler"),
        ({"build_optimizer": lambda _, m: [o := sgd(m), lr_scheduler.StepLR(o, 1)]}, {}, "StepLR.*build_scheduler"),
        ({"build_optimizer": lambda _, m: SelfPaced(m.parameters())}, {"optim.schedule": "cosine"}, "no learning rate"),
        ({}, {"optim.schedule": "plateau"}, "add --eval.best"),
        ({}, {"optim.warmup": "2 days"}, "cannot read '2 days'"),
        ({}, {"optim.schedules": {"lr/haed": "cosine"}, "optim.groups": {"head": {}}}, "Did you mean lr/head"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(out, methods, settings, message):
    with pytest.raises(UserError, match=message):
        task = task_with(**methods)
        next(accel_train.run(task, accel_train.configure(task, out=out, **settings)))


def test_plateau_schedule_equals_torchs_across_a_stop(out):
    scores = [5, 4, 4.5, 4.2, 4.1, 3, 3.5, 3.5, 3.5, 3.5, 3.5, 3.5, 3.5, 3.5]

    def task():
        return task_with(
            before_step=lambda self, _, p: setattr(self, "at", p.step),
            model_metrics=lambda self, _: {"error": scores[self.at]},
        )

    options = {"lr": 1, "schedule": "plateau", "gamma": 0.5, "patience": 1, "final": 0.1}
    settings = {"steps": 14, "optim": options, "eval": {"every": 1, "best": "error"}, "log.every": 1}
    fit(task(), out, stop_at=7, **settings), fit(task(), out, **settings)
    optimizer, rates = optim.SGD([nn.Parameter(torch.ones(1))], lr=1), []
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, min_lr=0.1)
    for score in scores:
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(score)
    assert list(curve(out, "train/lr").values()) == rates
    assert rates[-1] == 0.1


@pytest.mark.parametrize(
    ("flags", "in_steps"),
    [
        ("--optim.warmup 0.25 --optim.schedule cosine", "--optim.warmup 5 --optim.schedule cosine"),
        ("--optim.warmup 1.5epochs", "--optim.warmup 6"),
        ("--optim.schedule step --optim.step-size 2ep", "--optim.schedule step --optim.step-size 8"),
        ("--optim.schedule step --optim.step-size 0.3", "--optim.schedule step --optim.step-size 6"),
        (
            "--optim.schedule milestones --optim.milestones 1epoch 0.5",
            "--optim.schedule milestones --optim.milestones 4 10",
        ),
        ("--loss-schedules size constant,delay=0.5,warmup=1epoch", "--loss-schedules size constant,delay=10,warmup=4"),
    ],
)
def test_shares_and_epochs_are_steps(out, other, flags, in_steps):
    common = "--steps 20 --batch-size 25 --log.every 1"
    train("TwoTerms", out, f"{common} {flags}", stop_at=3)
    assert_same_run(
        train("TwoTerms", out, f"--config {out}/config.yaml"), train("TwoTerms", other, f"{common} {in_steps}")
    )


def test_each_optimizer_may_have_its_own_schedule_and_a_term_its_delay(out):
    flags = "--steps 4 --log.every 1 --optim.lr 1 --optim.groups head optimizer=sgd --optim.schedules lr/head linear"
    train("TwoTerms", out, f"{flags} --loss-schedules size constant,delay=1,warmup=2")
    assert list(curve(out, "train/lr/head").values()) == [1, 0.75, 0.5, 0.25]
    assert set(curve(out, "train/lr").values()) == {1}
    assert list(curve(out, "train/weight/size").values()) == [0, 0.5, 1, 1]


class SelfPaced(optim.Optimizer):
    """Has no rate, counts its steps in three places, and has an option that cannot be saved."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": None, "shrink": lambda count: 0.1 / count, "count": 0})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["steps"] = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                signs = self.state[parameter].setdefault("signs", torch.zeros_like(parameter, dtype=torch.int8))
                assert signs.dtype == torch.int8
                assert self.state[parameter].setdefault("kind", "sign") == "sign"
                signs += parameter.grad.sign().to(torch.int8)
                parameter -= group["shrink"](group["count"] + self.calls + self.state["steps"]) * signs

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]


class SharpnessAware(optim.SGD):
    def step(self, closure=None):
        assert closure is not None, "this needs a closure"
        moves = {p: 0.05 * p.grad for group in self.param_groups for p in group["params"]}
        with torch.no_grad():
            for parameter, move in moves.items():
                parameter += move
        closure()
        with torch.no_grad():
            for parameter, move in moves.items():
                parameter -= move
        super().step()


OPTIMIZERS = {
    "tensor rate": (lambda model: optim.AdamW(model.parameters(), torch.tensor(0.01)), False),
    "numpy rate": (lambda model: optim.SGD(model.parameters(), np.float64(0.1), 0.9), False),
    "no rate": (lambda model: SelfPaced(model.parameters()), False),
    "lbfgs": (lambda model: optim.LBFGS(model.parameters(), 0.3, max_iter=2), True),
    "sam": (lambda model: SharpnessAware(model.parameters(), 0.1, 0.9), True),
}


@pytest.mark.parametrize(("make", "with_closure"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_own_optimizer_equals_the_plain_loop_across_a_stop(out, make, with_closure):
    def losses(self, model, batch, progress):  # it writes into its batch, which a closure must not see
        return {"mse": (model(batch["x"].mul_(2) / 2) - batch["y"]).square().mean()}

    stopped_and_resumed(
        lambda: task_with(build_optimizer=lambda _, model: make(model), losses=losses), out, micro_batch_size=50
    )
    assert_close(out, plain(make, with_closure=with_closure)[0], tolerance=1e-4)


@pytest.mark.parametrize("rate", [torch.tensor(0.5), np.float32(0.5)], ids=["tensor", "numpy"])
def test_rate_of_any_type_follows_the_schedule(out, rate):
    task = task_with(build_optimizer=lambda _, model: optim.SGD(model.parameters(), rate))
    fit(task, out, **FULL | {"steps": 4}, optim={"schedule": "linear"})
    assert list(curve(out, "train/lr").values()) == [0.5, 0.375, 0.25, 0.125]


class MasterSgd(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("copy", parameter.float())
            parameter.copy_(master.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]))


@dataclass
class Halved(Regression):
    def build_model(self):
        return super().build_model().bfloat16()

    def losses(self, model, batch, progress):
        return {"mse": (model(batch["x"].bfloat16()) - batch["y"]).square().mean()}


@pytest.mark.parametrize("make", [MasterSgd, lambda parameters: optim.NAdam(parameters, 0.02)], ids=["master", "nadam"])
def test_state_keeps_its_precision_beside_bf16_weights(out, other, make, capsys):
    def task():
        return task_with(Halved, build_optimizer=lambda _, model: make(model.parameters()))

    assert_same_run(stopped_and_resumed(task, out), fit(task(), other, **FULL))
    assert "too imprecise" not in capsys.readouterr().err


def test_bf16_weights_that_are_too_coarse_for_their_updates_get_a_warning(out, other, capsys):
    fit(Halved(), other, steps=8, optim={"lr": 1e-2, "warmup": 6})
    assert "too imprecise" not in capsys.readouterr().err
    fit(Halved(), out, steps=8, optim={"lr": 1e-5})
    assert capsys.readouterr().err.count("bfloat16, too imprecise") == 1


def test_ema_of_bf16_weights_follows_them_across_a_stop(out):
    def task():
        moving = {
            "losses": lambda _, model, batch, p: {"gap": (model["w"].float() - 1 - (p.step >= 300) / 4).square().sum()}
        }
        return task_with(build_model=lambda _: nn.ParameterDict({"w": torch.ones(1, dtype=torch.bfloat16)}), **moving)

    settings = {"steps": 400, "batch_size": 1, "ema_decay": 0.99, "optim": {"name": "sgd", "lr": 0.5}, "eval.every": 50}
    fit(task(), out, stop_at=350, **settings)
    expected = 1.25 - 0.25 * np.prod([min(0.99, (1 + n) / (10 + n)) for n in range(300, 400)])
    exported = weights(fit(task(), out, **settings))["w"]
    assert exported.dtype == torch.bfloat16
    assert exported.item() == pytest.approx(expected, abs=2**-8)


class Averaging(optim.SGD):
    """Evaluates at the mean of its iterates."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("other", parameter.detach().clone()).lerp_(parameter.detach(), 0.3)

    def train(self, mode=True):
        if self.param_groups[0].setdefault("is_training", True) != mode:
            self.param_groups[0]["is_training"] = mode
            for parameter, state in self.state.items():
                parameter.data, state["other"] = state["other"], parameter.data

    def eval(self):
        self.train(False)


def test_optimizers_evaluation_mode_gives_the_weights_that_are_scored_exported_and_loaded(out, other):
    built = []
    task = task_with(build_optimizer=lambda _, model: built.append(Averaging(model.parameters(), 0.1)) or built[-1])
    fit(task, other, **FULL | {"steps": 3})
    built[-1].eval()
    expected = [parameter.detach() for parameter in built[-1].param_groups[0]["params"]]
    settings = FULL | {"eval": {"every": 3, "best": "mse", "direction": "max"}}
    fit(task, out, stop_at=3, **settings)
    torch.testing.assert_close(list(accel_train.load_model(out, task).parameters()), expected, rtol=0, atol=0)
    (out / "best.safetensors").unlink()
    fit(task, out, **settings)
    assert_close(weights(out, "best.safetensors"), weights(other), tolerance=0)
    assert curve(out, "val/mse")[3] == results(other)["val/mse"]


def test_optimizer_that_draws_noise_keeps_the_processes_alike(out, other):
    flags = "--steps 4 --micro-batch-size 8"
    Job("Langevin", out, flags, processes=2).succeed()
    assert_close(out, train("Langevin", other, flags))


def test_player_that_trains_its_opponent_is_refused(out, other):
    def losses(self, model, batch, progress):
        hidden = model.body(batch["x"])
        if progress.step % 2:
            return {"generator": -model.head(hidden).mean()}
        return {"critic": model.head(hidden.detach()).mean()}

    players = {"losses": losses, "build_optimizer": lambda _, model: [sgd(model.body), sgd(model.head)]}
    fit(task_with(**players, before_step=lambda _, m, p: m.head.requires_grad_(p.step % 2 == 0)), other, steps=6)
    with pytest.raises(UserError, match="gradient of generator also reaches the optimizer of critic"):
        fit(task_with(**players), out, steps=6)
