"""A step trains on what its `before_step` has left in the data."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from launching import checkpoints, curve, fit
from torch import nn
from torch.utils.data import IterableDataset

from accel_train import Data, Task, UserError

OUT_OF_SIGHT = {"level": 0.0}
STORES = {
    "tensor": (lambda: torch.zeros(1), lambda held, level: held.fill_(level)),
    "array": (lambda: np.zeros(1), lambda held, level: held.fill(level)),
    "list": (lambda: [0.0], lambda held, level: held.insert(0, level)),
    "dict": (lambda: {0: 0.0}, lambda held, level: held.update({0: level})),
}


class Levels:
    def __init__(self, held):
        self.held, self.length = held, 16

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([float(self.held[0]) + OUT_OF_SIGHT["level"]])


class LevelStream(IterableDataset):
    def __init__(self, held):
        self.held = held

    def __iter__(self):
        return (torch.tensor([float(self.held[0])]) for _ in range(16))


@dataclass
class Curriculum(Task):
    store: str = "tensor"
    is_streamed: bool = False

    def default_settings(self):
        return {"steps": 6, "batch_size": 4, "log": {"every": 1}}

    def build_data(self):
        self.levels = (LevelStream if self.is_streamed else Levels)(STORES[self.store][0]())
        return Data(self.levels)

    def build_model(self):
        return nn.Linear(1, 1)

    def before_step(self, model, progress):
        if progress.step >= 2:
            self.change(float(progress.step))

    def change(self, level):
        STORES[self.store][1](self.levels.held, level)

    def losses(self, model, batch, progress):
        return {"fit": model(batch).square().mean(), "level": batch.mean()}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("store", STORES)
def test_step_trains_on_what_before_step_left(out, store, workers):
    fit(Curriculum(store), out, workers=workers)
    assert list(curve(out, "train/level").values()) == [0, 0, 2, 3, 4, 5]


def test_stream_follows_before_step_and_is_refused_in_workers(out, other):
    fit(Curriculum(is_streamed=True), out)
    assert list(curve(out, "train/level").values()) == [0, 0, 2, 3, 4, 5]
    with pytest.raises(UserError, match="--workers 0"):
        fit(Curriculum(is_streamed=True), other, workers=1)


def test_change_outside_the_dataset_is_found_saved_and_refused(out, monkeypatch):
    monkeypatch.setitem(OUT_OF_SIGHT, "level", 0.0)
    monkeypatch.setattr(Curriculum, "change", lambda _, level: OUT_OF_SIGHT.update(level=level))
    with pytest.raises(UserError, match="In step 4, the workers gave other samples"):
        fit(Curriculum(), out, workers=1)
    assert checkpoints(out) == [4]


def test_before_step_that_leaves_the_data_alone_keeps_its_workers(out, monkeypatch, capsys):
    monkeypatch.setattr(Curriculum, "change", lambda *_: None)
    fit(Curriculum(), out, workers=1, steps=70)
    assert "without them" not in capsys.readouterr().out


def test_set_that_grows_is_refused(out, monkeypatch):
    monkeypatch.setattr(Curriculum, "change", lambda task, _: setattr(task.levels, "length", 32))
    with pytest.raises(UserError, match="changed the length"):
        fit(Curriculum(), out)


def test_sample_weights_that_change_are_refused(out, monkeypatch):
    weights = torch.ones(16)
    monkeypatch.setattr(Curriculum, "build_data", lambda _: Data(Levels([0]), sample_weights=weights))
    monkeypatch.setattr(Curriculum, "change", lambda *_: weights[:8].zero_())
    with pytest.raises(UserError, match=r"changed Data\.sample_weights"):
        fit(Curriculum(), out)


def test_step_trains_on_what_before_step_left_in_a_module_of_the_dataset(out, monkeypatch):
    monkeypatch.setitem(
        STORES,
        "module",
        (lambda: nn.ParameterList([torch.zeros(1)]).requires_grad_(False), lambda held, level: held[0].fill_(level)),
    )
    fit(Curriculum("module"), out, workers=1)
    assert list(curve(out, "train/level").values()) == [0, 0, 2, 3, 4, 5]


def test_evaluation_sees_what_before_step_left_in_its_set(out, monkeypatch, capsys):
    def build_data(task):
        task.levels = Levels(torch.zeros(1))
        return Data(torch.zeros(16, 1), task.levels)

    monkeypatch.setattr(Curriculum, "build_data", build_data)
    fit(Curriculum(), out, workers=1, eval={"every": 2})
    assert list(curve(out, "val/level").values()) == [0, 3, 5]
    assert "Training has changed val.held, so evaluation loads without workers" in capsys.readouterr().out
