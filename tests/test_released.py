"""What commit a8ed3a5 released keeps working: its names, flags, loop and run folders."""

import json
import runpy
import shutil

import pytest
import released_surface
from launching import FIXTURES, Job, assert_close, assert_same_run, curve, results, train, weights

import accel_train

RELEASED = json.loads((FIXTURES / "released" / "surface.json").read_text())
RELEASED_LOOP = runpy.run_path(FIXTURES / "released" / "loop.py")["train"]
BUSY = (
    "--steps 14 --batch-size 16 --micro-batch-size 4 --task.dropout 0.2 --task.noise 0.1 --task.test-size 5 "
    "--ema-decay 0.9 --optim.schedule cosine --optim.warmup 2 --log.every 3 --eval.every 4 --eval.at-start "
    "--eval.test-every 6 --media.train-every 5"
)


def test_every_released_name_is_still_exported():
    assert set(RELEASED["names"]) <= set(accel_train.__all__)


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_released_call_still_binds(name):
    """The same parameters in the same places, and any new one is optional."""
    then, now = RELEASED["signatures"][name].split(), released_surface.parameters(released_surface.find(name))
    if name == "accel_train:configure":
        then, now = then[:-1], now[:-1]  # **settings, which stays last
    assert all(new in (old, f"{old}=") for old, new in zip(then, now[: len(then)], strict=True))
    assert all(new.endswith("=") for new in now[len(then) :])


def test_every_released_flag_keeps_its_default():
    assert RELEASED["flags"].items() <= released_surface.flags().items()


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("Everything", "--task.batch-norm --eval.best val/a/mse --log.gradients-every 5 --optim.clip-modules head 0.1"),
        ("Masked", "--optim.clip 0.5 --precision fp16 --loss-weights mse 8"),
        ("Poisoned", "--phases warm steps=1,freeze=[body] tune steps=1 --steps 14"),
    ],
)
def test_released_loop_gives_the_same_run_also_across_a_stop(out, other, task, flags):
    train(task, out, f"{BUSY} {flags}", stop_at=9, loop=RELEASED_LOOP)
    assert_same_run(train(task, out, f"{BUSY} {flags}", loop=RELEASED_LOOP), train(task, other, f"{BUSY} {flags}"))


@pytest.mark.parametrize("sharding", ["", "--distributed.shard"])
def test_released_loop_gives_the_same_run_on_two_processes(out, other, sharding):
    script = FIXTURES / "released" / "train.py"
    Job("Measured", out, f"{BUSY} {sharding}", 2, env={"FAULT": "metrics 20 SIGTERM"}, script=script).fail()
    Job("Measured", out, f"{BUSY} {sharding}", 2, script=script).succeed()
    Job("Measured", other, f"{BUSY} {sharding}", 2).succeed()
    assert_same_run(out, other)


@pytest.mark.parametrize(
    ("kind", "processes", "tolerance"),
    [("sharded", 2, 1e-5), ("sharded", 1, 1e-5), ("phased", 1, 1e-5), ("fp16", 1, 2e-3)],
)
def test_unfinished_run_of_format_1_ends_on_the_weights_of_its_release(out, kind, processes, tolerance):
    shutil.copytree(FIXTURES / f"run-format-1-{kind}", out)
    output = Job("Measured", out, f"--config {out}/config.yaml", processes).succeed().output
    assert "Resuming" in output and "accepted" not in output
    assert_close(out, weights(FIXTURES, f"run-format-1-{kind}-final.safetensors"), tolerance)
    assert list(curve(out, "train/loss")) == [4, 8, 12]
    if kind == "fp16":  # the scale had fallen before the stop, and must not start at 65,536 again
        assert results(out)["train/skipped_steps"] == curve(out, "train/skipped_steps")[8] > 0


@pytest.mark.parametrize("kind", ["sharded", "phased", "fp16"])
def test_run_of_format_1_loads_as_a_model(kind):
    from tasks import Measured

    assert accel_train.load_model(FIXTURES / f"run-format-1-{kind}", Measured).head.weight.shape == (3, 4)


def test_unfinished_run_of_format_2_ends_on_the_weights_of_its_release(out):
    shutil.copytree(FIXTURES / "run-format-2", out)
    train("Scheduled", out, f"--config {out}/config.yaml")
    assert_close(out, weights(FIXTURES, "run-format-2-final.safetensors"))
