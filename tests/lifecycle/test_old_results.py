"""The same command never presents old results as new, and stored weights bring their split and meaning along."""

import random
import runpy
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from launching import Job, assert_close, fit, results, train, weights
from tasks import Regression, task_with
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split

import accel_train
from accel_train import UserError
from accel_train.config.task_code import TaskCode
from accel_train.recipes.text import LanguageModel

NETS = """
from edited_star import *
from torch import nn

OFFSET = 0.0
SIZES = {"hidden": 3}
SIZES.update(depth=1)
UNUSED = 1
gain = 7


def activate(x, slope=1.0):
    return slope * x * STARRED


class Net(nn.Linear):
    gain = 1.0

    def forward(self, x):
        # a comment
        return self.gain * activate(super().forward(x)) + OFFSET
"""
TASK = """
import os
from dataclasses import dataclass

import torch

import accel_train
import edited_nets
from edited_nets import SIZES, Net

SCRATCH, CALLS = os.urandom(4), []


def palette():
    return "grey"


@dataclass
class Line(accel_train.Task):
    unused: int = 0

    def default_settings(self):
        return {"log": {"every": 7}}

    def build_data(self):
        CALLS.append(SCRATCH)
        return accel_train.Data(torch.linspace(-1, 1, 64)[:, None], torch.linspace(-1, 1, 8)[:, None])

    def build_model(self):
        return Net(1, 1)

    def target(self, batch):
        import edited_late

        return SIZES["hidden"] * edited_nets.activate(batch) + edited_late.SHIFT

    def losses(self, model, batch, progress):
        if progress.step < 0:
            return {}
        return {"mse": (model(batch) - self.target(batch)).square().mean()}

    def caption(self):
        return palette() + " line"

    def visualize(self, model, batch):
        return {"caption": accel_train.Text(self.caption())}
"""


@pytest.fixture
def task_after(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        files = {"edited_nets": NETS, "edited_task": TASK, "edited_late": "SHIFT = 0.5", "edited_star": "STARRED = 1"}
        assert any(old in source for source in files.values())
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        return runpy.run_path(tmp_path / "edited_task.py")["Line"]()

    yield load
    for name in ("edited_nets", "edited_late", "edited_star"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (".square()", ".abs()", "Line.losses"),
        ("+ OFFSET", "- OFFSET", "Net.forward"),
        ("OFFSET = 0.0", "OFFSET = 2.5", "OFFSET"),
        ('"hidden": 3', '"hidden": 4', "SIZES"),
        ("depth=1", "hidden=1", "SIZES"),
        ("STARRED = 1", "STARRED = 2", "STARRED"),
        ("slope=1.0", "slope=2.0", "activate"),
        ("gain = 1.0", "gain = 2.0", "Net.gain"),
        ("SHIFT = 0.5", "SHIFT = 1.5", "edited_late.py"),
        ("    def caption", "    def after_step(self, model, progress): ...\n    def caption", "Line.after_step"),
    ],
)
def test_finished_run_is_refused_after_an_edit_of_any_code_that_its_task_uses(task_after, out, old, new, named):
    fit(task_after(), out, steps=2)
    for accept_changes in (False, True):
        with pytest.raises(UserError, match=f"edited: {named}\n") as refusal:
            fit(task_after(old, new), out, steps=2, accept_changes=accept_changes)
        assert "accept" not in str(refusal.value).partition("\n")[2]
    with pytest.raises(UserError, match="accept_changes=True"):
        fit(task_after(old, new), out, steps=3)
    assert results(fit(task_after(old, new), out, steps=3, accept_changes=True))["step"] == 3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("# a comment", '"""A docstring."""'),
        (
            "        if progress.step < 0:",
            '        """A docstring."""\n        if (\n            progress.step < 0\n        ):',
        ),
        ("UNUSED = 1", "UNUSED = 2"),
        ("gain = 7", "gain = 8"),
        ('"grey"', '"red"'),
        ('" line"', '" curve"'),
        ('{"caption"', '{"title"'),
        ('"every": 7', '"every": 9'),
        ("    unused: int = 0", ""),
        ("SHIFT = 0.5", "SHIFT = 0.5  # a comment"),
    ],
)
def test_what_changes_no_result_is_no_edit(task_after, out, old, new):
    before = TaskCode(task := task_after()).checksums()
    fit(task, out, steps=2)
    assert TaskCode(task).checksums() == TaskCode(task_after(old, new)).checksums() == before


