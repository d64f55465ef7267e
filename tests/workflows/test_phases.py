import json

import pytest
import torch
from launching import Job, assert_close, assert_same_run, checkpoints, curve, results, steps, train, weights
from tasks import Net, make_points

from accel_train import UserError

PHASES = """
batch-size: 100
log: {every: 1}
phases:
  - {name: first, steps: 6, optim: {lr: 1e-2}}
  - {name: second, steps: 4, freeze: [body], loss-weights: {size: 0}, task: {train-size: 50}}
"""

EVERYTHING = """
batch_size: 16
micro_batch_size: 4
workers: 2
precision: bf16
ema_decay: 0.9
task: {dropout: 0.2, noise: 0.1, batch_norm: true, test_size: 5}
optim:
  name: muon
  lr: 0.01
  weight_decay: 0.01
  clip: 1
  clip_modules: {head: 0.5}
  schedule: cosine
  warmup: 2
  groups: {"*.bias": {weight_decay: 0, lr_scale: 2}}
  schedules: {weight_decay: {name: linear, final: 3}}
loss_weights: {size: 0.1}
loss_schedules: {taught: {name: exponential, warmup: 3}}
data: {weights: {near: 2, far: 1}, subset: 40, redraw_every: 2}
eval: {every: 4, at_start: true, best: val/a/mse, patience: 9, samples: 20, test_every: 6}
checkpoint: {every: 3, keep: 2, leave_out_frozen: true}
log: {every: 5, gradients_every: 4}
media: {train_every: 4}
phases:
  coarse: {steps: 10}
  fine: {steps: 14, freeze: [body], optim: {lr: 0.003}, task: {noise: 0.3}, from_best: true}
"""


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "phases.yaml").write_text(PHASES)
    return f"--config {tmp_path}/phases.yaml"


def test_phases_equal_two_hand_written_loops_and_read_as_one_run(out, flags):
    seen = [(step.step, step.progress.phase, step.progress.step) for step in steps("TwoTerms", out, flags)]
    assert seen == [(n + 1, "first", n) for n in range(6)] + [(n + 7, "second", n) for n in range(4)]
    torch.manual_seed(0)
    model = Net()
    for count, size, lr, size_weight in ((6, 100, 1e-2, 1), (4, 50, 1e-3, 0)):
        optimizer, (x, y, _) = torch.optim.Adam(model.parameters(), lr), make_points(size, 0)
        for _ in range(count):
            optimizer.zero_grad()
            ((model(x) - y).square().mean() + size_weight * model(x).abs().mean()).backward()
            optimizer.step()
        model.body.requires_grad_(False)
    assert_close(out, model.state_dict())
    assert list(curve(out, "train/loss")) == list(range(1, 11))
    assert results(out)["step"] == 10
    assert (out / "bias.txt").exists()
    assert (out / "report.html").exists()


@pytest.mark.parametrize("stop_at", [3, 6, 8, 10])
def test_run_resumes_in_the_right_phase(out, other, flags, stop_at):
    train("TwoTerms", out, flags, stop_at=stop_at)
    assert [step.step for step in steps("TwoTerms", out, flags)] == list(range(stop_at + 1, 11))
    assert_same_run(out, train("TwoTerms", other, flags))


def test_length_given_as_a_flag_is_shared_in_proportion(out, flags):
    train("TwoTerms", out, f"{flags} --steps 5")
    assert checkpoints(out / "phases" / "first") == [3]
    assert checkpoints(out / "phases" / "second") == [5]


def test_longer_run_stretches_only_what_nothing_builds_on(out, flags, capsys):
    train("TwoTerms", out, flags)
    assert [step.step for step in steps("TwoTerms", out, f"{flags} --steps 20")] == [11, 12, 13, 14]
    assert "keeps its length" in capsys.readouterr().err
    assert results(out)["step"] == 14
    with pytest.raises(UserError, match="--seed: 0 -> 1"):
        train("TwoTerms", out, f"{flags} --steps 20 --seed 1")


def test_last_phase_ends_early_and_the_rest_can_follow(out, other, flags):
    assert results(train("TwoTerms", out, f"{flags} --last-phase first"))["step"] == 6
    assert_same_run(
        train("TwoTerms", out, f"--config {out}/config.yaml --last-phase None"), train("TwoTerms", other, flags)
    )


def test_named_checkpoint_of_a_phase_resumes_in_a_new_folder_and_in_its_own(out, other, flags):
    flags += " --checkpoint.every 2"
    train("TwoTerms", out, flags)
    assert [
        step.step
        for step in steps("TwoTerms", other, f"{flags} --resume {out}/phases/second/checkpoints/step-00000008")
    ] == [9, 10]
    assert_close(out, other, tolerance=0)
    assert len(list(steps("TwoTerms", out, f"{flags} --resume {out}/phases/first/checkpoints/step-00000004"))) == 6
    assert_close(out, other, tolerance=0)
    assert curve(out, "train/loss") == curve(other, "train/loss")


def test_mistake_in_a_later_phase_shows_before_the_first_one_runs(out):
    for mistake, words in (("optim.lrr=1", "optim.lrr.*optim.lr"), ("freeze=[haed]", "haed.*head")):
        with pytest.raises(UserError, match=f"'b'.*{words}"):
            next(steps("Regression", out, f"--phases a steps=2 b steps=2,{mistake}"))


def test_nearly_everything_at_once_killed_in_each_phase_on_two_processes(out, other, tmp_path):
    (tmp_path / "everything.yaml").write_text(EVERYTHING)
    flags = f"--config {tmp_path}/everything.yaml"
    Job("Everything", other, flags, processes=2).succeed()
    for step in (8, 12):  # the first phase has no step 12
        Job("Everything", out, flags, processes=2, env={"FAULT": f"step {step} SIGKILL 1"}).fail()
    Job("Everything", out, flags, processes=2).succeed()
    starts = [launch["step"] for launch in json.loads((out / "run.json").read_text())["launches"]]
    assert 0 < starts[1] < 10 < starts[-1] < 24
    assert_same_run(out, other)
    assert_close(weights(out, "best.safetensors"), weights(other, "best.safetensors"), tolerance=0)
