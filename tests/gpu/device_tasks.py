"""Tasks that go wrong only on a device, unless the run takes care."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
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
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32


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


class Batch(dict):
    scale = 1.0


class Skipping(nn.Linear):
    def forward(self, x, skips, lengths):
        assert lengths.is_cpu
        skips.append(x := super().forward(x))
        return x.tanh()


class WithSkips(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Skipping(4, 4) for _ in range(2))

    def forward(self, x, lengths):
        skips = []
        for block in self.blocks:
            x = block(x, skips, lengths=lengths)
        return (x + sum(skips))[:, :3], len(skips)


@dataclass
class OwnArguments(Regression):
    """Its batch has an attribute, and a tensor on the host. Its blocks append to a list."""

    def default_settings(self):
        return {"loss_weights": {"skips": 0}}

    def build_model(self):
        return WithSkips()

    def augment_batch(self, batch, progress):
        batch = Batch(batch, index=batch["index"].cpu())
        batch.scale = 0.5
        return batch

    def losses(self, model, batch, progress):
        found, skips = model(batch["x"], batch["index"] if model.training else batch["index"].cpu())
        return {"mse": getattr(batch, "scale", 1) * (found - batch["y"]).square().mean(), "skips": skips}


class NormWithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


@dataclass
class Normalising(Regression):
    is_plain: bool = False

    def build_model(self):
        norm = nn.BatchNorm1d(4) if self.is_plain else NormWithActivation(4)
        norm.register_forward_hook(lambda module, inputs, output: output.relu())
        return nn.Sequential(norm, nn.Linear(4, 3))

    def before_step(self, model, progress):
        least = model[0].eval()(-torch.ones(2, 4, device="cuda")).min().item()
        print(f"{type(model[0]).__name__} gives at least {least:.0f}", flush=True)
        torch.distributed.barrier()
        os._exit(0)  # the stand-in has no kernels for the statistics


@dataclass
class Sampling(Regression):
    where: str = "gradient"

    def losses(self, model, batch, progress):
        features = model(batch["x"])[None, None]
        if self.where == "forward":
            torch.histc(features.detach())
        sampled = F.grid_sample(features, batch["x"][None, None, :, :2].tanh(), align_corners=False)
        return {"mse": sampled.square().mean()}


@dataclass
class Careless(Regression):
    fault: str = "mix"

    def augment_batch(self, batch, progress):
        return batch["x"] + torch.ones(4) if self.fault == "mix" else batch["x"].numpy()
