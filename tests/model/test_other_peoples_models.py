"""Models as libraries hand them over: their modes, buffers, dtypes and frozen parts."""

import copy
import json

import numpy as np
import pytest
import torch
from launching import Job, assert_close, fit, results, train, weights
from safetensors.torch import save_file
from tasks import Net, Regression, make_points, task_with
from torch import nn

import accel_train
from accel_train import UserError, load_model


def modes_in_training(task, out, **settings):
    config = accel_train.configure(task, out=out, steps=3, eval={"every": 1}, **settings)
    seen = [
        {name for name, m in step.model.named_modules() if not m.training} for step in accel_train.run(task, config)
    ]
    assert seen[0] == seen[-1]
    return seen[0]


def pretrained(change):
    def build_model(self):
        change(model := Net(dropout=0.5, batch_norm=True))
        return model

    return task_with(build_model=build_model)


def with_adapter(model):
    model.body.eval().requires_grad_(False)
    model.body[0].adapter = nn.Linear(1, 1)  # in training mode, as a new module is


BODY = {"body", "body.0", "body.1", "body.2", "body.3"}


@pytest.mark.parametrize(
    ("change", "settings", "resting"),
    [
        (lambda model: model.eval(), {}, set()),
        (lambda model: model.body.eval(), {}, set()),
        (with_adapter, {}, set()),
        (lambda model: model.body.eval().requires_grad_(False), {}, BODY),
        (lambda model: model.body.eval(), {"freeze": ["body"]}, BODY),
        (lambda model: model.body[1].eval(), {}, {"body.1"}),
        (lambda model: model.body[3].eval(), {}, {"body.3"}),
    ],
)
def test_pretrained_part_trains_and_what_was_switched_off_stays_off(out, capsys, change, settings, resting):
    assert modes_in_training(pretrained(change), out, **settings) == resting
    assert capsys.readouterr().out.count("arrived in evaluation mode") == bool(resting)


def test_models_own_train_has_the_last_word(out):
    class FrozenNorm(Net):
        def train(self, mode=True):
            super().train(mode)
            self.body[1].eval()
            return self

    assert modes_in_training(task_with(build_model=lambda _: FrozenNorm(batch_norm=True)), out) == {"body.1"}


def test_mode_that_the_task_switches_once_survives_evaluation_and_a_stop(out, other):
    def task():
        switch = {"before_step": lambda _, model, progress: progress.step == 2 and model.body.eval()}
        return task_with(build_model=lambda _: Net(dropout=0.5, batch_norm=True), **switch)

    fit(task(), out, steps=8, stop_at=5, eval={"every": 3})
    assert_close(fit(task(), out, steps=8, eval={"every": 3}), fit(task(), other, steps=8), tolerance=0)
    assert weights(out)["body.1.num_batches_tracked"] == 2


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 4), requires_grad=False)
        self.change, self.is_folded = nn.Parameter(0.1 * torch.randn(3, 4)), False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.weight.data += self.change.data * (-1 if mode else 1)
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.is_folded else self.weight + self.change).T


@pytest.mark.parametrize("settings", [{}, {"ema_decay": 0.9, "export_trainable_only": True}])
def test_adapter_that_folds_itself_in_evaluation_mode_trains_on_and_reloads(out, other, settings):
    task = task_with(build_model=lambda _: nn.Sequential(Folding()))
    settings = {"steps": 20, "optim": {"lr": 0.1}} | settings
    assert_close(fit(task, out, eval={"every": 3}, **settings), fit(task, other, **settings), tolerance=0)
    x, y, _ = make_points(37, 1)
    assert (load_model(out, task)(x) - y).square().mean().item() == pytest.approx(results(out)["val/mse"], rel=1e-5)


class Teaching(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(2**17))


def test_after_step_comes_after_each_applied_step_before_the_ema(out):
    calls = []

    def after_step(self, model, progress):
        calls.append((progress.step, torch.is_grad_enabled()))
        model.head.bias.fill_(5)

    def losses(self, model, batch, progress):
        return {
            "mse": Regression.losses(self, model, batch, progress)["mse"] * (torch.nan if progress.step == 1 else 1)
        }

    fit(task_with(after_step=after_step, losses=losses), out, steps=3, ema_decay=0.0)
    assert calls == [(0, False), (2, False)]
    assert weights(out)["head.bias"].tolist() == [5] * 3


def test_after_step_that_replaces_a_parameter_is_refused(out):
    with pytest.raises(UserError, match=r"after_step replaced or resized head.bias"):
        fit(task_with(after_step=lambda _, model, p: setattr(model.head, "bias", nn.Parameter(torch.ones(3)))), out)


@pytest.mark.parametrize("flag", [{"checkpoint": {"leave_out_frozen": True}}, {"export_trainable_only": True}])
def test_writes_through_data_are_seen_by_checkpoints_and_undone_with_a_skipped_step(out, other, flag):
    def after_step(self, model, progress):
        model.teacher.weight.data.lerp_(model.head.weight.data, 0.5)
        model.teacher.bias.data.copy_(model.teacher.bias.data.roll(1))  # which keeps every plain sum

    def losses(self, model, batch, progress):
        model.queue.data[progress.step] = 1
        return {
            "mse": Regression.losses(self, model, batch, progress)["mse"] * (torch.nan if progress.step == 2 else 1)
        }

    def task():
        return task_with(build_model=lambda _: Teaching(), after_step=after_step, losses=losses)

    fit(task(), out, steps=6, stop_at=5, **flag)
    assert_close(fit(task(), out, steps=6, **flag), fit(task(), other, steps=6), tolerance=0)
    assert weights(out)["queue"][:8].tolist() == [1, 1, 0, 1, 1, 1, 0, 0]


