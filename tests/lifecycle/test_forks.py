"""`--resume CHECKPOINT --out NEW` starts from its parent's settings."""

import shutil
from dataclasses import dataclass

import pytest
import yaml
from launching import assert_close, fit, train, weights
from tasks import Regression

import accel_train
from accel_train import UserError
from accel_train.storage.forks import parent_settings

PARENT = "--steps 8 --optim.lr 0.05 --freeze body --task.dropout 0.1 --checkpoint.every 4 --note parent"


@pytest.fixture
def checkpoint(out):
    return train("Regression", out, PARENT) / "checkpoints" / "step-00000004"


def test_fork_without_flags_ends_as_its_parent(out, other, tmp_path, checkpoint):
    assert_close(train("Regression", other, f"--resume {checkpoint}"), out, tolerance=0)
    assert_close(fit(Regression(dropout=0.1), tmp_path / "python", resume=checkpoint), out, tolerance=0)


def test_fork_changes_only_what_its_command_gives_also_once_the_parent_is_gone(out, other, checkpoint):
    flags = f"--resume {checkpoint} --optim.lr 0.01"
    with pytest.raises(UserError, match=r"new\):\n  --optim.lr: 0.05 -> 0.01\nAdd --accept-changes"):
        train("Regression", other, flags)
    train("Regression", other, f"{flags} --accept-changes", stop_at=6)
    parent, frozen = yaml.safe_load((out / "config.yaml").read_text()), weights(out)["body.0.weight"]
    shutil.rmtree(out)
    train("Regression", other, f"{flags} --accept-changes")
    expected = parent | {"out": str(other), "note": None, "optim": parent["optim"] | {"lr": 0.01}}
    assert yaml.safe_load((other / "config.yaml").read_text()) == expected
    assert weights(other)["body.0.weight"].equal(frozen)


@dataclass
class RateByDropout(Regression):
    def default_settings(self):
        return super().default_settings() | {"optim.lr": 0.01 + self.dropout}


def test_fork_with_another_field_follows_what_the_task_derives_from_it(out, other):
    parent = fit(RateByDropout(dropout=0.0), out, steps=8, **{"checkpoint.every": 4, "optim.clip": 3.0})
    checkpoint = parent / "checkpoints" / "step-00000004"
    config = accel_train.configure(RateByDropout(dropout=0.25), out=other, resume=checkpoint)
    assert config.optim.lr == 0.26
    assert config.optim.clip == 3.0


def test_fork_takes_what_its_checkpoint_leaves_out_from_the_parents_start(out, other, tmp_path):
    start = train("Regression", tmp_path / "start", "--steps 1 --seed 3")
    train("Regression", out, f"{PARENT} --init-from {start} --checkpoint.leave-out-frozen")
    assert_close(train("Regression", other, f"--resume {out}/checkpoints/step-00000004"), out, tolerance=0)


@pytest.mark.parametrize("given", [".", "checkpoints/step-00000005"])
def test_path_that_is_no_checkpoint_is_answered_with_those_nearby(out, other, checkpoint, given):
    with pytest.raises(UserError, match=r"is not a checkpoint.*step-00000004 or step-00000008"):
        train("Regression", other, f"--resume {out / given}")


def test_checkpoint_of_a_phase_gives_no_settings_away_from_its_run(out, tmp_path):
    train("Regression", out, "--phases a steps=2 b steps=2", stop_at=1)
    [checkpoint] = out.glob("phases/a/checkpoints/step-*")
    assert parent_settings(checkpoint, None).settings["phases"].keys() == {"a", "b"}
    assert parent_settings(shutil.copytree(checkpoint, tmp_path / "a/b/c/d"), None) is None
