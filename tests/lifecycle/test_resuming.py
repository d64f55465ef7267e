"""What a launch does with a folder that already holds something."""

import json
import shutil
from pathlib import Path

import pytest
from launching import (
    FIXTURES,
    TASKS,
    assert_close,
    assert_same_run,
    checkpoints,
    curve,
    records,
    results,
    train,
    weights,
)

from accel_train import UserError, load_model

FLAGS = "--steps 30 --checkpoint.every 10 --task.dropout 0.2 --eval.every 10"
FIXTURE = FIXTURES / "run-format-1"


def notices(out):
    return " ".join(notice["text"] for notice in json.loads((out / "run.json").read_text()).get("notices", []))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train("Regression", tmp_path_factory.mktemp("whole"), FLAGS)


@pytest.fixture
def stopped(out):
    return train("Regression", out, FLAGS, stop_at=20)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin", "state.json", "checksums.sha256"])
def test_damaged_checkpoint_is_named_set_aside_and_passed_over(stopped, whole, capsys, name, damage):
    damage(stopped / "checkpoints" / "step-00000020" / name)
    assert_same_run(train("Regression", stopped, FLAGS), whole)
    assert "step-00000020 is damaged" in capsys.readouterr().err
    assert (stopped / "checkpoints" / "damaged-step-00000020" / "processes.pt").exists()


def test_no_usable_checkpoint_is_an_error_every_time(stopped):
    for path in stopped.glob("checkpoints/*/model.safetensors"):
        flip(path)
    for _ in range(2):
        with pytest.raises(UserError, match=r"Every checkpoint.*is damaged"):
            train("Regression", stopped, FLAGS)
    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to resume from"):
        train("Regression", stopped, FLAGS)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("--optim.lr 0.5", "--optim.lr: None -> 0.5"),
        ("--seed 1", "--seed: 0 -> 1"),
        ("--batch-size 16", "--batch-size: 32 -> 16"),
        ("--task.noise 0.5", "--task.noise: 0.0 -> 0.5"),
        ("--steps 25", "--steps 30 -> --steps 25"),
        ("--precision bf16", "--precision: no -> bf16"),
        ("--loss-weights mse 2", "--loss-weights mse: None -> 2.0"),
        ("--optim.name sgd --ema-decay 0.9 --freeze head --precision fp16", "--optim.name: adamw -> sgd"),
    ],
)
def test_other_settings_are_refused_until_they_are_accepted(stopped, change, shown):
    before = contents(stopped)
    with pytest.raises(UserError, match="--accept-changes") as error:
        train("Regression", stopped, f"{FLAGS} {change}")
    assert shown in str(error.value)
    assert contents(stopped) == before
    train("Regression", stopped, f"{FLAGS} {change} --accept-changes")
    assert shown in notices(stopped)
    assert results(stopped)["step"] >= 25


def test_data_of_another_length_is_refused(stopped, monkeypatch):
    from accel_train.config.task_lookup import find_task

    points = find_task(f"{TASKS}:Regression").build_data.__globals__["Points"]
    monkeypatch.setattr(points, "__len__", lambda self: len(self.x) - 1)
    with pytest.raises(UserError, match="train data: 100 -> 99"):
        train("Regression", stopped, FLAGS)


def test_logging_and_workers_change_freely(stopped, whole):
    train("Regression", stopped, f"{FLAGS} --workers 2 --log.every 1 --checkpoint.keep 1 --eval.every 3 --note hello")
    assert_close(stopped, whole, tolerance=0)
    assert not notices(stopped)


def test_older_run_goes_on_with_a_notice_after_its_task_file_was_edited(out, tmp_path):
    shutil.copytree(FIXTURES / "run-format-2", out)
    (file := tmp_path / "edited.py").write_text(TASKS.read_text() + "# an edit\n")
    assert "task file was edited" in notices(train(f"{file}:Scheduled", out, f"--config {out}/config.yaml"))


def test_finished_run_says_so_and_a_longer_one_reopens_it(out, whole, capsys):
    train("Regression", out, f"{FLAGS} --steps 20")
    before = contents(out)
    train("Regression", out, f"{FLAGS} --steps 20")
    assert "finished run" in capsys.readouterr().out
    assert contents(out) == before
    train("Regression", out, FLAGS)
    assert_close(out, whole, tolerance=0)
    assert records(out) == records(whole)
    assert "longer" in notices(out)


def test_fresh_sets_the_old_run_aside_and_leaves_other_files(stopped):
    (stopped / "notes.txt").write_text("mine")
    train("Regression", stopped, "--steps 5 --fresh")
    assert checkpoints(stopped) == [5]
    assert checkpoints(stopped / "set-aside" / "run") == [10, 20]
    assert (stopped / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.safetensors", "config.yaml", "run.json", "logs/mine.log"])
@pytest.mark.parametrize("flags", ["", "--fresh"])
def test_folder_whose_files_a_run_would_overwrite_is_refused(out, name, flags):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(UserError, match="not a run folder"):
        train("Regression", out, flags)
    assert contents(out) == {out / name: b"{}"}


def test_export_never_replaces_a_file_of_the_user(out):
    out.mkdir()
    (out / "bias.txt").write_text("mine")
    train("Measured", out, "--steps 2")
    assert (out / "bias.txt").read_text() == "mine"
    assert (out / "exported-bias.txt").exists()


def test_named_checkpoint_goes_on_in_a_new_folder(whole, other):
    flags = f"{FLAGS} --resume {whole}/checkpoints/step-00000010"
    before = contents(whole)
    train("Regression", other, flags, stop_at=15)
    assert_same_run(train("Regression", other, flags), whole)
    assert [launch["step"] for launch in json.loads((other / "run.json").read_text())["launches"]] == [10, 15]
    assert contents(whole) == before


def test_named_checkpoint_in_its_own_folder_sets_the_later_ones_aside(out, whole):
    train("Regression", out, FLAGS)
    train("Regression", out, f"{FLAGS} --resume {out}/checkpoints/step-00000010 --optim.lr 0.1 --accept-changes")
    assert checkpoints(out / "set-aside" / "after-step-10") == [20, 30]
    assert_close(out / "set-aside" / "after-step-10", whole, tolerance=0)
    assert curve(out, "train/lr") == {10: 0.001, 20: 0.1, 30: 0.1}


def test_run_folder_of_format_1_still_resumes(out):
    shutil.copytree(FIXTURE, out)
    train("Everything", out, f"--config {out}/config.yaml")
    assert_close(out, weights(FIXTURE.parent, "run-format-1-final.safetensors"))
    assert list(curve(out, "train/loss")) == [4, 8, 12]
    assert not notices(out).count("accepted")


def test_weights_of_format_1_still_load():
    from tasks import Everything

    assert load_model(FIXTURE.parent / "run-format-1-final.safetensors", Everything).grid.shape == (8, 3)


def test_newer_format_is_refused_not_taken_for_damage(stopped):
    record = json.loads((stopped / "run.json").read_text())
    (stopped / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        train("Regression", stopped, FLAGS)