def test_evaluation_says_that_the_code_is_not_the_runs_and_needs_no_removed_field(task_after, out, tmp_path, capsys):
    fit(task_after(), out, steps=2)
    cls = type(task_after("    unused: int = 0", ""))
    assert accel_train.load_model(out / "model.safetensors", cls).weight.equal(weights(out)["weight"])
    Job(f"{tmp_path}/edited_task.py", out, "--eval-only").succeed()
    assert results(out / "eval")["val/mse"] == results(out)["val/mse"]
    fit(task_after("OFFSET = 0.0", "OFFSET = 2.5"), out, eval_only=True)
    assert "was edited: OFFSET" in capsys.readouterr().err


@pytest.mark.parametrize("phases", ["", "--phases a steps=1 b steps=1"])
def test_finished_run_accepts_no_change_that_no_step_would_see(out, phases):
    train("Regression", out, f"--steps 4 {phases}")
    with pytest.raises(UserError, match="--fresh"):
        train("Regression", out, f"--steps 4 {phases} --optim.lr 0.5 --accept-changes")


@pytest.mark.parametrize("phases", ["", "--phases a steps=1 b steps=1"])
@pytest.mark.parametrize("stop_at", [1, 3, None])
def test_another_start_is_refused_and_the_same_one_may_move_or_go(tmp_path, out, stop_at, phases):
    first, second = (train("Regression", tmp_path / f"base-{seed}", f"--steps 1 --seed {seed}") for seed in (0, 1))
    train("Regression", out, f"--steps 4 {phases} --init-from {first}", stop_at)
    for flags in (f"--init-from {second} --accept-changes", ""):
        with pytest.raises(UserError, match="--init-from: "):
            train("Regression", out, f"--steps 4 {phases} {flags}")
    moved = (first / "model.safetensors").rename(tmp_path / "moved.safetensors")
    train("Regression", out, f"--steps 4 {phases} --init-from {moved}", stop_at=2)
    moved.unlink()
    assert results(train("Regression", out, f"--steps 4 {phases} --init-from {moved}"))["step"] == 4


class Held:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


class Beside(Held):
    def __init__(self, values, other):
        self.other, self.values = other, values


class Closed(dict):
    def __len__(self):
        raise ValueError("closed")


