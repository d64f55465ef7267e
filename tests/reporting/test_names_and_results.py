"""Names that researchers give to terms and metrics, and what the results then say."""

from contextlib import nullcontext

import pytest
import torch
from launching import assert_close, checkpoints, curve, fit, results, train, weights
from tasks import Measured, Net, Regression, make_points, task_with

import accel_train
from accel_train import UserError
from accel_train.config.best_metric import direction_by_name

HIGHER = (
    "accuracy balanced-accuracy valAcc top1 top5_acc meanIoU mIoU IoU@0.5 mAP50-95 AP50 rougeL ROUGE-L exact_match F1 "
    "f1_macro f_score PSNR ms-ssim AUROC auc30 r2 dice recall_5cm chamfer_f1 spearmanr BLEU4 ndcg@10 delta1 si_sdr"
)
LOWER = "depth_map_rmse error/top1 loss/dice reward_mse "
LOWER += "loss dice_loss valLoss psnr_error mse RMSE l1 L2 lpips FID wer perplexity chamfer MPJPE abs_rel position_cm"


@pytest.mark.parametrize(
    ("names", "direction"), [(HIGHER.split(), "max"), (LOWER.split(), "min"), (["score", "quality", "mapping"], None)]
)
def test_direction_of_the_usual_spellings(names, direction):
    assert {name: direction_by_name(f"val/{name}") for name in names} == dict.fromkeys(names, direction)


def with_term(name, value_of):
    def losses(self, model, batch, progress):
        terms = Regression.losses(self, model, batch, progress)
        return terms | ({} if (value := value_of(terms, progress)) is None else {name: value})

    return task_with(losses=losses)


@pytest.mark.parametrize(("weight", "best_step"), [(1, 1), (-1, 3), (0, 3)])
def test_loss_term_is_best_when_low_unless_it_is_only_logged(out, weight, best_step):
    task = with_term("ssim", lambda _, progress: float(progress.step))
    fit(task, out, steps=3, eval={"every": 1, "best": "ssim"}, loss_weights={"ssim": weight})
    assert results(out)["best_step"] == best_step


def test_unknown_name_of_the_best_needs_a_direction(out):
    with pytest.raises(UserError, match=r"--eval\.direction max"):
        fit(Measured(), out, steps=1, eval={"best": "index"})
    assert results(fit(Measured(), out, steps=1, eval={"best": "index", "direction": "min"}))["best_step"] == 1


@pytest.mark.parametrize("name", ["lr", "grad_norm", "skipped_steps", "loss"])
def test_term_that_is_named_like_a_metric_of_the_loop_hides_nothing(out, other, name):
    ours = results(fit(with_term(name, lambda *_: 123.0), out, steps=2))
    assert ours.pop(f"train/{name}_term") == 123
    assert ours[f"train/{name}"] == results(fit(with_term("other", lambda *_: 123.0), other, steps=2))[f"train/{name}"]


@pytest.mark.parametrize(
    ("total", "weights", "is_refused"),
    [
        (lambda a, b: a + b, {}, True),
        (lambda a, b: torch.stack([5 * a, 0.1 * b]).sum(), {}, True),
        (lambda a, b: a.detach() + b.detach(), {}, True),
        (lambda a, b: a + b, {"both": 0}, False),
        (lambda a, b: a + b, {"both": 1}, False),
        (lambda a, b: a + b, {"camera": 0, "depth": 0}, False),
        (lambda a, b: (a - b).abs(), {}, False),
    ],
)
def test_total_beside_its_parts_is_refused_unless_it_has_a_weight(out, total, weights, is_refused):
    def losses(self, model, batch, progress):
        error = model(batch["x"]) - batch["y"]
        terms = {"camera": error.square().mean(), "depth": error.abs().mean()}
        return terms | {"both": total(*terms.values())}

    with pytest.raises(UserError, match="'both' is a sum of camera, depth") if is_refused else nullcontext():
        fit(task_with(losses=losses), out, steps=3, loss_weights=weights)
    assert (out / "results.json").exists() != is_refused


def test_term_may_start_late_unless_it_looks_like_a_slip(out, other):
    def late(name):
        return with_term(name, lambda terms, progress: terms["mse"].sqrt() if progress.step >= 30 else None)

    assert "train/velocity" in results(fit(late("velocity"), out, steps=32, loss_weights={"velocity": 2}))
    with pytest.raises(UserError, match="--loss-schedules mse2 constant,delay"):  # too like a misspelt `mse`
        fit(late("mse2"), other, steps=32, loss_weights={"mse2": 2})
    fit(late("mse2"), other, steps=32, loss_weights={"mse2": 2}, loss_schedules={"mse2": "constant,delay=30"})


