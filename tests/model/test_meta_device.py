"""A model on the meta device is sharded first and then filled, and is never whole on a device."""

import json

import pytest
import torch
from large_tasks import Deep, OnMeta
from launching import ROOT, Job, assert_close, assert_same_run, fit, results, train, weights
from safetensors.torch import load_file, save_file
from tasks import task_with
from torch import nn

import accel_train
from accel_train import UserError
from accel_train.model import meta_device
from accel_train.storage.weights import WeightsInfo, save_weights_in_turn

LARGE = ROOT / "tests" / "large_tasks.py"
FLAGS = "--steps 6 --batch-size 12 --micro-batch-size 2 --optim.lr 0.01 --ema-decay 0.9 --eval.every 2 --eval.best mse"
FLAGS += " --checkpoint.every 2 --eval.batch-size 5 --task.test-size 3 --distributed.shard"


def on_meta(build):
    def build_model(_):
        with torch.device("meta"):
            return build()

    return task_with(build_model=build_model, losses=lambda _, model, batch, __: {"size": model(batch["x"]).sum()})


@pytest.mark.parametrize(("processes", "flags"), [(3, ""), (2, "--task.takes-derivatives")])
def test_sharded_run_equals_a_whole_one_whatever_evaluation_does_and_resumes(out, other, processes, flags):
    Job(f"{LARGE}:Uneven", out, f"{FLAGS} {flags}", processes, env={"FAULT": "step 5 SIGKILL"}).fail()
    assert "Resuming" in Job(f"{LARGE}:Uneven", out, f"{FLAGS} {flags}", processes).succeed().output
    assert_close(out, train(f"{LARGE}:Uneven", other, f"{FLAGS} {flags}"))
    assert results(out) == pytest.approx(results(other), rel=1e-4)
    assert json.loads((out / "bias.txt").read_text()) == weights(out, "best.safetensors")["head.bias"].tolist()


def test_first_values_are_the_modules_own_and_ties_hold(out, monkeypatch):
    monkeypatch.setattr(meta_device, "GROUP_BYTES", 1000)
    model = accel_train.load_model(fit(OnMeta(width=64), out, steps=1, optim={"lr": 0}), OnMeta(width=64))
    assert model.first.weight is model.again.weight
    assert model.blocks[0].scale.places.tolist() == list(range(64))
    first, second = (block.inner[0].weight for block in model.blocks[:2])
    assert first.std().item() == pytest.approx(nn.Linear(64, 64).weight.std().item(), rel=0.05)
    assert (first != second).all()
    assert (model.blocks[0].norm.weight == 1).all()


def test_parents_initialise_after_their_children_and_real_tensors_stay(out):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.real = nn.MultiheadAttention(4, 1), nn.Linear(4, 4, device="cpu")
            nn.init.constant_(self.real.weight, 7)
            self.apply(self._init_weights)

        def _init_weights(self, module):
            if isinstance(module, nn.MultiheadAttention):
                nn.init.constant_(module.in_proj_weight, 3)

        def forward(self, x):
            return self.real(self.attention(x, x, x)[0])

    found = weights(fit(on_meta(Model), out, steps=1, optim={"lr": 0}))
    assert [
        found[name].unique().item() for name in ("attention.out_proj.bias", "attention.in_proj_weight", "real.weight")
    ] == [0, 3, 7]


def test_tensor_that_nothing_fills_is_refused_by_name_unless_it_is_loaded(out, tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 1))
        model.token = nn.Parameter(torch.randn(2))
        model.register_buffer("mask", torch.ones(2, dtype=torch.bool))
        return model

    with pytest.raises(UserError, match="left token, mask on the meta device"):
        fit(on_meta(build), out)
    save_file({"token": torch.ones(2), "mask": torch.tensor([True, False])}, file := tmp_path / "some.safetensors")
    assert weights(fit(on_meta(build), out, steps=1, init_from=file, init_strict=False))["mask"].tolist() == [
        True,
        False,
    ]


def test_initialisation_that_the_meta_device_loses_is_refused(out):
    def build():
        nn.init.zeros_((layer := nn.Linear(4, 1)).weight)
        return layer

    with pytest.raises(UserError, match="writes to weight beyond what reset_parameters"):
        fit(on_meta(build), out, steps=1)


def test_each_process_takes_its_rows_of_init_from_and_frozen_ones_are_rebuilt(out, tmp_path):
    given = {name: tensor.clone() for name, tensor in Deep(7).state_dict().items() if name.startswith("blocks.0")}
    save_file(given, file := tmp_path / "start.safetensors")
    flags = f"{FLAGS} --init-from {file} --no-init-strict --freeze blocks.0 blocks.1 --export-trainable-only"
    Job(f"{LARGE}:OnMeta", out, flags, 2, env={"FAULT": "step 3 SIGTERM"}).fail()
    Job(f"{LARGE}:OnMeta", out, flags, 2).succeed()
    assert not given.keys() & weights(out).keys()
    assert_close({name: accel_train.load_model(out, OnMeta).state_dict()[name] for name in given}, given, tolerance=0)


