"""What makes a run faster or smaller must leave its result alone. The times themselves are in benchmarks/."""

import copy
import itertools
import json
import shutil
from dataclasses import dataclass

import pytest
import torch
from launching import Job, assert_close, curve, fit, steps, train
from tasks import Regression, task_with
from torch.overrides import TorchFunctionMode

from accel_train.base.host_copy import host_copy
from accel_train.data.train_loader import LoadedStep, MicroBatch
from accel_train.optim.direct_adam import step_directly

FLAGS = "--steps 12 --batch-size 16 --micro-batch-size 4 --ema-decay 0.9 --checkpoint.every 4"


@pytest.mark.slow
def test_compiled_and_recomputed_run_on_two_processes_resumes_and_exports(out, other):
    if not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    flags = f"{FLAGS} --compile --recompute blocks"
    Job("Masked", out, f"{flags} --steps 4", processes=2).succeed()
    Job("Masked", out, flags, processes=2).succeed()
    assert_close(out, train("Masked", other, FLAGS))


@dataclass
class Annealed(Regression):
    def losses(self, model, batch, progress):
        reach = 1.01 - progress.fraction
        return {"huber": torch.nn.functional.huber_loss(model(batch["x"]) * reach, batch["y"], delta=reach / 2)}


@pytest.mark.slow
def test_compiled_losses_follow_a_number_that_changes(out, other):
    if not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    fit(Annealed(), out, steps=4, compile=True, log={"every": 1})
    fit(Annealed(), other, steps=4, log={"every": 1})
    assert curve(out, "train/loss") == pytest.approx(curve(other, "train/loss"), rel=1e-4)


def test_gradients_are_reduced_once_per_step_whatever_the_accumulation(out, other):
    reductions = []
    for folder, micro in ((out, 8), (other, 2)):
        Job(
            "Regression", folder, f"{FLAGS} --micro-batch-size {micro} --profile --checkpoint.every None", processes=2
        ).succeed()
        events = json.loads((folder / "logs" / "trace-0.json").read_text())["traceEvents"]
        reductions.append(sum(event.get("name") == "c10d::allreduce_" for event in events))
    # In each of the five traced steps: the gradients and DDP's map of used parameters; between them, the vote.
    assert reductions == [5 * 2 + 4] * 2


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        self.count += name in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("extra", ["", "--precision fp16 --loss-weights mse 1e-3", "--optim.clip 1 --task.batch-norm"])
def test_loop_waits_for_the_device_once_per_step(out, extra):
    counts = []
    with HostReads() as reads:
        for step in steps("Regression", out, f"{FLAGS} --log.every 100 --checkpoint.never {extra}"):
            assert not step.skipped
            counts.append(reads.count)
    assert [later - earlier for earlier, later in itertools.pairwise(counts)] == [1] * 11


def test_pinning_reaches_the_tensors_of_a_dataclass(monkeypatch):
    @dataclass
    class Batch:
        x: torch.Tensor
        more: dict

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)  # the real one needs a GPU
    batch = Batch(torch.zeros(1), {"y": [torch.ones(1)], "name": ["a"]})
    [micro] = LoadedStep([MicroBatch(0, batch, [])], {}).pinned(gpu=-1).micro_batches  # -1 selects none
    assert (micro.batch.x, micro.batch.more) == (1, {"y": [2], "name": ["a"]})


def test_large_tensor_is_copied_whole_and_apart():
    tensor = torch.randn(1025, 2049).T
    made = host_copy(tensor)
    assert made.is_contiguous()
    assert torch.equal(made, tensor)
    assert made.data_ptr() != tensor.data_ptr()
    assert host_copy(tensor, torch.preserve_format).stride() == tensor.stride()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_direct_adam_equals_torchs_bit_for_bit(kind):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(size)) for size in (5, 70)]
    theirs = copy.deepcopy(ours)
    first, second = (kind(parameters, weight_decay=0.1, fused=True) for parameters in (ours, theirs))
    were_direct = []
    for step in range(8):
        for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = None if number == 0 and step in (0, 4) else torch.randn_like(a)
        for optimizer in (first, second):
            optimizer.param_groups[0] |= {"lr": 0.1 / (1 + step), "betas": (0.9 - 0.01 * step, 0.99)}
        were_direct.append(step_directly(first))
        if not were_direct[-1]:
            first.step()
        second.step()
    assert were_direct == [False, False, True, True, False, True, True, True]
    assert not step_directly(kind(ours, fused=True, amsgrad=True))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(first.state_dict()["state"], second.state_dict()["state"], rtol=0, atol=0)


def test_pass_without_gradients_before_the_training_pass_loses_none_under_bf16(out, other):
    def losses(task, model, batch, progress):
        with torch.no_grad():
            model.head(torch.ones(16))
        return Regression.losses(task, model, batch, progress)

    fit(task_with(losses=losses), out, steps=3, precision="bf16")
    assert_close(out, fit(Regression(), other, steps=3, precision="bf16"), tolerance=0)