def test_results_hold_no_value_of_an_earlier_step(out):
    task = with_term("early", lambda _, progress: 1.0 if progress.step < 4 else None)
    fit(task, out, steps=8, log={"every": 2}, eval={"every": 2}, stop_at=6)
    fit(task, out, steps=8, log={"every": 2}, eval={"every": 2})
    assert curve(out, "train/early")
    assert curve(out, "val/early")
    assert not [key for key in results(out) if "early" in key]


def test_evaluation_hands_a_loss_that_writes_into_its_batch_a_fresh_one_for_its_second_try(out):
    def losses(self, model, batch, progress):
        x = batch["x"].mul_(0.5).detach().requires_grad_()
        return {"slope": torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].mean(), "size": x.abs().mean()}

    fit(task_with(losses=losses), out, steps=1)
    assert results(out)["val/size"] == pytest.approx(make_points(37, 1)[0].abs().mean().item() / 2)


def test_every_none_outranks_a_tasks_interval_in_epochs(out):
    defaults = {"eval": {"every_epochs": 1}, "checkpoint": {"every_epochs": 1, "keep": 9}}
    fit(task_with(default_settings=lambda _: defaults), out, epochs=3, eval={"every": None}, checkpoint={"every": None})
    assert list(curve(out, "val/mse")) == checkpoints(out) == [10]


def error_of(state, count, seed):
    model, (x, y, _) = Net(), make_points(count, seed)
    model.load_state_dict(state)
    return pytest.approx((model(x) - y).square().mean().item(), rel=1e-5)


def test_eval_weights_choose_what_is_scored_and_kept_as_best(tmp_path):
    flags = "--steps 6 --optim.lr 0.03 --task.test-size 9"
    raw = weights(train("Measured", tmp_path / "plain", flags))
    both = train("Measured", tmp_path / "both", f"{flags} --ema-decay 0.9 --eval.weights both")
    assert (results(both)["val/mse"], results(both)["test/mse"]) == (
        error_of(weights(both), 37, 1),
        error_of(weights(both), 9, 2),
    )
    assert (results(both)["val/raw/mse"], results(both)["test/raw/mse"]) == (error_of(raw, 37, 1), error_of(raw, 9, 2))
    assert results(train("Measured", both, "--eval-only") / "eval").items() <= results(both).items()
    assert results(train("Measured", both, "--eval-only --eval.weights raw") / "eval")["val/mse"] == error_of(
        raw, 37, 1
    )
    for name, own in {"raw": "raw --eval.best mse", "watching": "both --eval.best val/raw/mse"}.items():
        out = train("Measured", tmp_path / name, f"{flags} --ema-decay 0.9 --eval.weights {own}")
        assert_close(weights(out, "best.safetensors"), raw, tolerance=0)
        assert_close(out, both, tolerance=0)
    with pytest.raises(UserError, match="only a checkpoint holds"):
        train("Measured", tmp_path / "scores", f"--eval-only --init-from {both}/model.safetensors")


@pytest.mark.parametrize(
    "settings", [{}, {"phases": {"a": {}, "b": {}}}, {"eval": {"best": "index", "patience": 1, "direction": "min"}}]
)
def test_sweep_sees_each_validation_once_and_fit_gives_the_results(out, other, settings):
    settings = {"steps": 8, "eval.every": 3, "eval.at_start": "phases" not in settings} | settings
    seen = list(accel_train.validations(Measured(), accel_train.configure(Measured(), out=out, **settings)))
    assert [(validation.step, validation.metrics["val/mse"]) for validation in seen] == list(
        curve(out, "val/mse").items()
    )
    assert seen[-1].step == results(out)["step"]
    assert (
        accel_train.fit(Measured(), out=other, **settings)
        == accel_train.fit(Measured(), out=out, **settings)
        == results(out)
    )


def test_pruned_run_is_saved_and_fit_resumes_it(tmp_path, out):
    settings = {"steps": 20, "eval": {"every": 3}}
    for validation in accel_train.validations(Measured(), accel_train.configure(Measured(), out=out, **settings)):
        if validation.step == 6:
            break
    assert checkpoints(out) == [7]
    assert accel_train.fit(Measured(), out=out, **settings) == accel_train.fit(
        Measured(), out=tmp_path / "{time}", **settings
    )
    assert accel_train.fit(Measured(), out=out, eval_only=True) == results(out / "eval")
