"""What a step costs the host, in counts that do not depend on the machine."""

import gc
import runpy
import sys
import weakref
from dataclasses import dataclass

import pytest
import torch
from launching import ROOT
from torch import nn
from torch.overrides import TorchFunctionMode

import accel_train


class Samples:
    def __init__(self):
        self.x, self.y = torch.randn(640, 4), torch.randn(640, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": self.y[index]}


@dataclass
class Mlp(accel_train.Task):
    blocks: int = 3

    def build_data(self):
        return accel_train.Data(Samples())

    def build_model(self):
        model = nn.Sequential(*(layer for _ in range(self.blocks) for layer in (nn.Linear(4, 4), nn.ReLU())))
        self.weight = weakref.ref(model[0].weight)
        return model

    def losses(self, model, batch, progress):
        return {"mse": nn.functional.mse_loss(model(batch["x"]), batch["y"])}


@dataclass
class Hooked(Mlp):
    def before_step(self, model, progress):
        pass

    def after_step(self, model, progress):
        pass


def calls_in(action):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    action()
    sys.setprofile(None)
    return events.count("call")


def calls_in_a_step(task, out, loop=None, **settings):
    """All, and those of the model's forward pass."""
    steps = accel_train.run(task, accel_train.configure(task, out=out, steps=100, **settings), loop)
    for step in steps:
        if step.step == 24:
            break
    counts = calls_in(lambda: next(steps)), calls_in(lambda: step.model(torch.zeros(1, 4)))
    steps.close()
    return counts


@pytest.mark.parametrize("is_copy", [False, True])
def test_step_of_a_small_model_makes_under_400_python_calls(out, is_copy):
    loop = runpy.run_path(ROOT / "accel_train" / "loop.py")["train"] if is_copy else None
    assert calls_in_a_step(Mlp(), out, loop)[0] < 400


@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize(("cls", "settings"), [(Mlp, {}), (Hooked, {"optim.schedule": "cosine"})])
def test_deep_model_adds_only_its_own_calls(out, other, is_copy, cls, settings):
    loop = runpy.run_path(ROOT / "accel_train" / "loop.py")["train"] if is_copy else None
    small, of_small = calls_in_a_step(cls(), out, loop, **settings)
    deep, of_deep = calls_in_a_step(cls(blocks=100), other, loop, **settings)
    assert deep - of_deep <= small - of_small


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16", "ema_decay": 0.9, "checkpoint.every": 2}])
def test_finished_run_frees_its_model_without_a_collection(out, other, without_collector, settings):
    accel_train.fit(Mlp(), out=other, steps=5, **settings)  # imports leave cycles of their own
    accel_train.fit(task := Mlp(), out=out, steps=5, **settings)
    assert task.weight() is None


@dataclass
class Growing(Mlp):
    def before_step(self, model, progress):
        if progress.step == 2:
            model[0].weight = accel_train.with_rows(model[0].weight)


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_replaced_parameter_is_freed_without_a_collection(out, without_collector, precision):
    task = Growing()
    config = accel_train.configure(task, out=out, steps=6, precision=precision)
    is_alive = [task.weight() is not None for _ in accel_train.run(task, config)]
    assert is_alive[1]
    assert not is_alive[4]


class Counting(TorchFunctionMode):
    def __init__(self, *names):
        super().__init__()
        self.names, self.tensors = names, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self.names:
            self.tensors.append(args[0])
        return function(*args, **(kwargs or {}))


class Descent(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data -= group["lr"] * parameter.grad


@dataclass
class OwnOptimizer(Mlp):
    def build_optimizer(self, model):
        self.rate = torch.tensor(0.01)
        return Descent(model.parameters(), {"lr": self.rate})


def test_own_optimizer_costs_no_copy_of_the_batch_and_no_read_of_its_rate(out):
    task = OwnOptimizer()
    steps = accel_train.run(task, accel_train.configure(task, out=out, steps=9, optim={"schedule": "linear"}))
    next(steps)
    with Counting("item", "tolist", "__float__") as reads, Counting("clone") as copies:
        next(steps), next(steps)
    assert float(task.rate) == pytest.approx(0.01 * 7 / 9)
    steps.close()
    assert not [tensor for tensor in reads.tensors if tensor is task.rate]
    assert not [tensor for tensor in copies.tensors if tensor.ndim]
