"""What commit 8532b80 released keeps working: its names, flags and loop. So do the run folders of every release."""

import json
import runpy
import shutil

import pytest
import released_surface
from launching import FIXTURES, Job, assert_close, assert_same_run, curve, results, train, weights
from loop_edits import EDITS, RELEASED_EDITS, RELEASED_SOURCE, SOURCE, patched

import accel_train
from accel_train.commands.flags import parse_command
from accel_train.commands.new import new
from accel_train.commands.replay import replay
from accel_train.config.task_lookup import _import_file

RELEASED = json.loads((FIXTURES / "released" / "surface.json").read_text())
RELEASED_LOOP = runpy.run_path(FIXTURES / "released" / "loop.py")["train"]
CHANGED_DEFAULTS = {"--track.artifacts"}
"""Each has its row in docs/upgrading.md."""
MADE_BY_PARTS = {f"accel_train.parts:{name}" for name in ("Run", "MicroBatch")}
"""The docs show their attributes, and no call."""
BUSY = (
    "--steps 14 --batch-size 16 --micro-batch-size 4 --task.dropout 0.2 --task.noise 0.1 --task.test-size 5 "
    "--ema-decay 0.9 --optim.schedule cosine --optim.warmup 2 --log.every 3 --eval.every 4 --eval.at-start "
    "--eval.test-every 6 --media.train-every 5"
)


def test_every_released_name_is_still_exported():
    assert set(RELEASED["names"]) <= set(accel_train.__all__)


@pytest.mark.parametrize("name", sorted(RELEASED["signatures"].keys() - MADE_BY_PARTS))
def test_released_call_still_binds(name):
    """The same parameters in the same places, and any new one is optional."""
    then, now = RELEASED["signatures"][name].split(), released_surface.parameters(released_surface.find(name))
    if name == "accel_train:configure":
        then, now = then[:-1], now[:-1]  # **settings, which stays last
    assert all(new in (old, f"{old}=") for old, new in zip(then, now[: len(then)], strict=True))
    assert all(new.endswith("=") for new in now[len(then) :])


def test_every_released_flag_keeps_its_default():
    now = released_surface.flags()
    assert {flag for flag, default in RELEASED["flags"].items() if now[flag] != default} == CHANGED_DEFAULTS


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
    assert "Resuming" in output
    assert "accepted" not in output
    assert_close(out, weights(FIXTURES, f"run-format-1-{kind}-final.safetensors"), tolerance)
    assert list(curve(out, "train/loss")) == [4, 8, 12]
    if kind == "fp16":  # the scale had fallen before the stop, and must not start at 65,536 again
        assert results(out)["train/skipped_steps"] == curve(out, "train/skipped_steps")[8] > 0


@pytest.mark.parametrize("kind", ["sharded", "phased", "fp16"])
def test_run_of_format_1_loads_as_a_model(kind):
    from tasks import Measured

    assert accel_train.load_model(FIXTURES / f"run-format-1-{kind}", Measured).head.weight.shape == (3, 4)


@pytest.mark.parametrize("title", RELEASED_EDITS)
def test_released_loop_with_an_edit_of_its_docs_resumes_to_the_run_of_todays_loop(tmp_path, out, other, title):
    new(tmp_path / "project")
    flags = "--steps 9 --micro-batch-size 16 --eval.every 4 --log.every 1 --optim.lr 0.05"
    flags += " --gradient-noise 0.1" if "flags" in title else ""

    def run(folder, source, stop_at=None):
        (file := tmp_path / f"loop_of_{folder.name}.py").write_text(source)
        loop = _import_file(file).train
        words = [f"{tmp_path}/project/task.py", "--out", str(folder), *flags.split()]
        for step in accel_train.run(*parse_command(words, "radiance", lambda _: loop), loop):
            if step.step == stop_at:
                step.request_stop()

    for stop_at in (5, None):
        run(out, patched(RELEASED_SOURCE, RELEASED_EDITS[title]), stop_at)
    run(other, patched(SOURCE, EDITS[title]))
    assert_same_run(out, other)


@pytest.mark.parametrize(
    ("name", "task", "processes"),
    [
        ("run-format-2", "Scheduled", 1),
        ("run-format-2-scheduler", "Scheduled", 1),
        ("run-format-2-sharded", "Measured", 2),
        ("run-format-2-sharded", "Measured", 1),
        ("run-format-2-splats", "splat", 1),
        # Its groups do not add up, in its second phase either, and its best metric has a name that tells nothing.
        ("run-format-2-groups", "Measured", 1),
    ],
)
def test_unfinished_run_of_format_2_ends_on_the_weights_of_its_release(out, name, task, processes):
    shutil.copytree(FIXTURES / name, out)
    output = Job(task, out, f"--config {out}/config.yaml", processes).succeed().output
    assert "Resuming" in output
    assert "accepted" not in output
    assert not (out / "set-aside").exists()
    assert_close(out, weights(FIXTURES, f"{name}-final.safetensors"), 1e-3 if task == "splat" else 1e-5)


def test_older_run_thins_out_its_own_checkpoints_and_replays_with_its_own_groups(out, capsys):
    shutil.copytree(FIXTURES / "run-format-2-groups", out)
    train("Measured", out, f"--config {out}/config.yaml")
    assert not (out / "phases" / "warm" / "checkpoints" / "step-00000005").exists()
    shutil.rmtree(out / "phases" / "tune" / "checkpoints")
    capsys.readouterr()
    replay(out, 12, task=f"{FIXTURES.parent}/tasks.py:Measured")
    assert "exactly" in capsys.readouterr().out
