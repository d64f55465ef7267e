"""`--resume CHECKPOINT --out NEW` starts from its parent's settings."""

import shutil
from dataclasses import dataclass

import pytest
import yaml
from launching import assert_close, fit, train, weights
from tasks import Regression

import accel_train
from accel_train import UserError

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
