"""The work that every loop does: the same models, data and settings."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from devices import IS_TOY, wait
from torch import nn
from torch.utils.data import TensorDataset

import accel_train

LR, LOG_EVERY, WARM_UP = 1e-3, 50, 3


class Timed(nn.Module):
    """Notes when each training pass begins, so that all loops are timed alike, from outside."""

    stretch, workers, in_bf16 = 100, 0, False
    after_stretch = None
    """Gets the seconds per step of each stretch, and returns when it is this loop's turn again."""

    def __init__(self):
        super().__init__()
        self.starts = []

    def forward(self, x, y):
        self.note_step()
        return {"loss": self.loss(x, y)}

    def note_step(self):
        warm_up, stretch = (1, 1) if IS_TOY else (WARM_UP + 2 * self.workers, self.stretch)  # workers load ahead
        if Timed.after_stretch and len(self.starts) in (warm_up, warm_up + stretch):
            wait()
        self.starts.append(time.perf_counter())
        if Timed.after_stretch and len(self.starts) > warm_up + stretch:
            torch.cuda.empty_cache()
            Timed.after_stretch((self.starts[-1] - self.starts[warm_up]) / stretch)
            self.starts = []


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


class Poser(Timed):
    """Of a motion model's size, 5 million parameters, with dropout. A GPU mostly waits for its kernels' launches."""

    batch_size, steps, stretch, in_bf16 = 32, 130, 50, True

    def __init__(self):
        super().__init__()
        blocks = (nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True, norm_first=True) for _ in range(6))
        self.layers = nn.Sequential(nn.Linear(72, 256), *blocks, nn.Linear(256, 144))

    @staticmethod
    def tensors():
        return torch.randn(1024, 64, 72), torch.randn(1024, 64, 144)

    def loss(self, x, y):
        return F.mse_loss(self.layers(x).float(), y)


class CausalBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        queries, keys, values = self.to_heads(x).unflatten(2, (3, 12, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(Timed):
    """GPT-2's 124 million parameters. The library's own would wait for the device, and could not become a graph."""

    batch_size, steps, stretch, in_bf16 = 4, 130, 15, True
    words, length, width, depth = (64, 8, 24, 1) if IS_TOY else (50304, 1024, 768, 12)

    def __init__(self):
        super().__init__()
        self.embed, self.places = (
            nn.Embedding(self.words, self.width),
            nn.Parameter(torch.zeros(self.length, self.width)),
        )
        self.blocks = nn.Sequential(*(CausalBlock(self.width) for _ in range(self.depth)), nn.LayerNorm(self.width))
        nn.init.normal_(self.embed.weight, std=0.02)

    @classmethod
    def tensors(cls):
        return torch.randint(cls.words, (2, 1024, cls.length)).unbind()

    def loss(self, x, y):
        logits = F.linear(self.blocks(self.embed(x) + self.places), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())


class ResNet50(Timed):
    batch_size, steps, stretch, in_bf16, workers = 4 if IS_TOY else 64, 130, 15, True, 0 if IS_TOY else 4

    def __init__(self):
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]} if IS_TOY else {}
        self.net = ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes))
        self.net.to(memory_format=torch.channels_last)

    @staticmethod
    def tensors():
        side = 16 if IS_TOY else 224
        return torch.randn(1, 3, side, side).expand(2**15, -1, -1, -1), torch.randint(1000, (2**15,))

    def loss(self, x, y):
        return F.cross_entropy(self.net(x.contiguous(memory_format=torch.channels_last)).logits, y)


WORKS = {"mlp": Mlp, "mlp-tensors": Mlp, "transformer": Transformer, "poser": Poser, "gpt2": Gpt2, "resnet": ResNet50}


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
            "workers": work.workers,
            "precision": "bf16" if work.in_bf16 else "no",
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
