import csv
import signal
from dataclasses import dataclass

import pytest
import torch
from launching import Job, assert_same_run, checkpoints, curve, fit, records, results, steps, train, weights
from safetensors.torch import load_file
from tasks import Measured, Net, Regression, make_points, task_with
from test_resuming import contents

from accel_train import Interrupted, UserError


def errors_of(state, count, seed):
    model, (x, y, _) = Net(), make_points(count, seed)
    model.load_state_dict(state)
    return (model(x) - y).square().mean(1).detach()


def test_when_each_set_is_evaluated(out):
    flags = "--epochs 4 --eval.every-epochs 1.5 --eval.at-start --eval.test-every 6 --task.test-size 3"
    train("Everything", out, f"{flags} --task.train-size 70")  # with the other set, 100 samples: 12.5 steps
    assert list(curve(out, "val/a/mse")) == list(curve(out, "val/b/mse")) == [0, 5, 10, 13]
    assert list(curve(out, "test/mse")) == [6, 12, 13]
    assert [row["set"] for row in csv.DictReader((out / "results.csv").open())] == ["val/a", "val/b", "test"]


def test_quick_validation_uses_one_fixed_subset_and_the_test_every_sample(out):
    train("Measured", out, "--steps 3 --eval.every 1 --eval.samples 5 --task.test-size 21")
    [mean_index] = set(curve(out, "val/index").values())
    assert mean_index > 2
    assert results(out)["test/index"] == 10


def test_figures_of_the_whole_set_come_from_summarize(out):
    @dataclass
    class Median(Measured):
        def metrics(self, model, batch):
            return super().metrics(model, batch) | {"name": batch["name"]}

        def summarize(self, values):
            assert values["name"] == [f"point {n}" for n in range(37)]
            return {"median": values["mse"].median()}

    fit(Median(), out, steps=2, eval={"batch_size": 4})
    assert results(out)["val/median"] == pytest.approx(errors_of(weights(out), 37, 1).median().item())


def test_metric_that_is_not_per_sample_is_refused(out):
    @dataclass
    class Mean(Regression):
        def metrics(self, model, batch):
            return {"mse": model(batch["x"]).mean()}

    with pytest.raises(UserError, match="one value per sample"):
        fit(Mean(), out, steps=1)


@dataclass
class Scripted(Regression):
    """Its score at each step is given."""

    scores: tuple[float, ...] = (5, 3, 2.95, 4, 1, 2, 0.99, 3, 0, 0)

    def before_step(self, model, progress):
        self.step = progress.step

    def metrics(self, model, batch):
        return {"mse": (model(batch["x"]) - batch["y"]).square().mean(1)}

    def summarize(self, values):
        return {"score": self.scores[self.step], "accuracy": -self.scores[self.step], "mse": values["mse"].mean()}


@pytest.mark.parametrize(("metric", "direction"), [("val/score", "min"), ("accuracy", "auto")])
def test_early_stop_keeps_the_best_and_tests_with_it(out, other, metric, direction):
    watch = {"every": 1, "best": metric, "direction": direction, "patience": 3, "min_improvement": 0.1}
    settings = {"steps": 10, "eval": watch, "optim": {"lr": 0.05}, "checkpoint": {"keep": 1}, "log": {"every": 5}}
    fit(Scripted(test_size=9), out, **settings)
    assert (results(out)["step"], results(out)["best_step"], checkpoints(out)) == (8, 5, [5, 8])
    assert list(curve(out, "train/loss")) == [5, 8]
    assert results(out)["test/mse"] == pytest.approx(errors_of(weights(out, "best.safetensors"), 9, 2).mean().item())
    assert results(out)["val/mse"] == pytest.approx(errors_of(weights(out), 37, 1).mean().item())
    fit(Scripted(test_size=9), other, stop_at=7, **settings)
    assert_same_run(fit(Scripted(test_size=9), other, **settings), out)


def test_best_weights_of_another_shape_are_tested_without_harm(out, other):
    # It never improves after step 2.
    flags = "--steps 12 --eval.every 2 --task.test-size 3 --eval.best index --eval.direction min"
    train("Growing", out, f"{flags} --eval.test-every 5")
    assert weights(out, "best.safetensors")["grid"].shape == (2, 3)
    assert len(set(curve(out, "test/mse").values())) == 1
    assert torch.equal(weights(out)["grid"], weights(train("Growing", other, "--steps 12"))["grid"])


