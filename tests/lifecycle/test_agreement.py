"""Processes compare their settings, data, folder and weights, and a resume compares its own."""

import shutil

import pytest
from launching import ROOT, Job, assert_same_run, checkpoints, train

from accel_train import UserError
from accel_train.commands.flags import parse_command

DIFFERING = f"{ROOT}/tests/cluster_tasks.py:Differing"


@pytest.mark.parametrize(
    ("way", "named"),
    [
        ("setting", "--task.dropout: 0.0 and 0.1"),
        ("info", "different data: Data.info['names']"),
        ("samples", "different data: the samples of the train set"),
    ],
)
def test_processes_that_differ_are_refused_before_the_first_step(out, way, named):
    output = Job(DIFFERING, out, "--steps 4", 2, env={"ODD": way}).fail().output
    assert output.count(named) == 1
    assert "Traceback" not in output
    assert not (out / "metrics.jsonl").exists()


@pytest.mark.parametrize("way", ["info", "samples"])
def test_resume_with_other_data_of_the_same_length_is_refused(out, way, monkeypatch):
    train(DIFFERING, out, "--steps 4", stop_at=2)
    monkeypatch.setenv("ODD", way)
    monkeypatch.setenv("ODD_RANK", "0")
    with pytest.raises(UserError, match="the data: "):
        train(DIFFERING, out, "--steps 4")


def test_copy_of_the_folder_does_not_pass_as_shared(tmp_path):
    train("Regression", tmp_path / "0" / "run", "--steps 4", stop_at=2)
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    (script := tmp_path / "script.py").write_text(
        "import os, runpy\nfrom accel_train.lifecycle import agreement\nagreement.SECONDS_TO_SEE_A_FILE = 0.2\n"
        f"os.chdir('{tmp_path}/' + os.environ['RANK'])\nrunpy.run_path('{ROOT}/train.py', run_name='__main__')"
    )
    assert "a copy of it will not do" in Job("Regression", "run", "--steps 4", 2, script=script).fail().output


def test_replicas_that_have_parted_stop_the_run_and_are_not_saved(out):
    output = Job(DIFFERING, out, "--steps 20 --checkpoint.every 5", 2, env={"ODD": "weights"}).fail().output
    assert "At step 10, process 1 has other weights than the first, in head.bias" in output
    assert checkpoints(out) == [5]


def test_buffers_that_differ_by_process_resume_exactly(out, other):
    flags = "--steps 8 --log.every 1 --distributed.no-broadcast-buffers"
    Job("Centring", out, flags, 2).succeed()
    script = ROOT / "tests" / "train_until_step.py"
    Job("Centring", other, f"{flags} --checkpoint.every 3", 2, env={"KILL_AFTER": 5}, script=script).fail()
    assert "Resuming" in Job("Centring", other, flags, 2).succeed().output
    assert_same_run(out, other)


def test_config_of_a_copied_folder_does_not_train_the_original(out, other):
    shutil.copytree(train("Regression", out, "--steps 4", stop_at=2), other)
    with pytest.raises(UserError, match="lies in a copy of the run"):
        parse_command(["--config", str(other / "config.yaml")], "radiance")


def test_moved_project_does_not_go_back_to_its_named_checkpoint_again(tmp_path, monkeypatch):
    (tmp_path / "before").mkdir()
    monkeypatch.chdir(tmp_path / "before")
    flags = "--steps 9 --checkpoint.every 2 --checkpoint.keep 9"
    train("Regression", "run", flags, stop_at=4)
    flags += " --resume run/checkpoints/step-00000002"
    train("Regression", "run", flags, stop_at=7)
    monkeypatch.chdir((tmp_path / "before").rename(tmp_path / "after"))
    assert checkpoints(train("Regression", "run", flags)) == [2, 4, 6, 7, 8, 9]
