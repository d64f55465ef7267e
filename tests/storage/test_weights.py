import argparse
import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from launching import TASKS, assert_close, assert_same_run, fit, results, steps, train, weights
from tasks import Growing, Net, Regression, make_points
from test_checkpointing import Payload
from torch import nn

from accel_train import UserError, configure, load_model, run
from accel_train.storage.weight_sources import fingerprint
from accel_train.storage.weights import write_tensors

NO_TRAINING = "--steps 1 --optim.lr 0 --seed 9"


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(4, 4)  # not a wrapper's prefix, though it looks like one
        self.tied = nn.Linear(4, 4)
        self.tied.weight = self.module.weight
        self.turned = nn.Parameter(torch.randn(3, 4).T)

    def forward(self, x):
        return self.tied(self.module(x).tanh()) @ self.turned


@dataclass
class AwkwardTask(Regression):
    def build_model(self):
        model = Awkward()
        model.tied = torch.compile(model.tied, backend="eager")
        return model


def test_tied_turned_and_compiled_weights_export_and_resume(out, other):
    for step in run(AwkwardTask(), configure(AwkwardTask(), out=out, steps=6)):
        trained = step.model
    assert set(weights(out)) == {"turned", "module.weight", "module.bias", "tied.bias"}
    assert torch.equal(load_model(out, AwkwardTask)(torch.ones(4)), trained(torch.ones(4)))
    fit(AwkwardTask(), other, steps=6, stop_at=3)
    assert_same_run(fit(AwkwardTask(), other, steps=6), out)

    plain = Awkward()
    plain.turned.data = plain.turned.data.contiguous()
    safetensors.torch.load_model(plain, out / "model.safetensors", strict=True)
    torch.testing.assert_close(plain(torch.ones(4)), trained(torch.ones(4)))
    with safetensors.safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "1"
        assert json.loads(file.metadata()["config"])["steps"] == 6


def test_views_into_one_buffer_export(out):
    @dataclass
    class Flat(Regression):
        def build_model(self):
            model, flat = nn.Linear(4, 3), torch.randn(15)
            model.weight.data, model.bias.data = flat[:12].view(3, 4), flat[12:]
            return model

    safetensors.torch.load_model(nn.Linear(4, 3), fit(Flat(), out, steps=2) / "model.safetensors", strict=True)


def test_weights_from_mid_schedule_give_the_same_outputs_in_a_fresh_process(out):
    x = make_points(5, 4)[0]
    for step in steps("Growing", out, "--steps 20 --task.width 8 --optim.lr 0.05"):
        if step.step == 6:
            expected = step.model(x).tolist()
            step.request_stop()
    code = f"import accel_train, tasks; print(accel_train.load_model({str(out)!r}, tasks.Growing)"
    code += "(tasks.make_points(5, 4)[0]).tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=TASKS.parent)) == expected


def test_weights_file_never_chooses_the_code_to_run(out):
    with pytest.raises(UserError, match="Give the task too"):
        load_model(train("Regression", out, "--steps 1"))


def prefixed(state, prefix):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": prefixed(state, "module."), "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        lambda state: {"state_dict": prefixed(state, "model._orig_mod."), "epoch": 3, "best": np.float64(0.5)},
        lambda state: {"net": state, "args": argparse.Namespace(lr=1), "loss": torch.tensor(0.1)},
        lambda state: {"generator": state},
    ],
)
def test_init_from_a_state_dict_as_trainers_save_it(out, tmp_path, wrap):
    state = Net().state_dict()
    torch.save(wrap(state), tmp_path / "weights.pth")
    assert_close(train("Regression", out, f"{NO_TRAINING} --init-from {tmp_path}/weights.pth"), state, tolerance=0)


@pytest.mark.parametrize("part", ["", "model.safetensors", "checkpoints/step-00000010"])
def test_init_from_a_run_takes_its_averaged_and_resized_weights(out, other, part):
    train("Growing", other, "--steps 10 --ema-decay 0.9")
    train("Growing", out, f"{NO_TRAINING} --init-from {other}/{part}")
    assert_close(weights(out) | {"is_late_on": torch.tensor(True)}, other, tolerance=0)  # before_step sets the flag
    assert load_model(out, Growing).grid.shape == (8, 3)


