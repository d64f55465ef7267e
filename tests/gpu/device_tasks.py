"""Tasks that go wrong only on a device, unless the run takes care."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import accel_train

sys.path.append(str(Path(__file__).parents[1]))
import stand_in
from tasks import Net, Regression, fault

if "STAND_IN" in os.environ:
    stand_in.install()  # in the processes that `check` starts, too


class DrawnOnDevice:
    def __len__(self):
        return 64

    def __getitems__(self, indices):
        x = torch.randn(len(indices), 4, device="cuda")
        return {"x": x, "y": x[:, :3].sin()}


@dataclass
class Resident(Regression):
    def __post_init__(self):
        self.offset = None

    def build_data(self):
        return accel_train.Data(DrawnOnDevice())

    def before_step(self, model, progress):
        self.offset = model.head.bias * 0.1 + (0 if self.offset is None else 0.5 * self.offset)

    def losses(self, model, batch, progress):
        fault("step", progress.step)
        return {"mse": (model(batch["x"]) + (0 if self.offset is None else self.offset) - batch["y"]).square().mean()}

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Net(dropout=0.5)

    def forward(self, x):
        return self.inner(x=x)


@dataclass
class ByKeyword(Regression):
    def build_model(self):
        return Outer()


@dataclass
class Graph(Regression):
    def __post_init__(self):
        torch.set_float32_matmul_precision("high")

    def collate_samples(self, samples):
        return super().collate_samples(samples) | {"edges": torch.eye(len(samples)).to_sparse()}

    def before_step(self, model, progress):
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32


class Telling(torch.optim.SGD):
    def step(self):
        print("update", flush=True)
        super().step()


@dataclass
class Traced(Regression):
    def build_data(self):
        return accel_train.Data(super().build_data().train)

    def collate_samples(self, samples):
        print("load", flush=True)
        return super().collate_samples(samples)

    def build_optimizer(self, model):
        return Telling(model.parameters(), 0.1)


@dataclass
class Segmenting(accel_train.Task):
    """The gradient of its pooling has no deterministic form on CUDA."""

    def build_data(self):
        images = torch.randn(72, 3, 4, 4)
        return accel_train.Data(*(TensorDataset(part, part.argmax(1)) for part in images.split(64)))

    def build_model(self):
        return nn.Sequential(nn.Conv2d(3, 3, 1, padding=1), nn.AdaptiveAvgPool2d(4))

    def losses(self, model, batch, progress):
        return {"ce": nn.functional.cross_entropy(model(batch[0]), batch[1])}


@dataclass
class Careless(Regression):
    fault: str = "mix"

    def augment_batch(self, batch, progress):
        return batch["x"] + torch.ones(4) if self.fault == "mix" else batch["x"].numpy()
