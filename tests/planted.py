"""Tasks for `accel-train check`: each has one planted fault, or none."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from tasks import Masked, Net, Points, Regression
from torch import nn
from torch.utils.data import Subset

import accel_train


@dataclass
class HiddenCounter(Regression):
    def before_step(self, model, progress):
        self.calls = getattr(self, "calls", 0) + 1

    def losses(self, model, batch, progress):
        return {"mse": (model(batch["x"]) - batch["y"] * getattr(self, "calls", 1) / 10).square().mean()}


class Jittered(Points):
    def __init__(self, count, seed, generator):
        super().__init__(count, seed)
        self.generator = generator

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + 0.1 * self.generator.random()}


@dataclass
class PrivateGenerator(Regression):
    def build_data(self):
        return accel_train.Data(Jittered(100, 0, np.random.default_rng(0)), Points(37, 1))


@dataclass
class Unseeded(Regression):
    def build_data(self):
        return accel_train.Data(Jittered(100, 0, random.Random()), Points(37, 1))


@dataclass
class NoCounts(Regression):
    """With dropout and noise, which must not hide the fault."""

    dropout: float = 0.2

    def losses(self, model, batch, progress):
        error = (model(batch["x"] + 0.1 * torch.randn_like(batch["x"])) - batch["y"]).square()
        return {"mse": (error * batch["mask"]).sum() / batch["mask"].sum().clamp(min=1)}


@dataclass
class WrongCounts(Masked):
    def counts(self, batch):
        return {"mse": batch["mask"].any(1).sum()}


@dataclass
class Summed(Regression):
    def losses(self, model, batch, progress):
        return {"mse": (model(batch["x"]) - batch["y"]).square().sum()}


@dataclass
class BatchNorm(Regression):
    batch_norm: bool = True


@dataclass
class LooksAtRank(Regression):
    def losses(self, model, batch, progress):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        return {"mse": (model(batch["x"]) - batch["y"] - rank).square().mean()}


@dataclass
class IdleLayer(Regression):
    def build_model(self):
        model = Net()
        model.spare = nn.Linear(2, 2)
        return model


@dataclass
class Diverges(Regression):
    def default_settings(self):
        return {"optim": {"name": "sgd", "lr": 3.0}}


@dataclass
class NoisyValidation(Regression):
    def build_data(self):
        return accel_train.Data(Points(100, 0), Jittered(37, 1, random.Random(0)))


@dataclass
class CopiedSamples(Regression):
    def build_data(self):
        val = Points(37, 1)
        train = Points(100, 0)
        for name in ("x", "y", "mask"):
            getattr(val, name)[30:33] = getattr(train, name)[50:53]
        return accel_train.Data(train, val)


@dataclass
class OverlappingSubsets(Regression):
    def build_data(self):
        points = Points(100, 0, noise=0.1)
        return accel_train.Data(Subset(points, range(80)), Subset(points, range(70, 100)))


class Projected(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(4, 4), persistent=False)

    def forward(self, x):
        return super().forward(x @ self.projection)


@dataclass
class UnsavedProjection(Regression):
    def build_model(self):
        return Projected()


@dataclass
class Raises(Regression):
    def losses(self, model, batch, progress):
        return {"mse": model(batch["missing"])}


class OnTheFly:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        x = torch.randn(4)
        return {"x": x, "y": x[:3].sin()}


@dataclass
class SoundDiffusion(Regression):
    """Random in every way, with a regulariser, a logged term, data made on the fly and a frozen batch norm."""

    dropout: float = 0.3
    batch_norm: bool = True

    def default_settings(self):
        return {"loss_weights": {"worst": 0}, "freeze": ["body.1"]}

    def build_data(self):
        return accel_train.Data(OnTheFly(), OnTheFly())

    def losses(self, model, batch, progress):
        time = torch.randint(1, 10, (len(batch["x"]), 1)) / 10 * random.uniform(0.9, 1)
        noisy = batch["x"] + time * torch.empty_like(batch["x"]).normal_() + torch.rand(len(time), 1)
        error = (model(noisy) - batch["y"]).square()
        return {"mse": error.mean(), "decay": model.head.weight.square().sum() / 100, "worst": error.max()}
