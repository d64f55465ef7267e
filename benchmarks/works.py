"""The work that every loop does: the same models, data and settings."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import accel_train

LR, LOG_EVERY, WARM_UP = 1e-3, 50, 3


class Timed(nn.Module):
    """Notes when each training pass begins, so that all loops are timed alike, from outside."""

    stretch = 100
    after_stretch = None
    """Gets the seconds per step of each stretch, and returns when it is this loop's turn again."""

    def __init__(self):
        super().__init__()
        self.starts = []

    def forward(self, x, y):
        self.starts.append(time.perf_counter())
        if Timed.after_stretch and len(self.starts) > WARM_UP + self.stretch:
            Timed.after_stretch((self.starts[-1] - self.starts[WARM_UP]) / self.stretch)
            self.starts = []
        return {"loss": self.loss(x, y)}


class Mlp(Timed):
    batch_size, steps = 32, 1000

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    @staticmethod
    def tensors():
        return torch.randn(8192, 32), torch.randn(8192, 1)

    def loss(self, x, y):
        return F.mse_loss(self.layers(x), y)


class Transformer(Timed):
    batch_size, steps, stretch = 16, 130, 25

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 96), nn.Linear(96, 256)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(96, 4, 384, 0.0, batch_first=True) for _ in range(2)))

    @staticmethod
    def tensors():
        return torch.randint(256, (8192, 48)), torch.randint(256, (8192, 48))

    def loss(self, x, y):
        return F.cross_entropy(self.head(self.blocks(self.embed(x))).flatten(0, 1), y.flatten())


WORKS = {"mlp": Mlp, "mlp-tensors": Mlp, "transformer": Transformer}


class Samples:
    """An ordinary dataset, which gives a dict per sample."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": self.y[index]}


def dataset_of(name):
    return (TensorDataset if name.endswith("-tensors") else Samples)(*WORKS[name].tensors())


def pair(batch):
    return (batch["x"], batch["y"]) if isinstance(batch, dict) else batch


class Endless:
    def __init__(self, length):
        self.length, self.data = length, TensorDataset(*Mlp.tensors())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.data[index % len(self.data)]


@dataclass
class Work(accel_train.Task):
    name: str = "mlp"
    samples: int | None = None
    """Pretend that the MLP's data has this many."""
    ballast: int = 0
    """Parameters to add, for the sake of their size."""

    def default_settings(self):
        work = WORKS[self.name]
        log = {"every": LOG_EVERY, "level": "warning"}
        return {
            "steps": work.steps,
            "batch_size": work.batch_size,
            "optim.lr": LR,
            "log": log,
            "checkpoint.every": None,
        }

    def build_data(self):
        return accel_train.Data(Endless(self.samples) if self.samples else dataset_of(self.name))

    def build_model(self):
        model = WORKS[self.name]()
        if self.ballast:
            model.ballast = nn.ParameterList(torch.randn(self.ballast // 20) for _ in range(20))
        return model

    def losses(self, model, batch, progress):
        if os.environ.get("LEAVE_AT_FIRST_STEP"):
            leave()
        loss = model(*pair(batch))["loss"]
        return {"loss": loss + sum(part[0] for part in model.ballast) if self.ballast else loss}


def leave():
    print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0], flush=True)
    os._exit(0)
