"""Small tasks for the tests. Faults come from the environment, so that the command itself stays the same."""

import os
import random
import signal
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

import accel_train


def rank():
    return int(os.environ.get("RANK", 0))


def fault(place, number=0):
    """FAULT="place number action [rank]" strikes when that process comes to that place."""
    words = os.environ.get("FAULT", "").split()
    if not words or words[0] != place or int(words[1]) != number or (len(words) > 3 and int(words[3]) != rank()):
        return
    action = words[2]
    if action == "raise":
        raise ZeroDivisionError("the planted fault")
    if action == "oom":
        torch.empty(2**50)
    if action == "hang":
        Path(os.environ["MARKS"], "hanging").touch()
        time.sleep(600)
    os.kill(os.getpid(), getattr(signal, action))


def make_points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    y = torch.stack([x[:, 0] * x[:, 1], x[:, 2] - x[:, 3], x[:, 0].sin()], 1)
    mask = torch.rand(count, 3, generator=generator) < torch.rand(count, 1, generator=generator) - 0.2
    return x, y, mask


class Points:
    def __init__(self, count, seed, noise=0.0):
        self.x, self.y, self.mask = make_points(count, seed)
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        fault("sample", index)
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (torch.randn(4) + random.random() - np.random.rand())
        return {"x": x, "y": self.y[index], "mask": self.mask[index], "index": index, "name": f"point {index}"}


class Net(nn.Module):
    def __init__(self, width=16, dropout=0.0, batch_norm=False):
        super().__init__()
        norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, width, bias=not batch_norm), norm, nn.Tanh(), nn.Dropout(dropout))
        self.blocks = nn.ModuleList([nn.Linear(width, width)])
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden + self.blocks[0](hidden).tanh())


@dataclass
class Regression(accel_train.Task):
    width: int = 16
    """Hidden units."""
    dropout: float = 0.0
    noise: float = 0.0
    batch_norm: bool = False
    train_size: int = 100
    val_size: int = 37
    test_size: int = 0

    def build_data(self):
        fault("data")
        if marks := os.environ.get("MARKS"):
            world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
            Path(marks, f"process-{rank()}").write_text(f"{os.getpid()} {world} {torch.get_num_threads()}")
        test = Points(self.test_size, 2) if self.test_size else None
        return accel_train.Data(Points(self.train_size, 0, self.noise), Points(self.val_size, 1), test)

    def build_model(self):
        return Net(self.width, self.dropout, self.batch_norm)

    def losses(self, model, batch, progress):
        if model.training:
            fault("step", progress.step)
            time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
        return {"mse": (model(batch["x"]) - batch["y"]).square().mean()}


@dataclass
class Measured(Regression):
    def metrics(self, model, batch):
        for index in batch["index"].tolist():
            fault("metrics", index)
        time.sleep(float(os.environ.get("EVAL_SECONDS", 0)))
        return {"mse": (model(batch["x"]) - batch["y"]).square().mean(1), "index": batch["index"]}

    def visualize(self, model, batch):
        return {"prediction": accel_train.Image(model(batch["x"]).sigmoid())}

    def predict_outputs(self, model, batch):
        return {"y": model(batch["x"])}

    def export_files(self, model, folder):
        (folder / "bias.txt").write_text(str(model.state_dict()["head.bias"].tolist()))
        fault("export")


@dataclass
class Premade(Measured):
    def __post_init__(self):
        self.model = Net()

    def build_model(self):
        return self.model


@dataclass
class Masked(Regression):
    """Many samples have no valid value at all, so that small micro-batches are often empty."""

    def counts(self, batch):
        return {"mse": batch["mask"].sum()}

    def losses(self, model, batch, progress):
        error = (model(batch["x"]) - batch["y"]).square()
        return {"mse": (error * batch["mask"]).sum() / batch["mask"].sum()}


class Grid(Net):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.grid = nn.Parameter(torch.zeros(2, 3))
        self.late = nn.Linear(4, 3)
        self.register_buffer("is_late_on", torch.tensor(False))

    def forward(self, x):
        cell = (x[:, 0].sigmoid() * len(self.grid)).long().clamp(max=len(self.grid) - 1)
        return super().forward(x) + self.grid.index_select(0, cell) + (self.late(x) if self.is_late_on else 0)


@dataclass
class Growing(Measured):
    """Replaces a parameter, resizes it in place, and leaves a layer without gradients for a while."""

    def build_model(self):
        return Grid(self.width, self.dropout, self.batch_norm)

    def before_step(self, model, progress):
        finer = model.grid.repeat_interleave(2, 0)
        if progress.step == 3:
            model.grid = nn.Parameter(finer + 0.01 * torch.randn_like(finer))
        if progress.step == 8:
            model.grid.data = finer
        model.is_late_on.fill_(progress.step >= 5)


@dataclass
class Poisoned(Regression):
    """The loss, or only its gradient, is not finite at some steps."""

    bad_steps: tuple[int, ...] = (3,)
    kind: str = "input"
    bad_rank: int = 0

    def losses(self, model, batch, progress):
        is_bad = model.training and progress.step in self.bad_steps and rank() == self.bad_rank
        prediction = model(batch["x"] * float("nan") if is_bad and self.kind == "input" else batch["x"])
        mse = (prediction - batch["y"]).square().mean()
        if is_bad and self.kind == "value":
            mse = mse + float("inf")
        if is_bad and self.kind == "gradient":
            mse = mse + (prediction.sum() * 0).sqrt()
        return {"mse": mse}


@dataclass
class TwoTerms(Measured):
    def losses(self, model, batch, progress):
        size = model(batch["x"]).abs().mean()
        return super().losses(model, batch, progress) | {"size": size}


