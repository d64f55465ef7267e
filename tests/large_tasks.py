"""Tasks for sharding: built on the meta device, and evaluated in ways that differ from process to process."""

import os
from dataclasses import dataclass

import torch
from tasks import Measured, rank
from torch import nn

import accel_train


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(width))
        self.register_buffer("places", torch.arange(width), persistent=False)

    def reset_parameters(self):
        nn.init.normal_(self.factor, 1, 0.1)
        self.places.copy_(torch.arange(len(self.places)))

    def forward(self, x):
        return x * self.factor + self.places / 100


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(width), Scale(width)
        self.inner = nn.ModuleList([nn.Linear(width, width)])

    def forward(self, x):
        return x + self.scale(self.inner[0](self.norm(x))).tanh()


class Deep(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.again, self.head = nn.Linear(4, width), nn.Linear(4, width), nn.Linear(width, 3)
        self.again.weight = self.first.weight
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x, depth=3):
        x = self.first(x) * self.again(x).cos()
        for block in self.blocks[:depth]:
            x = block(x)
        return self.head(x)


@dataclass
class OnMeta(Measured):
    width: int = 7  # which no number of processes divides

    def build_model(self):
        with torch.device("meta"):
            return Deep(self.width)


@dataclass
class Uneven(OnMeta):
    """Each evaluation batch calls other blocks, and the rest of evaluation looks into them."""

    takes_derivatives: bool = False

    def metrics(self, model, batch):
        x = batch["x"].requires_grad_(self.takes_derivatives)
        found = model(x, depth=int(batch["index"][0]) % 4).float()
        values = {"mse": (found - batch["y"]).square().mean(1)}
        if self.takes_derivatives:
            found.sum().backward()  # which must leave the parameters' gradients alone
            return values | {"slope": x.grad.norm(dim=1)}
        whole = sum(not hasattr(block.scale.factor, "to_local") for block in model.blocks)
        assert whole == (0 if "WORLD_SIZE" in os.environ else 3)
        return values

    def model_metrics(self, model):
        state = model.state_dict()
        size = sum(parameter.norm() for parameter in model.parameters())
        return {
            "size": size,
            "corner": state["blocks.2.inner.0.weight"][-1, -1],
            "out": model(state["first.weight"]).sum(),
        }


@dataclass
class LoadedOnFirst(Measured):
    def build_model(self):
        with torch.device("meta" if rank() else "cpu"):
            return Deep(self.width)


@dataclass
class Limited(Measured):
    """Runs out of memory above ROOM samples, and the second process above half as many."""

    def __post_init__(self):
        self.calls = 0

    def losses(self, model, batch, progress):
        terms = super().losses(model, batch, progress)
        if len(batch["x"]) > int(os.environ["ROOM"]) // (1 + rank()):
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.calls += 1
        return {"mse": terms["mse"] * (1 + 1 / self.calls)}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@dataclass
class Watched(accel_train.Task):
    """Logs how many whole matrices the backward pass holds on to."""

    def build_data(self):
        return accel_train.Data(torch.randn(64, 4))

    def build_model(self):
        model = Deep(8)
        model.blocks[0].norm = nn.BatchNorm1d(8)
        model.blocks[1].requires_grad_(False)
        return model

    def before_step(self, model, progress):
        model.blocks[1].requires_grad_(progress.step > 0)

    def losses(self, model, batch, progress):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = model(batch).square().mean()
        whole = sum(tensor.shape == (8, 8) and tensor.untyped_storage().nbytes() > 0 for tensor in saved)
        return {"size": loss, "whole": float(whole)}
