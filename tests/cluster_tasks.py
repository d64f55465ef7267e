"""Tasks that go wrong as they do on a cluster. ODD says in which way the second process differs."""

import os
import signal
import time
from dataclasses import dataclass

import torch
from tasks import Growing, Masked, Measured, Net, Points, Regression, Stream, fault, rank
from torch import nn

import accel_train


def is_odd(way):
    return os.environ.get("ODD") == way and rank() == int(os.environ.get("ODD_RANK", 1))


@dataclass
class Differing(Measured):
    def __post_init__(self):
        self.dropout += 0.1 * is_odd("setting")

    def build_data(self):
        time.sleep(4 * is_odd("slow data"))
        names = ["cat", "dog"][:: -1 if is_odd("info") else 1]
        return accel_train.Data(Points(100, 5 * is_odd("samples")), Points(8, 1), info={"names": names})

    def losses(self, model, batch, progress):
        time.sleep(0.1 * is_odd("slow steps"))
        return super().losses(model, batch, progress)

    def after_step(self, model, progress):
        model.head.bias += 0.1 * (is_odd("weights") and progress.step == 6)

    def metrics(self, model, batch):
        time.sleep(4 * is_odd("slow evaluation"))
        return super().metrics(model, batch)

    def visualize(self, model, batch):
        fault("pictures")
        return super().visualize(model, batch)


@dataclass
class Grabbing(Regression):
    """Takes SIGTERM, as a library does when it is imported."""

    def build_data(self):
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
        return super().build_data()


@dataclass
class Exact(Growing):
    """With masks that leave micro-batches empty, and a layer that has no gradient at first."""

    counts = Masked.counts

    def losses(self, model, batch, progress):
        if model.training:
            fault("step", progress.step)
        return Masked.losses(self, model, batch, progress)


class Logarithm(nn.Module):
    def forward(self, x):
        return (x + 10).log()


@dataclass
class BadSample(Regression):
    """One sample is far out: the logarithm of it is NaN, or the loss is merely large."""

    value: float = -1e3

    def build_data(self):
        data = super().build_data()
        data.train.x[417, 2] = self.value
        data.train.y[417] = abs(self.value)
        return data

    def build_model(self):
        return nn.Sequential(Logarithm(), Net(self.width, self.dropout))


class SlowStream(Stream):
    def __iter__(self):
        for sample in super().__iter__():
            fault("read", sample["index"])
            time.sleep(float(os.environ.get("READ_SECONDS", 0)))
            yield sample


@dataclass
class Rereading(Regression):
    def build_data(self):
        return accel_train.Data(SlowStream(range(100)))


class ManyTensors(Points):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"parts": [torch.full((5000,), float(n)) for n in range(150)]}


@dataclass
class Fragmented(Regression):
    def build_data(self):
        return accel_train.Data(ManyTensors(16, 0))

    def losses(self, model, batch, progress):
        assert [int(part.max()) for part in batch["parts"]] == list(range(150))
        return super().losses(model, batch, progress)
