"""--micro-batch-size, where the run chooses it or has no use for it."""

import json

import pytest
from launching import assert_same_run, train

from accel_train import UserError
from accel_train.lifecycle import sizing


def chosen_size(out):
    return json.loads((out / "run.json").read_text())["micro_batch_size"]


def test_search_on_the_host_ends_before_a_size_that_would_not_fit(out, monkeypatch):
    monkeypatch.setattr(sizing, "peak_memory", lambda _: 2**50)
    assert chosen_size(train("Regression", out, "--steps 1 --batch-size 8 --micro-batch-size auto")) == 1


def test_search_gives_a_closure_to_an_optimizer_that_needs_one_and_leaves_no_trace(out, other):
    flags = "--steps 2 --batch-size 4 --optim.name lbfgs --micro-batch-size"
    assert chosen_size(train("Regression", out, f"{flags} auto")) == 4
    assert_same_run(out, train("Regression", other, f"{flags} 4"))


def test_size_is_refused_beside_a_batch_sampler(out):
    with pytest.raises(UserError, match="--micro-batch-size does nothing, since the task has a batch sampler"):
        train("Sampled", out, "--steps 1 --micro-batch-size 2")
