"""What the trackers of --track.to are given."""

import json
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker
from launching import curve, train

from accel_train import Mesh, Text, UserError
from accel_train.reporting.tracker_adapters import _wandb_media


def test_any_of_accelerates_trackers_gets_the_settings_and_the_numbers(out, monkeypatch, capsys):
    seen = {"losses": {}}

    class Recorder(GeneralTracker):
        name, requires_logging_directory, tracker = "recorder", True, None

        def __init__(self, run_name, logging_dir):
            super().__init__()
            seen.update(project=run_name, folder=logging_dir)

        def store_init_configuration(self, values):
            seen["steps"] = values["steps"]

        def log(self, values, step):
            if "train/loss" in values:
                seen["losses"][step] = values["train/loss"]

        def finish(self):
            seen["is_finished"] = True

    flags = "--steps 2 --log.every 1 --track.to recorder --track.project p --track.artifacts all"
    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "recorder", Recorder)
    with pytest.raises(UserError, match="pip install recorder"):
        train("Measured", out, flags)
    package = types.ModuleType("recorder")
    package.__spec__ = ModuleSpec("recorder", None)
    monkeypatch.setitem(sys.modules, "recorder", package)
    losses = curve(train("Measured", out, flags), "train/loss")
    assert seen == {"project": "p", "folder": str(out / "logs"), "steps": 2, "losses": losses, "is_finished": True}
    assert "failed" not in capsys.readouterr().err


@pytest.fixture
def file_for_wandb(monkeypatch):
    """The text of the file that it would upload."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip("wandb")
    return lambda media, path: Path(_wandb_media(media, Path(path))._path).read_text()


def test_wandb_gets_text_as_text(file_for_wandb, tmp_path):
    (tmp_path / "words.txt").write_text("a <b>")
    assert "<pre>a &lt;b&gt;</pre>" in file_for_wandb(Text("a <b>"), tmp_path / "words.txt")


def test_wandb_gets_a_mesh_as_obj_which_counts_from_one(file_for_wandb):
    lines = file_for_wandb(Mesh(torch.eye(3), torch.tensor([[0, 1, 2]])), "mesh.ply").splitlines()
    assert lines == ["v 1.0 0.0 0.0", "v 0.0 1.0 0.0", "v 0.0 0.0 1.0", "f 1 2 3"]


@pytest.mark.parametrize("points", [torch.eye(3, requires_grad=True), np.eye(3)])
def test_wandb_gets_a_point_cloud_of_a_tensor_or_an_array(file_for_wandb, points):
    assert json.loads(file_for_wandb(Mesh(points), "points.ply")) == np.eye(3).tolist()
