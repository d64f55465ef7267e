"""A helper that is a copy of the model has the weights that its phase began with, in every launch."""

import copy
import shutil
from contextlib import chdir
from dataclasses import dataclass

import pytest
import torch
from launching import assert_close, fit, results
from safetensors.torch import save_file
from torch import nn

import accel_train
from accel_train import UserError


@dataclass
class Anchored(accel_train.Task):
    device: str = "cpu"

    def build_data(self):
        return accel_train.Data(torch.eye(4), torch.eye(4))

    def build_model(self):
        self.policy = nn.Linear(4, 1, bias=False, device=self.device)
        return self.policy

    def build_helpers(self):
        return {"reference": copy.deepcopy(self.policy)}

    def losses(self, model, batch, progress):
        reference = self.helper_models["reference"](batch)
        return {"drift": (model(batch) - reference - 1).square().mean()}

    def metrics(self, model, batch):
        return {"reference": self.helper_models["reference"](batch)[:, 0]}


@pytest.fixture
def start(tmp_path):
    save_file({"weight": torch.full((1, 4), 7.0)}, path := tmp_path / "start.safetensors")
    return path


def evaluated_reference(run, out):
    return accel_train.fit(Anchored(), out=out, init_from=run, eval_only=True)["val/reference"]


def test_resume_is_refused_once_the_first_weights_are_gone(out, start):
    fit(Anchored(), out, steps=4, init_from=start, stop_at=2)
    start.unlink()
    with pytest.raises(UserError, match="which are gone, and build_helpers may copy them"):
        fit(Anchored(), out, steps=4, init_from=start)
    assert results(fit(Anchored(), out, steps=4, init_from=start, accept_changes=True))["val/reference"] != 7


def test_evaluation_finds_the_first_weights_from_another_working_folder(out, other, start):
    with chdir(start.parent):
        fit(Anchored(), out, steps=2, init_from=start.name)
    assert evaluated_reference(out, other) == 7


def test_evaluation_finds_the_phase_before_in_a_run_that_has_moved(out, other, tmp_path):
    fit(Anchored(), out, phases={"first": {"steps": 2}, "second": {"steps": 2}}, optim={"lr": 0.1})
    moved = shutil.move(out, tmp_path / "moved")
    assert evaluated_reference(moved, other) == results(moved)["val/reference"]


def test_model_on_the_meta_device_gets_its_first_values_again_for_the_helper(out, other):
    fit(Anchored("meta"), out, steps=4, stop_at=2)
    assert_close(fit(Anchored("meta"), out, steps=4), fit(Anchored("meta"), other, steps=4), tolerance=0)
