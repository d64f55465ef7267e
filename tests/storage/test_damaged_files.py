"""A run whose files were damaged or lost, on its disk or on its mirror."""

import json
import shutil

import pytest
from fsspec.implementations.local import LocalFileSystem
from launching import assert_close, assert_same_run, checkpoints, curve, steps, train, weights

from accel_train.storage import stored_history
from accel_train.storage.run_folder import read_record

FLAGS = "--steps 8 --log.every 1 --checkpoint.every 2"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train("Regression", tmp_path_factory.mktemp("whole"), FLAGS)


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def test_damaged_record_is_set_aside_and_the_run_keeps_its_id(out, whole):
    run_id = read_record(train("Regression", out, FLAGS, stop_at=4))["run_id"]
    (out / "run.json").write_text('{"run_')
    assert_same_run(train("Regression", out, FLAGS), whole)
    assert (out / "damaged-run.json").read_text() == '{"run_'
    assert read_record(out)["run_id"] == run_id


def test_folder_without_its_record_and_its_list_of_files_is_known_by_its_config(out, whole):
    train("Regression", out, FLAGS, stop_at=4)
    (out / "run.json").unlink()
    (out / ".written").unlink()
    assert [step.step for step in steps("Regression", out, FLAGS)] == [5, 6, 7, 8]
    assert_same_run(out, whole)


def test_older_checkpoint_with_a_damaged_manifest_is_not_thinned_out(out):
    flags = f"{FLAGS} --checkpoint.keep 2"
    train("Regression", out, flags, stop_at=4)
    (out / "checkpoints/step-00000002/state.json").write_text("{")
    assert checkpoints(train("Regression", out, flags)) == [2, 6, 8]


def test_history_that_is_damaged_in_every_copy_costs_only_its_own_records(out, whole, monkeypatch, capsys):
    monkeypatch.setattr(stored_history, "PART_BYTES", 500)
    train("Regression", out, FLAGS, stop_at=6)
    written = (out / "metrics.jsonl").read_bytes()
    first_kept = json.loads(written[500:].splitlines()[1])["step"]
    (out / "checkpoints/step-00000006/metrics-00000.part").write_bytes(b"x" * 500)
    (out / "metrics.jsonl").unlink()
    train("Regression", out, FLAGS)
    assert "is damaged, so the curves up to its end are lost" in capsys.readouterr().err
    assert curve(out, "train/loss") == {n: loss for n, loss in curve(whole, "train/loss").items() if n >= first_kept}


def test_damaged_checkpoint_is_replaced_by_its_mirrored_copy(out, whole, mirror):
    flags = f"{FLAGS} --checkpoint.remote {mirror}"
    train("Regression", out, flags, stop_at=4)
    (out / "checkpoints/step-00000004/optimizer.bin").write_bytes(b"")
    assert [step.step for step in steps("Regression", out, flags)] == [5, 6, 7, 8]
    assert (out / "checkpoints/damaged-step-00000004").is_dir()
    assert_same_run(out, whole)


def test_checkpoint_that_has_lost_a_file_or_is_of_another_run_is_not_mirrored(out, whole, mirror):
    flags = f"{FLAGS} --checkpoint.keep 9"
    train("Regression", out, flags, stop_at=6)
    (out / "checkpoints/step-00000002/optimizer.bin").unlink()
    shutil.rmtree(out / "checkpoints/step-00000004")
    shutil.copytree(whole / "checkpoints/step-00000004", out / "checkpoints/step-00000004")
    train("Regression", out, f"{flags} --checkpoint.remote {mirror}")
    assert checkpoints(mirror) == [6, 8]


def test_empty_disk_gets_the_best_checkpoint_too(out, mirror):
    flags = f"{FLAGS} --eval.every 2 --eval.best val/index --eval.direction min --checkpoint.remote {mirror}"
    best = weights(train("Measured", out, flags, stop_at=4), "best.safetensors")
    shutil.rmtree(out)
    assert_close(weights(train("Measured", out, flags), "best.safetensors"), best, tolerance=0)


def test_empty_disk_gets_the_history_that_was_copied_on_a_server_without_a_copy_command(
    out, whole, mirror, monkeypatch
):
    asked = []

    def cannot_copy(_, source, target):
        asked.append(target)
        raise NotImplementedError

    monkeypatch.setattr(stored_history, "PART_BYTES", 500)
    flags = f"{FLAGS} --checkpoint.remote {mirror}"
    train("Regression", out, flags, stop_at=4)
    with monkeypatch.context() as server:
        server.setattr(LocalFileSystem, "cp_file", cannot_copy)
        train("Regression", out, flags, stop_at=6)
    assert f"{mirror}/checkpoints/step-00000006/metrics-00000.part" in asked
    shutil.rmtree(out)
    assert_same_run(train("Regression", out, flags), whole)
