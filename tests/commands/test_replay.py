"""`accel-train replay` traces a step of any run to its sample and module, and changes nothing."""

import io
import re
from dataclasses import dataclass

import pytest
import torch
from launching import ROOT, Job, assert_close, train, weights
from tasks import Contrastive, Net, Regression

from accel_train import UserError
from accel_train.commands.replay import replay

BAD = f"{ROOT}/tests/cluster_tasks.py:BadSample"
FLAGS = "--task.train-size 640 --task.dropout 0.2 --steps 40 --batch-size 16 --micro-batch-size 4 --log.every 1"


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def named_step(output, out):
    return int(re.search(rf"accel-train replay {out} --step (\d+)", output)[1])


@pytest.mark.parametrize(
    "flags", ["--checkpoint.never", "--checkpoint.every 3 --checkpoint.keep 99 --distributed.shard"]
)
def test_nan_in_a_two_process_run_is_traced_to_its_sample_and_module(out, flags, capsys):
    step = named_step(Job(BAD, out, f"{FLAGS} {flags}", 2).succeed().output, out)
    before = contents(out)
    replay(out, step)
    said = capsys.readouterr().out
    assert "To blame: train sample 417." in said
    assert "the output of 0 (Logarithm) is not finite, though" in said
    assert ("its start" in said) == ("never" in flags)
    assert "did not meet" not in said
    assert len(re.findall(r"micro-batch \d on process \d: mse", said)) == 4
    assert contents(out) == before


def test_finite_spike_is_logged_and_traced(out, capsys):
    train(BAD, out, f"{FLAGS} --task.value 1000 --seed 2 --steps 45")
    replay(out, named_step(capsys.readouterr().err, out))
    said = capsys.readouterr().out
    assert "logged values on the way, exactly" in said
    assert re.search(r"in micro-batch \d: train sample 417 ", said)


def test_gradient_that_is_not_finite_is_traced_to_the_losses(out, capsys):
    replay(train("Poisoned", out, "--steps 6 --task.kind gradient"), 4)
    assert "it went wrong in the task's losses" in capsys.readouterr().out


def test_it_writes_the_weights_and_batches_and_opens_a_debugger(out, other, tmp_path, capsys, monkeypatch):
    train("Regression", out, "--phases warm steps=3 tune steps=5 --micro-batch-size 16")
    monkeypatch.setattr("sys.stdin", io.StringIO("p 'at', progress.phase, progress.step\ncontinue\n"))
    replay(out, 6, save=tmp_path / "saved", debug=True)
    assert "('at', 'tune', 2)" in capsys.readouterr().out
    train("Regression", other, "--phases warm steps=3 tune steps=2 --micro-batch-size 16")
    assert_close(weights(tmp_path / "saved"), weights(other), tolerance=0)
    assert torch.load(tmp_path / "saved" / "micro-batch-1.pt")["x"].shape == (16, 4)


def test_it_says_when_it_misses_the_logged_values(out, capsys, monkeypatch):
    train(f"{ROOT}/tests/cluster_tasks.py:Differing", out, "--steps 9 --log.every 1")
    monkeypatch.setenv("ODD", "samples")
    monkeypatch.setenv("ODD_RANK", "0")
    replay(out, 5)
    assert "It does not reproduce the logged values: at step 1" in capsys.readouterr().out
    with pytest.raises(UserError, match="ends at step 9"):
        replay(out, 10)


def test_micro_batch_of_one_sample_is_named(out, capsys):
    replay(train("Regression", out, "--steps 2 --batch-size 2 --micro-batch-size 1"), 2)
    assert re.search(r"largest gradients, in micro-batch \d: train sample \d+ ", capsys.readouterr().out)


def test_overflow_under_the_loss_scale_is_met_again(out, capsys):
    replay(train("Regression", out, "--steps 3 --precision fp16 --loss-weights mse 1000"), 2)
    said = capsys.readouterr().out
    assert "loss scale of 32768" in said
    assert "First fault: the gradient" in said


def test_first_step_has_the_first_loss_scale(out, capsys):
    replay(train("Regression", out, "--steps 1 --precision fp16 --loss-weights mse 1000"), 1)
    assert "loss scale of 65536" in capsys.readouterr().out


class Rooted(Net):
    """The root of its zeros is finite, and has no finite gradient."""

    def __init__(self):
        super().__init__()
        self.variance = torch.nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return super().forward(x) + self.variance.sqrt()


@dataclass
class BadParameter(Regression):
    def build_model(self):
        return Rooted()


@dataclass
class WholeBatchesOnly(Regression):
    def losses(self, model, batch, progress):
        assert len(batch["x"]) > 2, "too few"
        return super().losses(model, batch, progress)


@dataclass
class BadEmbedding(Contrastive):
    def embed(self, model, batch, progress):
        embeddings = super().embed(model, batch, progress)
        if progress.step == 0:
            embeddings["found"] = embeddings["found"] / (batch["index"] != 7)[:, None]
        return embeddings


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("BadParameter", "the gradient at the parameters of the model (Rooted) is not finite"),
        ("WholeBatchesOnly", "Its samples cannot be tried apart (AssertionError: too few"),
        ("BadEmbedding", "To blame: train sample 7."),
    ],
)
def test_it_says_what_it_can_of_a_fault_outside_the_modules_outputs(out, capsys, task, words):
    train(f"{__file__}:{task}", out, "--steps 5 --task.train-size 16 --task.val-size 16 --batch-size 16", stop_at=1)
    replay(out, 1)
    assert words in capsys.readouterr().out


def test_run_of_a_length_in_minutes_is_only_roughly_replayed(out, capsys):
    replay(train("Regression", out, "--minutes 5", stop_at=1), 1)
    assert "only roughly the run" in capsys.readouterr().out


def test_recipe_is_found_by_its_name(out, capsys):
    replay(train("text", out, "--task.layers 1 --task.width 32 --task.context 8 --batch-size 2", stop_at=1), 1)
    assert "The loss and every gradient are finite." in capsys.readouterr().out