def test_weights_that_only_the_first_process_has_loaded_reach_all(out, other):
    Job(f"{LARGE}:LoadedOnFirst", out, FLAGS, 2).succeed()
    assert_close(out, train(f"{LARGE}:LoadedOnFirst", other, FLAGS))


def test_bf16_keeps_no_whole_copies_and_sgd_steps_shards(out, other):
    flags = "--steps 3 --log.every 1 --precision bf16 --optim.name sgd --optim.lr 0.05 --micro-batch-size 16"
    Job(f"{LARGE}:Watched", out, f"{flags} --distributed.shard", 2).succeed()
    assert (results(out)["train/whole"], results(train(f"{LARGE}:Watched", other, flags))["train/whole"]) == (0, 3)
    assert_close(*({k: v for k, v in weights(run).items() if "norm" not in k} for run in (out, other)), tolerance=5e-3)


def test_file_that_is_written_in_turn_is_what_safetensors_reads(tmp_path):
    tensors = {
        str(dtype): torch.arange(3).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int64, torch.float32)
    }
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3), "turned": torch.rand(2, 3).T}
    save_weights_in_turn(tensors, tensors.items(), tmp_path / "file", WeightsInfo())
    assert_close(load_file(tmp_path / "file"), tensors, tolerance=0)


AUTO = "--steps 4 --batch-size 24 --task.dropout 0.2 --ema-decay 0.9 --micro-batch-size"


def test_auto_finds_the_largest_size_leaves_no_trace_and_keeps_it(out, other, monkeypatch):
    monkeypatch.setenv("ROOM", "11")
    flags = f"{AUTO} auto"
    train(f"{LARGE}:Limited", out, flags, stop_at=2)
    monkeypatch.setenv("ROOM", "99")
    assert_same_run(train(f"{LARGE}:Limited", out, flags), train(f"{LARGE}:Limited", other, flags.replace("auto", "8")))
    assert json.loads((out / "run.json").read_text())["micro_batch_size"] == 8
    monkeypatch.setenv("ROOM", "0")
    with pytest.raises(UserError, match="Even one sample does not fit"):
        train(f"{LARGE}:Limited", out, f"{flags} --fresh")


@pytest.mark.parametrize("sharding", ["", "--distributed.shard"])
def test_processes_agree_on_the_size_that_fits_all(out, other, sharding):
    flags = f"{sharding} {AUTO}"
    assert (
        "× 3 micro-batches × 4" in Job(f"{LARGE}:Limited", out, f"{flags} auto", 2, env={"ROOM": 11}).succeed().output
    )
    Job(f"{LARGE}:Limited", other, f"{flags} 4", 2, env={"ROOM": 11}).succeed()
    assert_same_run(out, other)


def test_auto_suits_batch_norm_and_a_model_that_before_step_prepares(out, other):
    task = task_with(
        before_step=lambda _, model, progress: setattr(model, "scale", 2.0),
        losses=lambda _, model, batch, __: {"size": model.scale * model(batch["x"]).square().mean()},
    )
    task.batch_norm = True
    assert_close(fit(task, out, steps=2, micro_batch_size="auto"), fit(task, other, steps=2), tolerance=0)


def test_recurrent_layer_is_filled_and_a_frozen_part_must_get_values(out, other):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = nn.LSTM(4, 16)
            self.teacher = nn.Linear(4, 1).requires_grad_(False)

        def forward(self, x):
            return self.student(x)[0]

    def with_before_step(method):
        return type("Filling", (type(on_meta(Model)),), {"before_step": lambda _, model, progress: method(model)})()

    for task in (on_meta(Model), with_before_step(lambda model: None)):
        with pytest.raises(UserError, match=r"teacher\.bias, teacher\.weight are frozen and on the meta device"):
            fit(task, out, steps=1)
    assert (
        weights(fit(with_before_step(lambda model: model.teacher.bias.fill_(2)), other, steps=1))["teacher.bias"] == 2
    )
    found = weights(fit(on_meta(Model), out, steps=1, optim={"lr": 0}, freeze=["teacher"]))["student.weight_hh_l0"]
    assert 0.24 < found.abs().max() <= 0.25


def test_backward_pass_in_a_metric_leaves_training_alone(out, other):
    train(f"{LARGE}:Uneven", out, f"{FLAGS} --task.takes-derivatives")
    assert_close(out, train(f"{LARGE}:Uneven", other, FLAGS), tolerance=0)


class SelfInitialising(nn.Linear):
    """Its `_init_weights` takes no module."""

    rows = slice(None)

    def reset_parameters(self):
        pass

    def _init_weights(self):
        nn.init.constant_(self.weight[self.rows], 3)


def test_models_own_init_weights_fills_it_and_must_leave_out_no_row(out, other, monkeypatch):
    task = on_meta(lambda: SelfInitialising(4, 2, bias=False))
    assert weights(fit(task, out, steps=1, optim={"lr": 0}))["weight"].tolist() == [[3] * 4] * 2
    monkeypatch.setattr(SelfInitialising, "rows", slice(1))
    with pytest.raises(UserError, match="left weight on the meta device"):
        fit(task, other, steps=1)
