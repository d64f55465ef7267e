"""Outputs for data without labels: each sample once and in order, on any number of processes."""

import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from launching import Job, fit, results, train
from safetensors.torch import load_file
from tasks import Regression, Stream, make_points, rank, task_with

import accel_train
from accel_train import Data, UserError
from accel_train.evaluation.predicting import write_outputs

UNLABELLED = [{"x": x, "index": index} for index, x in enumerate(make_points(23, 5)[0])]
TASK = f"{__file__}:Predicting"


@dataclass
class Predicting(Regression):
    def build_data(self):
        data = super().build_data()
        return Data(data.train, data.val, predict=UNLABELLED)

    def predict_outputs(self, model, batch):
        found, indices = model(batch["x"]), batch["index"].tolist()
        return {
            "y": found,
            "score": found[:, 0],
            "text": [f'=sample "{index}"\n' for index in indices],
            "rows": [row.expand(index % 4, 3) for row, index in zip(found, indices, strict=True)],
            "grids": [row[0].expand(index % 3, 1 + index % 2) for row, index in zip(found, indices, strict=True)],
        }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = train(TASK, tmp_path_factory.mktemp("predicting") / "run", "--steps 5 --batch-size 4 --task.dropout 0.5")
    with torch.no_grad():
        return run, accel_train.load_model(run, Predicting)(torch.stack([sample["x"] for sample in UNLABELLED]))


def test_outputs_are_the_models_and_nothing_is_written(trained, capsys):
    run, expected = trained
    files = set(run.rglob("*"))
    outputs = accel_train.predict(run, Predicting)
    torch.testing.assert_close(outputs["y"], expected)
    assert outputs["text"] == [f'=sample "{index}"\n' for index in range(23)]
    assert [len(rows) for rows in outputs["rows"]] == [index % 4 for index in range(23)]
    assert set(run.rglob("*")) == files
    assert "23/23" in capsys.readouterr().err


def test_given_set_replaces_the_tasks_and_may_be_a_stream(trained):
    assert len(accel_train.predict(trained[0] / "model.safetensors", Predicting, Stream(range(9)))["y"]) == 9
    with pytest.raises(UserError, match="is empty"):
        accel_train.predict(trained[0], Predicting, [])


@pytest.mark.parametrize(("processes", "workers"), [(1, 0), (2, 2)])
def test_command_writes_a_table_and_one_file_of_tensors(trained, out, processes, workers):
    run, expected = trained
    Job(TASK, out, f"--eval-only --init-from {run} --workers {workers}", processes).succeed()
    assert {path.name for path in (out / "predictions").iterdir()} == {"values.jsonl", "tensors.safetensors"}
    rows = [json.loads(line) for line in (out / "predictions/values.jsonl").read_text().splitlines()]
    assert [(row["index"], row["text"]) for row in rows] == [(n, f'=sample "{n}"\n') for n in range(23)]
    assert [row["score"] for row in rows] == pytest.approx(expected[:, 0].tolist(), abs=1e-6)
    tensors = load_file(out / "predictions/tensors.safetensors")
    torch.testing.assert_close(tensors["y"], expected)
    for index in range(23):
        rows, grid = (
            tensors[name][slice(*tensors[f"{name}.offsets"][index : index + 2])] for name in ("rows", "grids")
        )
        torch.testing.assert_close(rows, expected[index].expand(index % 4, 3))
        assert grid.view(tensors["grids.shapes"][index].tolist()).shape == (index % 3, 1 + index % 2)


def test_empty_outputs_and_arrays_keep_the_type_of_the_others(tmp_path):
    ids = [np.array([2**24 + 3]), [], torch.tensor([5, 6])]
    write_outputs(
        {"boxes": [torch.tensor([]), torch.ones(2, 4), torch.ones(1, 4)], "ids": ids, "index": ["a"] * 3}, tmp_path
    )
    tensors = load_file(tmp_path / "tensors.safetensors")
    assert tensors["ids"].tolist() == [2**24 + 3, 5, 6]
    assert tensors["boxes.offsets"].tolist() == [0, 0, 2, 3]
    assert json.loads((tmp_path / "values.jsonl").read_text().splitlines()[2]) == {"index": 2, "index_output": "a"}


def test_every_launched_process_gets_all_outputs(trained, out):
    out.mkdir()
    Job(str(trained[0]), out, processes=2, script=__file__, env={"PYTHONPATH": ":".join(sys.path)}).succeed()
    for process in range(2):
        torch.testing.assert_close(torch.load(out / f"{process}.pt"), trained[1])


def test_metric_with_a_value_per_token_is_averaged_over_all_of_them(out):
    def metrics(self, model, batch):
        return {"per_token": [torch.full((1 + index % 3,), float(index)) for index in batch["index"].tolist()]}

    fit(task_with(metrics=metrics), out, steps=1, batch_size=8)
    tokens = [index for index in range(37) for _ in range(1 + index % 3)]
    assert results(out)["val/per_token"] == pytest.approx(sum(tokens) / len(tokens))


if __name__ == "__main__":
    torch.save(accel_train.predict(sys.argv[1], Predicting)["y"], f"{sys.argv[3]}/{rank()}.pt")
