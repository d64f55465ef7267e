"""The settings of a trial: a few steps whose folder is thrown away, as --dry-run, `check` and `replay` take."""

from pathlib import Path
from typing import Any

from accel_train.config.feedback import Feedback
from accel_train.config.layers import overlay
from accel_train.config.schema import Config, called

LEAVES_NO_TRACE = {"checkpoint.never": False, "checkpoint.remote": None, "track.to": ()}
"""A trial resumes from its own checkpoints, and tells no mirror or tracker."""
TRAINING_ONLY = {
    "log.gradients_every": None,
    "log.gradients_at": None,
    "eval.at_start": False,
    "eval.test_every": None,
    "media.samples": 0,
    "media.train_every": None,
    "distributed.shard": False,
    "profile": False,
}


def as_trial(config: Config, folder: Path, settings: dict[str, Any]) -> Config:
    """`settings` have the keys of a config file."""
    own = {"out": folder, "resume": None, "fresh": False, "eval_only": False, "view": False}
    trial = overlay(overlay(config, LEAVES_NO_TRACE | own), settings)
    return called(trial, is_trial=True, feedback=config._call.feedback or Feedback())
