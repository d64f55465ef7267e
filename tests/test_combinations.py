"""Faults where two features meet, of kinds that the generated tests do not draw."""

import gc
import os
import subprocess
import time
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from launching import ROOT, Job, assert_close, board_events, checkpoints, curve, fit, results, train, weights
from loop_edits import edited
from tasks import Contrastive, Net, Points, Regression, rank, task_with
from torch import nn

import accel_train
from accel_train import UserError

HERE = __file__


def test_clock_that_is_behind_keeps_tensorboards_order(out, monkeypatch):
    train("Regression", out, "--steps 4 --log.every 1", stop_at=2)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() - 3600)
    train("Regression", out, "--steps 4 --log.every 1")
    assert [step for tag, step in board_events(out) if tag == "train/loss"] == [1, 2, 3, 4]


def test_folder_name_that_is_not_utf8_is_refused_before_training(tmp_path):
    with pytest.raises(UserError, match="not UTF-8"):
        train("Regression", tmp_path / os.fsdecode(b"caf\xe9"), "--steps 1")


def test_resume_beside_the_variable_that_allows_pickles(out, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    train("Regression", out, "--steps 4", stop_at=2)
    assert results(train("Regression", out, "--steps 4"))["step"] == 4


class Augmented(Points):
    def __init__(self, seed):
        super().__init__(100, 0)
        self.generator = np.random.default_rng(seed)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + self.generator.normal()}


@pytest.mark.parametrize("workers", [0, 1])
def test_private_generator_is_not_taken_for_other_data(out, workers):
    seeds = iter(range(2))
    task = task_with(build_data=lambda self: accel_train.Data(Augmented(next(seeds))))
    fit(task, out, stop_at=2, steps=4, workers=workers)
    assert results(fit(task, out, steps=4, workers=workers))["step"] == 4


def test_second_model_whose_parameters_are_views_is_saved_whole(out, tmp_path):
    made = []

    def make():
        made.append(lstm := nn.LSTM(2, 2))
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(lstm.parameters()) + len(made), lstm.parameters())
        return lstm

    loop = edited(tmp_path, ("checkpoints.restore()", "accelerator.prepare(make())\n..."), make=make)
    for stop_at in (2, None):
        train("Regression", out, "--steps 4", stop_at, loop)
    assert_close(made[0].state_dict(), made[1].state_dict(), tolerance=0)


def test_command_does_not_run_the_training_of_a_script(tmp_path):
    script = "import accel_train\nfrom tasks import Regression\naccel_train.fit(Regression(), out='{}', steps=1)"
    (tmp_path / "unguarded.py").write_text(script.format(tmp_path / "scripts"))
    with pytest.raises(UserError, match="__main__"):
        train(f"{tmp_path}/unguarded.py", tmp_path / "run")
    assert not (tmp_path / "scripts").exists()