@dataclass
class Everything(Growing, TwoTerms):
    """With state of its own, a frozen helper, a mixture, sample weights and augmentation on the device."""

    def __post_init__(self):
        self.calls = 0

    def build_data(self):
        data = super().build_data()
        train = {"near": data.train, "far": Redrawn(30)}
        weights = {"near": torch.arange(self.train_size) % 3}
        return accel_train.Data(train, {"a": data.val, "b": Points(5, 7)}, data.test, weights)

    def build_helpers(self):
        return {"teacher": nn.Linear(4, 3)}

    def augment_batch(self, batch, progress):
        return batch | {"x": batch["x"] + 0.01 * torch.randn_like(batch["x"])}

    def losses(self, model, batch, progress):
        self.calls += model.training
        taught = (model(batch["x"]) - self.helper_models["teacher"](batch["x"])).square().mean()
        return super().losses(model, batch, progress) | {"taught": taught / (1 + self.calls)}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Redrawn(Points):
    def __init__(self, count):
        super().__init__(count, 3)

    def set_epoch(self, epoch):
        self.x.copy_(torch.randn(len(self.x), 4))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, indices, noise=0.0):
        self.indices, self.noise = indices, noise

    def __iter__(self):
        points = Points(100, 0, self.noise)
        return (points[index] for index in self.indices)


class ShardedStream(Stream):
    def shard(self, num_shards, index):
        return Stream(self.indices[index::num_shards][: 5 + 7 * index], self.noise)  # of uneven lengths


@dataclass
class Streamed(Measured):
    sharded: bool = False

    def build_data(self):
        super().build_data()
        train = (ShardedStream if self.sharded else Stream)(range(self.train_size), self.noise)
        return accel_train.Data(train, Stream(range(self.val_size)))


@dataclass
class Waiting(Regression):
    """Has torch warn of each wait for the GPU, for five steps."""

    def before_step(self, model, progress):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn" if 3 <= progress.step < 8 else "default")


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter += 0.01 * torch.randn_like(parameter)


@dataclass
class Langevin(Regression):
    def build_optimizer(self, model):
        return Noisy(model.parameters(), 0.1)


class Coupled(Net):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.temperature = nn.Parameter(torch.ones(1))


def contrastive(model, found, wanted):
    return nn.functional.cross_entropy(
        model.temperature * found @ wanted.T, torch.arange(len(found), device=found.device)
    )


@dataclass
class Contrastive(Regression):
    """Its batch loss depends on the order of the whole batch, and it has a masked term beside it."""

    budget: int = 0

    def build_data(self):
        data = super().build_data()
        return accel_train.Data(data.train, data.val, batch_sampler=Uneven(self.budget) if self.budget else None)

    def build_model(self):
        return Coupled(self.width, self.dropout, self.batch_norm)

    counts, losses = Masked.counts, Masked.losses

    def embed(self, model, batch, progress):
        return {"found": model(batch["x"]), "wanted": batch["y"], "index": batch["index"]}

    def batch_losses(self, model, embeddings, progress):
        assert embeddings["index"].dtype == torch.int64
        found = embeddings["found"]
        return {"nce": contrastive(model, found, embeddings["wanted"]), "smooth": found.diff(dim=0).square().mean()}


class Uneven:
    """Batches of random sizes from the global generators, and so epochs of unequal lengths."""

    def __init__(self, most):
        self.most = most

    def __iter__(self):
        waiting = torch.randperm(100).tolist()
        while waiting:
            size = random.randint(2, self.most)
            yield waiting[:size]
            waiting = waiting[size:]


@dataclass
class Sampled(Measured):
    def build_data(self):
        data = super().build_data()
        return accel_train.Data(data.train, data.val, batch_sampler=Uneven(30))


@dataclass
class Gathering(Regression):
    """Calls collectives itself, in each method that evaluation calls."""

    def total(self, value):
        value = torch.as_tensor(value).detach().clone()
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(value)
        return value

    def losses(self, model, batch, progress):
        return super().losses(model, batch, progress) | {"gathered": self.total(len(batch["x"])).float()}

    def model_metrics(self, model):
        return {"one": self.total(1)}

    def visualize(self, model, batch):
        return {"count": accel_train.Text(str(self.total(len(batch["x"])).item()))}

    def export_files(self, model, folder):
        self.total(1)


@dataclass
class Tallying(Gathering):
    """Sums over processes in `summarize`, as metric libraries do: from its values, or from what `metrics` kept."""

    keeps: str = ""

    def __post_init__(self):
        self.seen = 0

    def metrics(self, model, batch):
        self.seen += len(batch["x"]) if self.keeps == "attribute" else 0
        OUT_OF_SIGHT.extend(batch["index"].tolist() if self.keeps == "global" else ())
        return {"index": batch["index"]}

    def summarize(self, values):
        return {"samples": self.total(self.seen or len(OUT_OF_SIGHT) or len(values["index"]))}


OUT_OF_SIGHT = []


def task_with(base=Regression, **methods):
    """A task with these methods in place of its own."""
    return type(base.__name__, (base,), methods)()


@dataclass
class Centring(Regression):
    """Updates a buffer in every forward pass, in evaluation too."""

    def build_model(self):
        model = Net()
        model.register_buffer("centre", torch.zeros(3))
        return model

    def losses(self, model, batch, progress):
        model.centre.lerp_(batch["y"].mean(0), 0.1)
        return {"mse": (model(batch["x"]) + model.centre - batch["y"]).square().mean()}


@dataclass
class Scheduled(Sampled):
    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps)
