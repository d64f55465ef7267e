"""A launch that differs from the run in its folder: in its task, its start, its loop or its kind."""

import json
import shutil

import pytest
import torch
from launching import FIXTURES, assert_close, results, train, weights
from loop_edits import edited
from tasks import Net
from test_resuming import notices

from accel_train import UserError
from accel_train.lifecycle.provenance import identify_loop

FLAGS = "--steps 4"


def test_another_task_is_the_only_change_that_is_named(out):
    train("Regression", out, FLAGS, stop_at=2)
    with pytest.raises(UserError, match=r"new\):\n  the task: \S*:Regression -> \S*:Masked\nAdd"):
        train("Masked", out, f"{FLAGS} --optim.lr 0.5")


def test_exact_sum_refuses_another_number_of_threads(out):
    flags = f"{FLAGS} --distributed.exact-sum --micro-batches 1"
    train("Regression", out, flags)
    record = json.loads((out / "run.json").read_text())
    record["identity"]["threads"] = 7
    (out / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="OMP_NUM_THREADS, on which exact sums depend: 7 -> 1"):
        train("Regression", out, flags)


def test_first_weights_that_were_overwritten_are_a_change(out, tmp_path):
    flags = f"{FLAGS} --init-from {tmp_path}/start.pt"
    torch.save(Net().state_dict(), tmp_path / "start.pt")
    train("Regression", out, flags, stop_at=2)
    torch.save({name: tensor + 1 for name, tensor in Net().state_dict().items()}, tmp_path / "start.pt")
    with pytest.raises(UserError, match=r"start\.pt holds other weights now"):
        train("Regression", out, flags)


def test_older_run_says_that_it_reads_neither_a_new_start_nor_the_state_of_a_new_loop(out, tmp_path, capsys):
    shutil.copytree(FIXTURES / "run-format-1", out)
    final = FIXTURES / "run-format-1-final.safetensors"
    loop = edited(tmp_path, ("cadence = Cadence", "...\naccelerator.prepare(torch.nn.Linear(1, 1))"))
    train("Everything", out, f"--config {out}/config.yaml --init-from {final}", loop=loop)
    assert "is not read, since the run has weights of its own" in notices(out)
    assert "was written without the state of Linear, which starts afresh" in capsys.readouterr().err
    assert_close(out, weights(FIXTURES, final.name))


def test_edited_loop_resumes_with_a_notice_and_does_not_pass_for_a_finished_run(out, tmp_path, capsys):
    def version(number):
        folder = tmp_path / f"version-{number}"  # so that each file has the same name
        folder.mkdir(exist_ok=True)
        return edited(folder, ("cadence = Cadence", f"...\nversion = {number}"))

    train("Regression", out, FLAGS, stop_at=2, loop=version(1))
    train("Regression", out, FLAGS, loop=version(2))
    assert "the loop (loop_0.py:train) was edited since the run was saved." in notices(out)
    with pytest.raises(UserError, match=r"new\):\n  the loop was edited\nAdd --fresh"):
        train("Regression", out, FLAGS, loop=version(3))
    capsys.readouterr()
    train("Regression", out, FLAGS)
    assert "Notice: the run was trained by the loop loop_0.py:train" in capsys.readouterr().err


def test_loop_without_a_file_has_a_name_and_no_checksum():
    frame = eval(compile("__import__('sys')._getframe()", "<typed>", "eval"), {})
    assert identify_loop(frame) == {"name": "<typed>:<module>", "checksum": None}


def test_run_in_phases_is_not_resumed_without_them(out):
    train("Regression", out, "--phases a steps=2 b steps=2", stop_at=1)
    with pytest.raises(UserError, match="holds a run in phases, and this launch has none"):
        train("Regression", out, FLAGS)


def test_training_takes_the_folder_of_an_evaluation_only_when_fresh_and_spares_other_files(out, other):
    train("Regression", other, "--steps 1")
    train("Regression", out, f"--eval-only --init-from {other}")
    scores = results(out)
    (out / "media").mkdir(exist_ok=True)
    (out / "media" / "mine.txt").write_text("mine")
    with pytest.raises(UserError, match="holds an evaluation"):
        train("Regression", out, FLAGS)
    train("Regression", out, f"{FLAGS} --fresh")
    assert results(out / "set-aside" / "run") == scores
    assert (out / "media" / "mine.txt").read_text() == "mine"
