"""Each feature against a hand-written loop or torch's own."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from launching import Job, assert_close, curve, fit, records, train, weights
from tasks import Net, Regression, make_points
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel

from accel_train import Data
from accel_train.optim import param_groups

FULL = "--steps 8 --batch-size 100 --log.every 1"
X, Y, _ = make_points(100, 0)


def by_hand(make_optimizers, before_step=None, loss=None, after_step=None, **net):
    torch.manual_seed(0)
    model = Net(**net)
    optimizers = make_optimizers(model)
    for step in range(8):
        model.zero_grad()
        (loss(model, step) if loss else (model(X) - Y).square().mean()).backward()
        if before_step:
            before_step(model, optimizers, step)
        for optimizer in optimizers:
            optimizer.step()
        if after_step:
            after_step(model)
    return model.state_dict()


@pytest.mark.parametrize(
    ("flags", "make"),
    [
        ("", lambda p: optim.AdamW(p, weight_decay=0)),
        (
            "--optim.name adam --optim.weight-decay 0.1 --optim.options betas [0.5,0.9]",
            lambda p: optim.Adam(p, betas=(0.5, 0.9), weight_decay=0.1),
        ),
        (
            "--optim.name sgd --optim.lr 0.1 --optim.options momentum 0.9 nesterov true",
            lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True),
        ),
        ("--optim.name rmsprop", optim.RMSprop),
        ("--optim.name NAdam", optim.NAdam),
        ("--optim.name adagrad", optim.Adagrad),
        ("--optim.name adafactor", optim.Adafactor),
    ],
)
def test_optimizer_by_name_equals_torchs_across_a_stop(out, flags, make):
    train("Regression", out, f"{FULL} {flags}", stop_at=3)
    assert_close(train("Regression", out, f"{FULL} {flags}"), by_hand(lambda model: [make(model.parameters())]))


def test_muon_takes_the_matrices_and_adamw_the_rest(out, monkeypatch):
    monkeypatch.setattr(
        param_groups, "cpu_has_bf16", lambda: True
    )  # as torch's does on any CPU; float32 is tested below

    def make(model):
        hidden = [model.body[0].weight, model.blocks[0].weight]
        rest = [p for p in model.parameters() if all(p is not other for other in hidden)]
        return [optim.Muon(hidden, 0.01, 0, adjust_lr_fn="match_rms_adamw"), optim.AdamW(rest, 0.01, weight_decay=0)]

    train("Regression", out, f"{FULL} --optim.name muon --optim.lr 0.01 --optim.groups head optimizer=adamw")
    assert_close(out, by_hand(make), tolerance=1e-3)  # Muon works in bf16


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_works_in_float32_on_a_cpu_without_bf16(monkeypatch, nesterov):
    monkeypatch.setattr(param_groups, "cpu_has_bf16", lambda: False)
    weight = torch.nn.Parameter(torch.zeros(6, 10))
    weight.grad = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    optimizer = param_groups.Muon([weight], lr=1, momentum=0.5, nesterov=nesterov)
    optimizer.step()
    # The iteration leaves the singular vectors alone, and puts the values through a polynomial five times.
    left, values, right = torch.linalg.svd(weight.grad.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(weight.detach().double(), -left * values @ right, rtol=0, atol=1e-5)
    assert torch.equal(optimizer.state[weight]["momentum_buffer"], weight.grad / 2)


def test_groups_have_their_own_options_and_their_names(out):
    def make(model):
        groups = [
            {"params": [model.body[0].bias, model.blocks[0].bias], "weight_decay": 0},
            {"params": [model.body[0].weight, model.blocks[0].weight]},
            {"params": [model.head.weight], "lr": 0.001, "betas": (0.5, 0.6)},
            {"params": [model.head.bias], "lr": 0.001, "betas": (0.5, 0.6), "weight_decay": 0},
        ]
        return [optim.AdamW(groups, lr=0.01, weight_decay=0.5)]

    groups = "--optim.groups *.bias weight_decay=0 --optim.groups head lr_scale=0.1,betas=[0.5,0.6]"
    assert_close(train("Regression", out, f"{FULL} --optim.lr 0.01 --optim.weight-decay 0.5 {groups}"), by_hand(make))
    assert curve(out, "train/lr/head")[1] == pytest.approx(0.001)
    assert ["head", "3", "trainable", "*.bias+head"] in [line.split() for line in (out / "logs/model.txt").open()]


def test_frozen_module_keeps_its_weights_and_statistics_through_evaluations(out):
    train("Regression", out, f"{FULL} --task.batch-norm --freeze body --eval.every 2 --optim.weight-decay 0.5")
    torch.manual_seed(0)
    start = Net(batch_norm=True).state_dict()
    assert {name for name, value in weights(out).items() if torch.equal(value, start[name])} == {
        name for name in start if name.startswith("body")
    }


def test_clipping_per_module_with_its_norms_logged(out):
    norms = []

    def clip(model, optimizers, step):
        norms.append(nn.utils.clip_grad_norm_(model.head.parameters(), 0.05).item())
        nn.utils.clip_grad_norm_(model.body.parameters(), 0.02)

    train("Regression", out, f"{FULL} --optim.name sgd --optim.lr 0.5 --optim.clip-modules head 0.05 body.* 0.02")
    assert_close(out, by_hand(lambda model: [optim.SGD(model.parameters(), 0.5)], clip))
    assert list(curve(out, "train/grad_norm/head").values()) == pytest.approx(norms, rel=1e-4)


def warmed(then):
    return lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o, 1 / 4, 1, 3), then(o)], [4])


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize(
    ("flags", "make"),
    [
        ("linear", lambda o: schedulers.LinearLR(o, 1, 0, 20)),
        ("cosine --optim.final 0.1", lambda o: schedulers.CosineAnnealingLR(o, 20, 0.1)),
        ("exponential --optim.final 0.01", lambda o: schedulers.ExponentialLR(o, 0.01 ** (1 / 20))),
        ("step --optim.step-size 6 --optim.gamma 0.5", lambda o: schedulers.StepLR(o, 6, 0.5)),
        ("milestones --optim.milestones 3 0.5", lambda o: schedulers.MultiStepLR(o, [3, 10])),
        ("constant --optim.warmup 4", lambda o: schedulers.LinearLR(o, 1 / 4, 1, 3)),
        ("cosine --optim.warmup 4", warmed(lambda o: schedulers.CosineAnnealingLR(o, 16))),
        (
            "wsd --optim.warmup 4 --optim.decay-share 0.25",
            warmed(lambda o: schedulers.LambdaLR(o, lambda n: min(1, (16 - n) / 4))),
        ),
    ],
)
def test_schedule_equals_torchs(out, flags, make):
    train("Regression", out, f"--steps 20 --log.every 1 --optim.lr 1 --optim.schedule {flags}")
    scheduler, rates = make(optim.SGD([nn.Parameter(torch.ones(1))], lr=1)), []
    for _ in range(20):
        rates += scheduler.get_last_lr()
        scheduler.step()
    assert list(curve(out, "train/lr").values()) == pytest.approx(rates)


def test_other_options_and_loss_weights_follow_their_schedules(out):
    def set_options(model, optimizers, step):
        optimizers[0].param_groups[0].update(
            weight_decay=0.1 * (1 + 9 * step / 8), betas=(0.9 * (1 - step / 16), 0.999)
        )

    def loss(model, step):
        return (model(X) - Y).square().mean() + 3 * 0.1 ** (step / 8) * model(X).abs().mean()

    flags = (
        "--optim.lr 0.01 --optim.weight-decay 0.1 --optim.schedules weight-decay linear,final=10 beta1 linear,final=0.5"
    )
    train("TwoTerms", out, f"{FULL} {flags} --loss-weights size 3 --loss-schedules size exponential")
    assert_close(out, by_hand(lambda model: [optim.AdamW(model.parameters(), 0.01)], set_options, loss))
    assert curve(out, "train/weight_decay")[5] == pytest.approx(0.55)
    assert curve(out, "train/weight/size")[1] == 3


def test_term_of_weight_0_is_logged_and_kept_out_of_the_gradient(out, other):
    @dataclass
    class Logged(Regression):
        def losses(self, model, batch, progress):
            return super().losses(model, batch, progress) | {"nan": (-model(batch["x"]).abs()).sqrt().mean(), "n": 3}

    fit(Logged(), out, steps=5, loss_weights={"nan": 0, "n": 0})
    assert_close(out, fit(Regression(), other, steps=5), tolerance=0)
    assert curve(out, "train/n") == {5: 3}
    assert curve(out, "train/nan") == {5: None}


def test_ema_equals_averaged_model(out):
    def average(old, new, updates):  # AveragedModel's first update only copies, and counts as one
        decay = min(0.3, updates.item() / (9 + updates.item()))
        return decay * old + (1 - decay) * new

    def make(model):
        make.averaged = AveragedModel(model, avg_fn=average)
        make.averaged.update_parameters(model)
        return [optim.SGD(model.parameters(), 0.1)]

    by_hand(make, after_step=lambda model: make.averaged.update_parameters(model), batch_norm=True)
    train("Regression", out, f"{FULL} --task.batch-norm --optim.name sgd --optim.lr 0.1 --ema-decay 0.3")
    expected = make.averaged.module.eval()
    assert_close(out, expected.state_dict())
    x, y, _ = make_points(37, 1)
    assert curve(out, "val/mse")[8] == pytest.approx((expected(x) - y).square().mean().item(), rel=1e-5)


def test_sparse_embedding_trains_with_sparse_adam(out):
    @dataclass
    class Sparse(Regression):
        def build_data(self):
            return Data(torch.arange(3))

        def build_model(self):
            return nn.Embedding(5, 2, sparse=True)

        def losses(self, model, batch, progress):
            return {"size": model(batch).square().mean()}

    fit(Sparse(), out, steps=1, optim={"name": "sparseadam", "lr": 0.1})
    torch.manual_seed(0)
    moved = (weights(out)["weight"] - nn.Embedding(5, 2).weight).abs()
    assert moved[:, 0].tolist() == pytest.approx([0.1, 0.1, 0.1, 0, 0], abs=1e-4)


@pytest.mark.parametrize(("at", "processes"), [(None, 1), ("blocks.0", 1), (None, 2), ("blocks.0", 2)])
def test_gradient_analysis_equals_autograd(out, at, processes):
    flags = f"--steps 1 --batch-size 100 --micro-batch-size 25 --log.gradients-every 1 --log.gradients-at {at}"
    train("TwoTerms", out, flags) if processes == 1 else Job("TwoTerms", out, flags, processes).succeed()
    torch.manual_seed(0)
    model, outputs = Net(), []
    model.blocks[0].register_forward_hook(lambda module, inputs, output: outputs.append(output))
    terms = {"size": model(X).abs().mean(), "mse": (model(X) - Y).square().mean()}
    targets = outputs if at else list(model.parameters())
    flat = {
        name: torch.cat([g.flatten() for g in torch.autograd.grad(value, targets, materialize_grads=True)])
        for name, value in terms.items()
    }
    expected = {"step": 1, "gradients/cosine/mse-size": torch.cosine_similarity(*flat.values(), dim=0).item()}
    measures = {"norm": torch.norm, "max": lambda g: g.abs().max(), "variance": lambda g: g.var(correction=0)}
    for (name, gradient), (kind, measure) in itertools.product(flat.items(), measures.items()):
        expected[f"gradients/{name}/{kind}"] = measure(gradient).item()
    assert records(out)[0] == pytest.approx(expected, rel=1e-4, abs=1e-12)