def test_buffer_that_evaluation_resizes_is_put_back(out, other):
    class Observer(Net):
        def forward(self, x):
            if not len(self.lowest):
                self.lowest.resize_(4).copy_(x.amin(0))
            return super().forward(x - self.lowest)

    def build_model(self):
        (model := Observer()).register_buffer("lowest", torch.zeros(0))
        return model

    task = task_with(build_model=build_model)
    assert_close(fit(task, out, steps=2, eval={"at_start": True}), fit(task, other, steps=2), tolerance=0)


def test_dtype_that_cannot_be_stored_is_refused_before_the_first_step(out):
    with pytest.raises(UserError, match=r"turns .* is torch.complex128"):
        fit(pretrained(lambda model: model.register_buffer("turns", torch.ones(2, dtype=torch.complex128))), out)
    assert not (out / "metrics.jsonl").exists()


@pytest.mark.parametrize("from_file", [False, True], ids=["random base", "base from a run"])
@pytest.mark.parametrize("flag", ["--checkpoint.leave-out-frozen", "--export-trainable-only"])
def test_weights_without_their_frozen_part_load_wherever_whole_ones_do(tmp_path, flag, from_file):
    flags = "--steps 6 --seed 7 --freeze body blocks --ema-decay 0.9 --eval.every 2 --eval.best mse --task.test-size 3"
    flags += f" --init-from {train('Regression', tmp_path / 'base', '--steps 2 --seed 3')}" if from_file else ""
    small, whole = tmp_path / "small", tmp_path / "whole"
    for stop_at in (4, None):
        scores, started = [], []
        for out, own in ((small, f"{flags} {flag}"), (whole, flags)):
            (out / "best.safetensors").unlink(missing_ok=True)
            train("Regression", out, own, stop_at)
            scores.append(results(train("Regression", out, "--eval-only") / "eval"))
            started.append(train("Regression", tmp_path / f"from-{out.name}-{stop_at}", f"--steps 1 --init-from {out}"))
        assert scores[0] == scores[1]
        assert_close(*started, tolerance=0)
        for file in ("", "best.safetensors"):
            assert_close(*(load_model(out / file, Regression).state_dict() for out in (small, whole)), tolerance=0)
    assert results(small) == results(whole)
    assert (set(weights(small)) == {"head.weight", "head.bias"}) == ("export" in flag)


def test_frozen_part_that_cannot_be_rebuilt_is_named(out, other):
    train("Regression", other, "--steps 1 --seed 3")
    train("Regression", out, f"--steps 1 --freeze body --export-trainable-only --init-from {other}")
    other.rename(other.with_name("moved"))
    with pytest.raises(UserError, match=r"(?s)missing: body.0.weight.*came from build_model and --init-from"):
        load_model(out, Regression)


def test_trainable_only_export_works_when_sharded(out, other):
    flags = "--steps 4 --freeze body --micro-batch-size 8 --eval.every 2 --eval.best mse --task.test-size 3"
    Job("Regression", out, f"{flags} --export-trainable-only --distributed.shard", processes=2).succeed()
    assert "body.0.weight" not in weights(out)
    assert_close(load_model(out, Regression).state_dict(), train("Regression", other, flags))


def save_in_shards(state, folder, name, save):
    folder.mkdir()
    files = {key: f"part-{number % 2}.{name.rpartition('.')[2]}" for number, key in enumerate(state)}
    for file in set(files.values()):
        save({key: value for key, value in state.items() if files[key] == file}, folder / file)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("model.safetensors", save_file),
        ("diffusion_pytorch_model.safetensors", save_file),
        ("pytorch_model.bin", torch.save),
    ],
)
def test_init_from_a_hugging_face_folder_whole_or_in_shards(tmp_path, name, save):
    state = Net().state_dict()
    sharded = save_in_shards(state, tmp_path / "sharded", name, save)
    (tmp_path / "whole").mkdir()
    save(dict(state), tmp_path / "whole" / name)
    for number, source in enumerate((tmp_path / "whole", sharded, sharded / f"{name}.index.json")):
        assert_close(
            train("Regression", tmp_path / str(number), f"--steps 1 --optim.lr 0 --init-from {source}"), state, 0
        )


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"a": "absent.safetensors"}}', "not beside it: absent.safetensors"),
        ('{"weight_map": {"a": "../outside.safetensors"}}', "not an index of shards"),
        ('{"weight_map": ', "not an index of shards"),
        ("[" * 100_000, "not an index of shards"),
    ],
    ids=["missing shard", "outside", "cut", "nested"],
)
def test_broken_index_of_shards_is_named(tmp_path, out, index, message):
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(UserError, match=message):
        train("Regression", out, f"--init-from {tmp_path}")


def test_weights_of_a_part_find_their_module_and_plain_data_beside_them_is_no_obstacle(tmp_path, out):
    body = Net().body.state_dict()
    torch.save({"model": body, "classes": np.array(["cat", "dog"]), "epoch": np.int64(3)}, tmp_path / "body.pth")
    train("Regression", out, f"--steps 1 --optim.lr 0 --init-from {tmp_path}/body.pth --no-init-strict")
    assert torch.equal(weights(out)["body.0.weight"], body["0.weight"])


def test_adapters_folder_does_not_fit_a_model_without_an_adapter(tmp_path, out):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"head.lora_A.weight": torch.ones(2, 16)}, file := tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"(?s)do not fit the model.*head\.lora_A"):
        train("Regression", out, f"--init-from {file}")
