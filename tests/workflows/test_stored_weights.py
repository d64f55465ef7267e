"""What --eval-only and `predict` make of a run's weights and settings."""

import shutil

import pytest
import torch
from launching import fit, results, train
from safetensors.torch import load_file
from tasks import Measured, Points, task_with

import accel_train
from accel_train import UserError


def recording(sizes):
    def predict_outputs(self, model, batch):
        sizes.append(len(batch["x"]))
        return {"y": model(batch["x"])}

    return task_with(Measured, predict_outputs=predict_outputs)


def test_dry_run_has_no_results(out):
    assert accel_train.fit(Measured(), out=out, dry_run=True) == {}
    assert not out.exists()


def test_prediction_takes_the_runs_micro_batch_size(out):
    fit(Measured(), out, steps=1, micro_batch_size=4)
    accel_train.predict(out, recording(sizes := []), Points(10, 0))
    assert sizes == [4, 4, 2]


def test_evaluation_takes_the_micro_batch_size_that_the_run_found(out):
    settings = {"batch_size": 16, "micro_batch_size": "auto"}
    fit(task := recording(sizes := []), out, steps=1, **settings)
    fit(task, out, eval_only=True, eval={"save_outputs": True}, **settings)
    assert sizes == [16, 16, 5]


def test_raw_weights_of_a_run_without_an_ema_need_no_checkpoint(out):
    train("Measured", out, "--steps 2 --checkpoint.never")
    train("Measured", out, "--eval-only --eval.weights raw")
    assert results(out / "eval")["val/mse"] == results(out)["val/mse"]


def test_evaluation_says_when_the_tasks_state_is_gone(out, capsys):
    task = task_with(Measured, state_dict=lambda self: {"calls": 1}, load_state_dict=lambda self, state: None)
    shutil.rmtree(fit(task, out, steps=1) / "checkpoints")
    fit(task, out, eval_only=True)
    assert "the task's own state is as at the start of a run" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("saves_outputs", "error", "message"), [(True, UserError, r"Data\(predict=...\)"), (False, KeyError, "label")]
)
def test_set_without_labels_is_sent_to_predict_if_outputs_are_asked_for(out, saves_outputs, error, message):
    fit(Measured(), out, steps=1)
    task = task_with(Measured, metrics=lambda self, model, batch: {"error": batch["label"]})
    with pytest.raises(error, match=message):
        fit(task, out, eval_only=True, eval={"save_outputs": saves_outputs})


def test_earlier_outputs_are_set_aside_only_if_they_differ(out):
    def evaluate(value):
        task = task_with(Measured, predict_outputs=lambda self, model, batch: {"y": torch.zeros(37) + value})
        fit(task, out, eval_only=True, eval={"save_outputs": True, "batch_size": 37})
        files = out.rglob("000000.safetensors")
        return {"set-aside" in file.parts: load_file(file)["y"].item() for file in files}

    fit(Measured(), out, steps=1)
    assert evaluate(1) == evaluate(1) == {False: 1}
    assert evaluate(2) == {False: 2, True: 1}
