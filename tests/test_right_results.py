"""Where a run can see that its result would be wrong, it makes it right, or refuses."""

from dataclasses import dataclass

import pytest
import torch
from launching import Job, assert_close, assert_same_run, checkpoints, curve, fit, results, train, weights
from loop_edits import edited
from tasks import Net, Points, Redrawn, Regression, task_with
from torch import nn
from torch.utils.data import ConcatDataset, Subset

import accel_train
from accel_train import UserError
from accel_train.config.best_metric import direction_by_name


def test_globs_add_up_option_by_option(out):
    groups = {
        "body": {"lr_scale": 0.1, "momentum": 0.5},
        "*.bias": {"weight_decay": 0},
        "head": {"lr_scale": 3},
        "head.weight": {"lr": 0.02},
    }
    optim = {"name": "sgd", "lr": 0.2, "weight_decay": 0.3, "groups": groups, "schedules": {"lr/body": "linear"}}
    fit(Regression(), out, steps=4, batch_size=100, optim=optim)
    torch.manual_seed(0)
    model, points = Net(), Points(100, 0)
    options = {
        "body.0.weight": {"lr": 0.02, "momentum": 0.5},
        "body.0.bias": {"lr": 0.02, "momentum": 0.5, "weight_decay": 0},
        "blocks.0.bias": {"weight_decay": 0},
        "head.weight": {"lr": 0.02},
        "head.bias": {"lr": 0.6, "weight_decay": 0},
    }
    own = [{"params": [p], **options.get(name, {})} for name, p in model.named_parameters()]
    optimizer = torch.optim.SGD(own, lr=0.2, weight_decay=0.3)
    for step in range(4):
        for group in optimizer.param_groups[:2]:
            group["lr"] = 0.02 * (1 - step / 4)
        optimizer.zero_grad()
        (model(points.x) - points.y).square().mean().backward()
        optimizer.step()
    assert_close(out, model.state_dict())


@pytest.mark.parametrize(
    "name",
    ["score", "log_likelihood", "within_5cm", "under_5deg", "neg_mse", "accuracy_mm", "loss_reduction", "delta_e"],
)
def test_name_that_leaves_doubt_has_no_direction(name):
    assert direction_by_name(name) is None


def test_unknown_direction_is_refused_before_the_first_step(out):
    with pytest.raises(UserError, match=r"--eval\.direction max"):
        train("Measured", out, "--phases a steps=2 b steps=2,eval.best=val/index")
    assert not list(out.rglob("step-*"))


def clamp(model):
    model.head.weight.clamp_(-0.01, 0.01)


@pytest.mark.parametrize(
    "methods",
    [
        {"after_step": lambda self, model: clamp(model)},
        {"before_steps": lambda self, model, progress: clamp(model)},
        {"metric": lambda self, model, batch: {}},
        {"batch_losses": lambda self, model, embeddings, progress: {}},
    ],
)
def test_method_that_nothing_would_call_is_refused(out, methods):
    with pytest.raises(UserError, match=f"never calls Regression.{next(iter(methods))}"):
        fit(task_with(**methods), out, steps=1)


@dataclass
class WithNamesOfItsOwn(Regression):
    metrics: bool = True
    counts: int = 3
    embed: int = 8
    augment_batch: bool = False

    def build_models(self):
        return [Net()]

    def build_model(self):
        return self.build_models()[0]


def test_fields_and_helpers_may_be_named_like_optional_methods(out, other):
    assert_close(fit(WithNamesOfItsOwn(), out, steps=2), fit(Regression(), other, steps=2), tolerance=0)


@dataclass
class WithPenalty(Regression):
    has_depth: bool = False

    def losses(self, model, batch, progress):
        terms = super().losses(model, batch, progress) | {"kl_divergence": model.head.weight.square().sum()}
        return terms | ({"mse_depth": terms["mse"]} if self.has_depth else {})


@pytest.mark.parametrize("name", ["kl", "penalty"])
@pytest.mark.parametrize("is_default", [False, True])
def test_weight_for_no_term_never_ends_in_success(out, name, is_default):
    settings = {"loss_weights": {name: 0.001}}
    task = task_with(WithPenalty, default_settings=lambda self: settings if is_default else {})
    with pytest.raises(UserError, match=f"the term '{name}' matches nothing"):
        fit(task, out, steps=30, **({} if is_default else settings))
    assert not (out / "results.json").exists()
    if name == "penalty":  # it might have come late, so the steps are kept
        assert results(fit(WithPenalty(), out, steps=30, accept_changes=True))["step"] == 30


def test_task_may_weigh_and_count_a_term_that_it_has_with_other_fields_only(out, capsys):
    task = task_with(
        WithPenalty,
        default_settings=lambda self: {"loss_weights": {"mse_depth": 2}},
        counts=lambda self, batch: {"mse_depth": 1},
    )
    assert results(fit(task, out, steps=25))["step"] == 25
    assert "Warning" not in capsys.readouterr().err


def test_term_of_evaluation_alone_may_have_a_weight(out):
    def losses(self, model, batch, progress):
        return Regression.losses(self, model, batch, progress) | ({} if model.training else {"accuracy": 0.5})

    assert results(fit(task_with(losses=losses), out, steps=2, loss_weights={"accuracy": 0}))["val/accuracy"] == 0.5