HOLDERS = {
    "tensor": lambda labels: labels,
    "whole numbers": lambda labels: labels.round().long(),
    "TensorDataset in a Subset": lambda labels: Subset(TensorDataset(labels), range(len(labels))),
    "an array in a class, in a ConcatDataset": lambda labels: ConcatDataset([Held(labels.numpy())]),
    "a list of dicts": lambda labels: [{"label": label} for label in labels[:20_000].tolist()],
    "a list of numbers": lambda labels: labels.tolist(),
    "a dict of labels": lambda labels: Held(dict(enumerate(labels[:20_000].round().long().tolist()))),
    "beside more names than are read": lambda labels: Beside(labels, [f"{n}.png" for n in range(len(labels))]),
    "beside what cannot be read": lambda labels: Beside(labels, [np.matrix([[0.5]]), np.matrix([[0.5, 1]]), Closed()]),
    "beside names in any order": lambda labels: Beside(labels, random.SystemRandom().sample("abcdefghij", 10)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_one_corrected_label_among_many_is_seen(out, holder):
    labels = torch.randn(300_000, generator=torch.Generator().manual_seed(0))
    task = task_with(
        build_data=lambda self: accel_train.Data(HOLDERS[holder](labels.clone())),
        losses=lambda self, model, batch, progress: {"size": model.head.bias.square().sum()},
    )
    for _ in range(2):
        fit(task, out, steps=1)
    labels[12_345] += 1
    with pytest.raises(UserError, match="the samples of the train set"):
        fit(task, out, steps=1)


@dataclass
class Memorising(accel_train.Task):
    """Its labels are noise, so only a sample that it has trained on gets a low error."""

    def build_data(self):
        labels = torch.randn(200, 1, generator=torch.Generator().manual_seed(7))
        return accel_train.Data(*random_split(TensorDataset(torch.arange(200), labels), [0.8, 0.2]))

    def build_model(self):
        return nn.Embedding(200, 1)

    def losses(self, model, batch, progress):
        return {"mse": (model(batch[0]) - batch[1]).square().mean()}


@dataclass
class Tuning(Memorising):
    pass


def test_stored_weights_bring_their_split_along_through_every_generation(tmp_path, out, other):
    own = accel_train.fit(Memorising(), out=out, seed=1, steps=60, optim={"lr": 0.1})["val/mse"]
    assert accel_train.fit(Memorising(), out=out, eval_only=True)["val/mse"] == own
    fit(Tuning(), other, stop_at=2, init_from=out, seed=2, steps=4)
    assert accel_train.fit(Tuning(), out=other, init_from=out, seed=2, steps=4)["val/mse"] == own
    alone = (other / "model.safetensors").rename(tmp_path / "alone.safetensors")
    assert accel_train.fit(Tuning(), out=tmp_path / "third", init_from=alone, steps=1)["val/mse"] == own
    with pytest.raises(UserError, match=r"Give --data\.seed 1"):
        fit(Tuning(), tmp_path / "fourth", init_from=alone, steps=1, data={"seed": 3})


@pytest.mark.parametrize(
    ("stored", "new", "is_refused"),
    [
        (["cat", "dog"], ["dog", "cat"], True),
        ({"cat": 0, "dog": 1}, {"cat": 1, "dog": 0}, True),
        ({"joints": ["hip"], "lengths": [0.5]}, {"joints": ["hip"], "lengths": [0.6]}, False),
        (np.zeros(3), np.ones(3), False),
        ([3, 5], [3, 8], True),
        ({"class_counts": [30, 50]}, {"class_counts": [7, 9]}, False),
    ],
)
def test_stored_names_are_never_kept_for_other_data_and_measures_are(out, other, stored, new, is_refused):
    def task(value):
        def build_data(self):
            data = Regression.build_data(self)
            return accel_train.Data(data.train, data.val, info={"classes": value})

        return task_with(build_data=build_data)

    fit(first := task(stored), out, steps=1)
    if not is_refused:
        fit(second := task(new), other, steps=1, init_from=out)
        assert second.data_info == first.data_info
        return
    for settings in ({"eval_only": True, "init_strict": False}, {"steps": 1, "fresh": True}):
        with pytest.raises(UserError, match="another classes"):
            fit(task(new), other, init_from=out, **settings)
    fit(second := task(new), other, steps=1, init_from=out, init_strict=False)
    assert second.data_info == {"classes": new}


def test_text_keeps_an_alphabet_only_if_it_covers_the_new_text(tmp_path):
    def alphabet(name, letters, **settings):
        (tmp_path / f"{name}.txt").write_text(letters * 100, encoding="utf-8")
        task = LanguageModel(data=tmp_path / f"{name}.txt", context=8, width=32, layers=1)
        fit(task, tmp_path / name, steps=2, stop_at=1, media={"samples": 0}, **settings)
        fit(task, tmp_path / name, steps=2, media={"samples": 0}, **settings)
        return "".join(map(chr, weights(tmp_path / name)["alphabet"][1:]))

    assert alphabet("base", "abc") == alphabet("fewer", "ac", init_from=tmp_path / "base") == "abc"
    with pytest.raises(UserError, match="another alphabet"):
        alphabet("others", "xyz", init_from=tmp_path / "base")
    assert alphabet("others", "xyz", init_from=tmp_path / "base", init_strict=False) == "xyz"


def test_evaluation_scores_only_what_has_loaded(tmp_path, out, other):
    train("Regression", out, "--steps 1")
    torch.save({name: tensor for name, tensor in weights(out).items() if "head" not in name}, tmp_path / "body.pt")
    with pytest.raises(UserError, match=r"missing: head\.weight"):
        train("Regression", other, f"--eval-only --init-from {tmp_path}/body.pt --no-init-strict")


def test_plain_state_dict_of_a_grown_model_is_scored_as_it_is(tmp_path, out, other):
    torch.save(dict(weights(train("Growing", out, "--steps 10"))), tmp_path / "plain.pt")
    train("Growing", other, f"--eval-only --init-from {tmp_path}/plain.pt")
    assert results(other)["val/mse"] == results(out)["val/mse"]


def test_evaluation_without_out_does_not_guess_between_a_run_and_its_start(tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("Regression", out, "--steps 1")
    accel_train.fit(Regression(), steps=1, init_from=out)
    with pytest.raises(UserError, match="could mean"):
        accel_train.fit(Regression(), eval_only=True, init_from=out)


@dataclass
class Derived(Regression):
    scale: float = 1.0

    def default_settings(self):
        groups = {"body": {"lr_scale": self.scale}} | ({"head": {"lr_scale": 0}} if self.scale < 1 else {})
        return {"steps": int(4 / self.scale), "optim": {"lr": 0.05, "groups": groups}}


def test_stored_config_does_not_cancel_a_flag_and_keeps_what_was_given(tmp_path, out, other):
    task = f"{__file__}:Derived"
    train(task, tmp_path / "first", "--optim.lr 0.02")
    train(task, out, f"--config {tmp_path}/first/config.yaml --task.scale 0.5")
    assert_close(out, train(task, other, "--optim.lr 0.02 --task.scale 0.5"), tolerance=0)


def test_flag_that_every_phase_overrides_is_refused(out):
    with pytest.raises(UserError, match=r"--optim\.lr would do nothing"):
        train("Regression", out, "--phases a optim.lr=0.1 b optim.lr=0.2 --optim.lr 0.3")
