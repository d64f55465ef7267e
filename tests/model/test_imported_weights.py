"""Weights in a format of the task's own, which its `import_weights` reads."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from launching import fit, weights
from tasks import Regression
from torch import nn

from accel_train import UserError, load_model

POINTS = [[1, 2], [3, 4], [5, 6]]


@dataclass
class Cloud(Regression):
    rows: int = 3

    def build_model(self):
        return nn.ParameterDict({"points": torch.zeros(self.rows, 2), "shift": torch.zeros(2)})

    def import_weights(self, path):
        return {"points": torch.from_numpy(np.loadtxt(path, np.float32)), "shift": torch.ones(2)}

    def losses(self, model, batch, progress):
        return {"size": (model["points"] + model["shift"]).square().mean()}


@pytest.fixture
def file(tmp_path):
    np.savetxt(path := tmp_path / "points.txt", POINTS)
    return path


def test_run_starts_from_a_file_with_other_rows_than_the_model(out, file):
    assert weights(fit(Cloud(rows=1), out, steps=1, init_from=file, freeze=["points"]))["points"].tolist() == POINTS


def test_frozen_part_that_an_export_leaves_out_is_imported_again(out, file):
    fit(Cloud(), out, steps=1, init_from=file, freeze=["points"], export_trainable_only=True)
    assert list(weights(out)) == ["shift"]
    assert load_model(out, Cloud)["points"].tolist() == POINTS


def test_task_that_imports_nothing_is_told_what_the_file_is_not(file):
    with pytest.raises(UserError, match="not a whole PyTorch or safetensors file"):
        load_model(file, Regression)