class Dropping(Points):
    def __getitems__(self, indices):
        return [self[index] for index in indices if index % 3]


@dataclass
class WithDroppedSamples(Regression):
    def build_data(self):
        return accel_train.Data(Dropping(96, 0), Dropping(37, 1))


@pytest.mark.parametrize("processes", [1, 2])
def test_batch_counts_by_the_samples_that_it_holds(out, processes):
    flags = "--steps 1 --batch-size 96 --micro-batch-size 12 --optim.name sgd --optim.lr 0.5 --eval.batch-size 1"
    Job(f"{__file__}:WithDroppedSamples", out, flags, processes).succeed()
    torch.manual_seed(0)
    model = Net()

    def error(points):
        return (model(points.x) - points.y)[torch.arange(len(points)) % 3 > 0].square().mean()

    error(Points(96, 0)).backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    assert_close(out, model.state_dict())
    assert results(out)["val/mse"] == pytest.approx(error(Points(37, 1)).item())


@pytest.mark.parametrize(
    "wrap", [lambda own: Subset(own, range(30)), lambda own: ConcatDataset([Subset(own, range(30))])]
)
@pytest.mark.parametrize("workers", [0, 1])
def test_wrapped_set_is_redrawn_like_a_bare_one(out, other, wrap, workers):
    fit(task_with(build_data=lambda self: accel_train.Data(Redrawn(30))), other, steps=5)
    assert_same_run(
        fit(task_with(build_data=lambda self: accel_train.Data(wrap(Redrawn(30)))), out, steps=5, workers=workers),
        other,
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_validation_sees_the_first_epoch_of_a_redrawn_set_that_it_shares(out, other, workers):
    def task(is_shared):
        def build_data(self):
            trained = Redrawn(30)
            return accel_train.Data(Subset(trained, range(20)), Subset(trained, [25, 26]) if is_shared else None)

        def metrics(self, model, batch):
            return {"x": batch["x"].sum(1)}

        return task_with(build_data=build_data, **({"metrics": metrics} if is_shared else {}))

    fit(task(True), out, steps=6, workers=workers, eval={"every": 2, "at_start": True})
    assert len(set(curve(out, "val/x").values())) == 1
    assert_close(out, fit(task(False), other, steps=6), tolerance=0)


@dataclass
class Adapting(Regression):
    """Each batch of an evaluation changes the model for the next."""

    changes: str = "parameter"

    def build_model(self):
        model = Net()
        model.register_buffer("seen", torch.zeros(()))
        return model

    def metrics(self, model, batch):
        (model.head.bias.data if self.changes == "parameter" else model.seen).add_(1)
        return {"output": model(batch["x"]).mean(1) + model.seen}


@pytest.mark.parametrize("changes", ["parameter", "buffer"])
def test_evaluation_that_changes_the_model_leaves_training_alone_and_scores_as_on_one_process(
    tmp_path, out, other, changes
):
    task, flags = f"{__file__}:Adapting", f"--task.changes {changes} --steps 4 --micro-batch-size 8 --ema-decay 0.5"
    train(task, out, f"{flags} --eval.every 1")
    plain = weights(train("Regression", tmp_path / "plain", flags.partition(changes)[2]))
    assert_close(out, plain | {"seen": torch.zeros(())}, tolerance=0)
    Job(task, other, f"{flags} --eval.every 1", 2).succeed()
    assert curve(other, "val/output") == pytest.approx(curve(out, "val/output"), abs=1e-5)


@dataclass
class FrozenByRank(Regression):
    def after_step(self, model, progress):
        model.body[0].bias += torch.distributed.get_rank()


def test_frozen_tensors_that_differ_by_process_are_refused(out):
    job = Job(f"{__file__}:FrozenByRank", out, "--steps 2 --freeze body", 2).fail()
    assert "process 1 has other weights than the first, in body.0.bias" in job.output
    assert not checkpoints(out)


@pytest.mark.parametrize(("use", "is_refused"), [("next(extra)", True), ("sum(loader)", False)])
def test_prepared_loader_is_refused_if_a_resume_would_lose_its_place(tmp_path, out, use, is_refused):
    prepare = "loader = accelerator.prepare(torch.utils.data.DataLoader(torch.arange(20.0)))\n...\nextra = iter(loader)"
    loop = edited(tmp_path, ("checkpoints.restore()", prepare), ("ema.update()", f"...\n{use}"))
    if is_refused:
        with pytest.raises(UserError, match="partway through a DataLoader"):
            train("Regression", out, "--steps 3", loop=loop)
    else:
        assert results(train("Regression", out, "--steps 3", loop=loop))["step"] == 3


def test_frozen_model_that_comes_late_is_refused_once_it_changes(tmp_path, out, other):
    late = ("checkpoints.restore()", "...\nlate = accelerator.prepare(nn.Linear(1, 1).requires_grad_(False))")
    assert results(train("Regression", out, "--steps 2", loop=edited(tmp_path, late, nn=nn)))["step"] == 2
    with pytest.raises(UserError, match=r"after checkpoints\.restore"):
        train(
            "Regression",
            other,
            "--steps 2",
            loop=edited(tmp_path, late, ("ema.update()", "...\nlate.bias += 1"), nn=nn),
        )