def test_eval_only_repeats_a_runs_results_and_leaves_it_alone(out):
    flags = "--steps 6 --task.width 8 --task.test-size 4 --ema-decay 0.9"
    flags += " --eval.every 2 --eval.best mse --eval.direction max"
    before = contents(train("Growing", out, flags))
    train("Growing", out, "--eval-only")  # the run's own settings come from its folder
    assert results(out / "eval") == {k: v for k, v in results(out).items() if not k.startswith("train/")}
    assert {path: data for path, data in contents(out).items() if "eval" not in path.parts} == before


def test_eval_only_writes_each_samples_metrics_and_outputs(out, other):
    source = train("Measured", other, "--steps 3") / "model.safetensors"
    flags = f"--eval-only --init-from {source} --eval.save-metrics --eval.save-outputs --eval.batch-size 5"
    Job("Measured", out, flags, processes=2).succeed()
    rows = list(csv.DictReader((out / "samples" / "val.csv").open()))
    assert [float(row["mse"]) for row in rows] == pytest.approx(errors_of(weights(other), 37, 1).tolist(), rel=1e-5)
    error = (load_file(out / "outputs" / "val" / "000036.safetensors")["y"] - make_points(37, 1)[1][36]).square().mean()
    assert error.item() == pytest.approx(float(rows[36]["mse"]), rel=1e-5)
    assert not checkpoints(out)


def test_eval_only_without_metrics_gives_each_samples_loss(out):
    train("Regression", out, "--steps 9", stop_at=2)
    train("Regression", out, "--eval-only --eval.save-metrics")
    rows = list(csv.DictReader((out / "eval" / "samples" / "val.csv").open()))
    expected = errors_of(weights(out / "checkpoints" / "step-00000002"), 37, 1)
    assert [float(row["loss"]) for row in rows] == pytest.approx(expected.tolist(), rel=1e-5)


@pytest.mark.parametrize("flags", ["", "--phases a steps=50 b steps=70,eval.best=val/a/mse"])
def test_dry_run_tries_everything_and_keeps_nothing(out, tmp_path, monkeypatch, capsys, flags):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert len(list(steps("Everything", out, f"--dry-run --task.test-size 99 {flags}"))) == 1 + bool(flags)
    output = capsys.readouterr().out
    assert all(word in output for word in ("val/a/mse", "Resuming", "test/mse", "Dry run passed"))
    monkeypatch.setenv("FAULT", "export 0 raise")
    with pytest.raises(ZeroDivisionError):
        train("Everything", out, f"--dry-run {flags}")
    assert not list(tmp_path.iterdir())


def test_generator_can_be_stepped_asked_and_closed_without_loss(out, other):
    flags = "--steps 12 --task.dropout 0.2 --log.every 4"
    loop = steps("Regression", out, flags)
    next(loop).request_save()
    next(loop).request_evaluation()
    torch.manual_seed(123)  # what the caller does between steps is its own business
    third = next(loop)
    assert (third.step, third.progress.step) == (3, 2)
    assert third.terms == {"mse": third.loss}
    assert third.metrics["val/mse"] == curve(out, "val/mse")[2]
    loop.close()
    assert checkpoints(out) == [1, 3]
    train("Regression", out, flags), train("Regression", other, flags)
    assert records(out)[1:] == records(other)
    assert results(out) == results(other)


def test_out_may_hold_the_time(tmp_path):
    train("Regression", tmp_path / "run-{time}", "--steps 1")
    assert len(list(tmp_path.glob("run-2*-*/results.json"))) == 1


def test_buffer_that_evaluation_carries_from_batch_to_batch_is_named_on_two_processes(out):
    assert "Evaluation changes centre" in Job("Centring", out, "--steps 2", processes=2).succeed().output


def test_eval_only_refuses_a_count_under_a_misspelt_name(out, other):
    train("Regression", out, "--steps 1")
    task = task_with(counts=lambda self, batch: {"mes": batch["mask"].sum()})
    with pytest.raises(UserError, match="So mse would count by samples"):
        fit(task, other, eval_only=True, init_from=out)


def test_derivative_that_fails_with_gradients_too_keeps_its_own_error(out):
    task = task_with(metrics=lambda self, model, batch: batch["x"].sum().backward())
    with pytest.raises(RuntimeError, match="does not require grad"):
        fit(task, out, steps=1)


def test_signal_ends_the_pictures_after_the_current_batch(out):
    sizes = []

    def visualize(self, model, batch):
        sizes.append(len(batch["x"]))
        signal.raise_signal(signal.SIGUSR1)
        return {}

    with pytest.raises(Interrupted):
        fit(task_with(visualize=visualize), out, steps=1, eval={"batch_size": 2}, media={"samples": 6})
    assert sizes == [2]