def test_weights_that_do_not_fit_are_listed(out, tmp_path, capsys):
    state = Net().state_dict() | {"head.weight": torch.ones(5, 16), "extra": torch.ones(1)}
    del state["head.bias"]
    safetensors.torch.save_file(state, tmp_path / "w.safetensors")
    flags = f"{NO_TRAINING} --init-from {tmp_path}/w.safetensors"
    with pytest.raises(UserError, match="--no-init-strict") as error:
        train("Regression", out, flags)
    train("Regression", out, f"{flags} --no-init-strict")
    for text in (str(error.value), capsys.readouterr().err):
        assert "missing: head.bias" in text
        assert "unexpected: extra" in text
        assert "head.weight (file (5, 16)" in text
    assert torch.equal(weights(out)["body.0.weight"], state["body.0.weight"])


def test_run_of_another_width_is_not_taken_for_a_resized_one(out, other):
    with pytest.raises(UserError, match="mis-shaped"):
        train("Regression", out, f"--init-from {train('Regression', other, '--steps 1 --task.width 4')}")


def test_own_checkpoint_outranks_init_from(out, other, tmp_path):
    torch.save(Net().state_dict(), tmp_path / "w.pt")
    flags = f"--steps 6 --init-from {tmp_path}/w.pt"
    train("Regression", other, flags), train("Regression", out, flags, stop_at=3)
    (tmp_path / "w.pt").unlink()
    assert_same_run(train("Regression", out, flags), other)


def test_pickled_code_and_broken_files_are_refused(out, tmp_path):
    torch.save({"model": Net().state_dict(), "hook": Payload(tmp_path / "ran")}, tmp_path / "code.pt")
    (tmp_path / "text.pt").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "cut.safetensors").write_bytes(safetensors.torch.save(Net().state_dict())[:-9])
    for name in ("code.pt", "text.pt", "cut.safetensors", "absent.pt"):
        with pytest.raises(UserError, match=name):
            train("Regression", out, f"--init-from {tmp_path / name}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["model_ema", "state_dict_ema", "ema"])
def test_eval_weights_chooses_in_a_foreign_checkpoint_with_an_ema(tmp_path, key):
    models = {"raw": Net(), "average": Net()}
    averaged = {f"module.{name}": tensor for name, tensor in models["average"].state_dict().items()}
    torch.save(
        {"model": models["raw"].state_dict(), key: averaged | {"n_averaged": torch.tensor(9)}}, tmp_path / "x.pt"
    )
    x, y, _ = make_points(37, 1)
    scores = {name: pytest.approx((model(x) - y).square().mean().item()) for name, model in models.items()}
    flags = f"--eval-only --init-from {tmp_path}/x.pt --eval.weights"
    for name, score in scores.items():
        assert results(train("Regression", tmp_path / name, f"{flags} {name}"))["val/mse"] == score
    both = results(train("Regression", tmp_path / "both", f"{flags} both"))
    assert (both["val/mse"], both["val/raw/mse"]) == (scores["average"], scores["raw"])


def test_fingerprint_of_a_large_tensor_reaches_its_end_and_ignores_the_format(tmp_path):
    state = {"table": torch.arange(2.0**18)}
    torch.save(state, tmp_path / "same.pt")
    safetensors.torch.save_file(state, tmp_path / "same.safetensors")
    state["table"][-(2**13) :] = 0
    torch.save(state, tmp_path / "other.pt")
    assert fingerprint(tmp_path / "same.pt") == fingerprint(tmp_path / "same.safetensors")
    assert fingerprint(tmp_path / "same.pt") != fingerprint(tmp_path / "other.pt")


def test_failed_write_is_the_operating_systems_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        write_tensors({"bias": torch.zeros(1)}, tmp_path / "gone" / "model.safetensors")


def test_checkpoint_is_evaluated_with_its_own_settings(out, other):
    train("Regression", out, "--steps 2 --task.width 4")
    train("Regression", other, f"--eval-only --init-from {out}/checkpoints/step-00000002")
    assert results(other)["val/mse"] == results(out)["val/mse"]
