"""A run leaves its process as it found it, between its steps and after them."""

import logging
import os
import random
import signal

import accelerate.optimizer
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from launching import assert_same_run, steps, train

from accel_train import Interrupted, UserError

NOISY = "--steps 6 --task.dropout 0.2 --task.noise 0.1 --eval.every 2"
MODES = ["", "--phases a steps=1 b steps=1", "--dry-run", "--precision bf16 --deterministic --micro-batch-size 4"]


def seed_all():
    random.seed(1), np.random.seed(2), torch.manual_seed(3)


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


def settings():
    return {
        "accelerate": [dict(cls._shared_state) for cls in (PartialState, AcceleratorState, GradientState)],
        "patched": accelerate.optimizer.is_lomo_available,
        "torch": (torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory),
        "compile": torch._functorch.config.enable_autograd_cache,
        "threads": torch.get_num_threads(),
        "environment": dict(os.environ),
    }


def handlers():
    logger = logging.getLogger("accel_train")
    return (
        [signal.getsignal(number) for number in signal.Signals],
        list(logger.handlers),
        logger.level,
        logger.propagate,
    )


@pytest.fixture(autouse=True)
def _imports_done(tmp_path_factory, done=[]):  # noqa: B006
    """Some libraries set variables of the environment as they are imported."""
    if not done:
        done.append(train("Measured", tmp_path_factory.mktemp("first"), NOISY))


@pytest.mark.parametrize("mode", MODES)
def test_callers_random_numbers_and_settings_are_its_own(out, mode):
    run = steps("Measured", out, f"{NOISY} {mode} --cuda.allocator expandable_segments:True")
    seed_all()
    before, installed, drawn = settings(), handlers(), []
    for _ in run:
        assert settings() == before
        drawn.append(draw())
    drawn.append(draw())
    assert settings() == before
    assert handlers() == installed
    seed_all()
    assert drawn == [draw() for _ in drawn]


def test_process_is_put_back_after_an_error_too(out):
    np.random.seed(0), np.random.randn()  # which leaves the second of a pair of normal numbers waiting
    before, installed = settings(), handlers()
    with pytest.raises(UserError):
        train("Measured", out, "--freeze nothing")
    assert settings() == before
    assert handlers() == installed
    assert np.random.randn() == np.random.RandomState(0).randn(2)[1]


def test_two_open_runs_and_an_accelerator_of_the_callers_do_not_disturb_each_other(tmp_path):
    flags = [f"{NOISY} --micro-batch-size 8 --precision bf16", f"{NOISY} --seed 1 --precision fp16 --steps 9"]
    alone = [train("Measured", tmp_path / f"alone-{n}", own) for n, own in enumerate(flags)]
    installed = handlers()
    try:
        accelerator = Accelerator(gradient_accumulation_steps=7)
        first, second = (steps("Measured", tmp_path / str(n), own) for n, own in enumerate(flags))
        for _ in zip(first, second, strict=False):  # the first to open is the first to end
            assert (accelerator.gradient_accumulation_steps, accelerator.mixed_precision) == (7, "no")
        list(second)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True), GradientState._reset_state()
    for number, expected in enumerate(alone):
        assert_same_run(tmp_path / str(number), expected)
        assert (tmp_path / str(number) / "logs" / "process-0.log").read_text().count("Finished at step") == 1
    assert handlers() == installed


def test_sigterm_stops_every_open_run(out, other):
    runs = [steps("Regression", folder, NOISY) for folder in (out, other)]
    for run in runs:
        next(run)
    os.kill(os.getpid(), signal.SIGTERM)
    for run in runs:
        with pytest.raises(Interrupted, match="at step 1; saved"):
            next(run)


def test_strict_determinism_of_the_callers_stays_strict(out):
    from tasks import Regression

    import accel_train

    seen = []
    torch.use_deterministic_algorithms(True)
    try:
        watching = {"before_step": lambda *_: seen.append(torch.get_deterministic_debug_mode())}
        accel_train.fit(type("Watching", (Regression,), watching)(), out=out, steps=1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == [2]
