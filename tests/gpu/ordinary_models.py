"""Ordinary models whose GPU kernels have habits of their own. On the stand-in they are tiny."""

import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from tasks import fault
from torch import nn
from torch.utils.data import TensorDataset

import accel_train

IS_TOY = "STAND_IN" in os.environ


@dataclass
class Ordinary(accel_train.Task):
    def default_settings(self):
        return {"batch_size": 16, "optim": {"name": "sgd", "lr": 0.02}}

    def build_data(self):
        tensors = self.tensors(64 + 11)
        return accel_train.Data(*(TensorDataset(*(t[rows] for t in tensors)) for rows in (slice(64), slice(64, None))))

    def losses(self, model, batch, progress):
        if model.training:
            fault("step", progress.step)
        return {"loss": self.loss(model, *batch)}


@dataclass
class ResNet(Ordinary):
    """cuDNN's convolutions and batch norm."""

    def tensors(self, count):
        side = 16 if IS_TOY else 64
        return torch.randn(count, 3, side, side), torch.randint(10, (count,))

    def build_model(self):
        from transformers import ResNetConfig, ResNetForImageClassification

        widths = [4] if IS_TOY else [64, 128, 256, 512]
        sizes = {"embedding_size": widths[0], "hidden_sizes": widths, "depths": [1 if IS_TOY else 2] * len(widths)}
        return ResNetForImageClassification(ResNetConfig(layer_type="basic", num_labels=10, **sizes))

    def loss(self, model, images, labels):
        return F.cross_entropy(model(images).logits, labels)


@dataclass
class Lstm(Ordinary):
    """cuDNN keeps a generator of its own for the dropout, and all weights in one buffer."""

    def tensors(self, count):
        frames = 3 if IS_TOY else 60
        return torch.randn(count, frames, 12), torch.randn(count, frames, 8)

    def build_model(self):
        return nn.ModuleDict({"lstm": nn.LSTM(12, 32, 2, batch_first=True, dropout=0.3), "head": nn.Linear(32, 8)})

    def loss(self, model, sensors, poses):
        return F.mse_loss(model.head(model.lstm(sensors)[0]), poses)


@dataclass
class Llama(Ordinary):
    """Fused attention, which draws its dropout inside the kernel."""

    def tensors(self, count):
        return (torch.randint(200, (count, 6 if IS_TOY else 512)),)

    def build_model(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        width = 16 if IS_TOY else 256
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 1 if IS_TOY else 2}
        options = {"vocab_size": 200, "num_attention_heads": 4, "attention_dropout": 0.1, "use_cache": False}
        return LlamaForCausalLM(LlamaConfig(**options, **sizes))

    def loss(self, model, tokens):
        return model(input_ids=tokens, labels=tokens).loss