def test_slurm_script_queues_only_its_own_element_of_an_array(tmp_path):
    for name, text in {"scontrol": 'echo "$@"', "srun": "exit 138"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    environment = job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", ROOT / "launch_configs" / "slurm.sbatch"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "requeue 7_3\n"


def test_auto_gives_batch_losses_the_whole_batch(out):
    def batch_losses(self, model, embeddings, progress):
        assert all(len(rows) == 8 for rows in embeddings.values()) or not model.training
        return Contrastive.batch_losses(self, model, embeddings, progress)

    task = task_with(Contrastive, batch_losses=batch_losses)
    assert results(fit(task, out, steps=1, batch_size=8, micro_batch_size="auto"))["step"] == 1


def test_model_that_exists_already_is_not_left_frozen_for_the_next_phase(out):
    model = Net()
    before = model.head.weight.clone()
    phases = {"one": {"steps": 2, "freeze": ["head"]}, "two": {"steps": 2}}
    fit(task_with(build_model=lambda self: model), out, phases=phases)
    assert weights(out / "phases" / "one")["head.weight"].equal(before)
    assert not weights(out)["head.weight"].equal(before)


@pytest.mark.parametrize("how", [nn.init.trunc_normal_, nn.init.orthogonal_])
def test_initialisation_that_skips_meta_tensors_is_refused(out, how):
    def build_model(self):
        with torch.device("meta"):
            how((model := Net()).head.weight)
        return model

    with pytest.raises(UserError, match=r"writes to head\.weight"):
        fit(task_with(build_model=build_model), out, steps=1)


class Remembering(nn.Linear):
    def forward(self, x, cache):
        cache.rows.append(x.detach())
        return super().forward(x).tanh() * len(cache.rows)


def test_recomputed_block_finds_its_arguments_as_the_first_pass_did(out, other):
    def losses(self, model, batch, progress):
        cache = type("Cache", (), {})()
        cache.rows = []
        return {"mse": (model[0](batch["x"], cache=cache) - batch["y"]).square().mean()}

    task = task_with(build_model=lambda self: nn.ModuleList([Remembering(4, 3)]), losses=losses)
    assert_close(fit(task, out, steps=3, recompute=["0"]), fit(task, other, steps=3), tolerance=0)


def test_recomputed_block_keeps_no_earlier_step_alive(out):
    inputs = []

    class Watched(nn.Linear):
        def forward(self, x):
            inputs.append(weakref.ref(x))
            self.diagnostic = (y := super().forward(x)).exp().mean()
            return y

    def losses(self, model, batch, progress):
        gc.collect()
        assert len({id(each()) for each in inputs if each() is not None}) < 3
        return {"mse": (model(batch["x"].clone()) - batch["y"]).square().mean()}

    fit(task_with(build_model=lambda self: nn.Sequential(Watched(4, 3)), losses=losses), out, steps=5, recompute=["0"])


class Transformed(Points):
    def __init__(self, transform):
        super().__init__(9, 1)
        self.transform = transform

    def __getitem__(self, index):
        return super().__getitem__(index) | {"x": self.transform(self.x[index])}


def test_validation_set_that_training_changes_is_not_read_from_stale_workers(out, other):
    def build_data(self):
        self.scale = 1
        return accel_train.Data(Points(100, 0), Transformed(lambda x: self.scale * x))

    def after_step(self, model, progress):
        self.scale += progress.step == 2

    for folder, workers in ((out, 1), (other, 0)):
        fit(
            task_with(build_data=build_data, after_step=after_step), folder, steps=4, workers=workers, eval={"every": 2}
        )
    assert curve(out, "val/mse") == curve(other, "val/mse")


class Window:
    def __init__(self, index):
        self.index = index


class Windows(Points):
    def __getitem__(self, window):
        return super().__getitem__(window.index)


class Cached(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.angles = torch.zeros(5 + 90 * rank())
        return super().forward(x.to(self.head.weight.dtype))


@dataclass
class Awkward(Regression):
    """Indices without a repr, weights in bf16, and a cache of another size on each process."""

    def build_data(self):
        return accel_train.Data(Windows(9, 0), Points(9, 1), batch_sampler=[[Window(n)] for n in range(9)])

    def build_model(self):
        return Cached().bfloat16()


@pytest.mark.parametrize("flags", ["", "--distributed.shard"])
def test_awkward_task_trains_on_two_processes(out, flags):
    Job(f"{HERE}:Awkward", out, f"--steps 3 --micro-batches 2 {flags}", 2).succeed()
    assert weights(out)["head.weight"].dtype == torch.bfloat16


def test_fp16_skips_the_same_steps_on_any_number_of_processes(out, other):
    flags = "--steps 8 --micro-batch-size 4 --precision fp16 --loss-weights mse 300 --log.every 1"
    Job("Regression", out, flags, 2, env={"FAULT": "step 2 SIGTERM"}).fail()
    train("Regression", out, flags), train("Regression", other, flags)
    assert results(other)["train/skipped_steps"] > 1
    assert curve(out, "train/loss_scale") == curve(other, "train/loss_scale")


@dataclass
class LateState(Regression):
    def build_model(self):
        (model := Net()).register_buffer("centre", torch.zeros(4))
        return model

    def losses(self, model, batch, progress):
        model.centre += batch["x"].mean(0) * (progress.step == 6)
        return super().losses(model, batch, progress)


@dataclass
class LateEmpty(Regression):
    def counts(self, batch):
        return {"mse": 0 if 7 in batch["index"] else len(batch["x"])}


@pytest.mark.parametrize(
    ("task", "flag", "named"), [("LateState", "exact-sum", "centre"), ("LateEmpty", "shard", "a count of 0")]
)
def test_late_refusal_saves_the_steps_before_it(out, task, flag, named):
    job = Job(f"{HERE}:{task}", out, f"--steps 50 --batch-size 2 --micro-batches 2 --distributed.{flag}", 2).fail()
    assert named in job.output
    assert checkpoints(out)
