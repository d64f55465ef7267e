"""A small classification task, which the examples about metrics, optimizers, schedulers and quantisation build on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import accel_train


@dataclass
class Blobs(accel_train.Task):
    width: int = 16

    def default_settings(self):
        return {"steps": 200, "batch_size": 16, "optim": {"lr": 1e-2}, "data": {"seed": 0}}

    def build_data(self):
        labels = torch.randint(3, (237,))
        points = torch.eye(4)[labels] + 0.6 * torch.randn(237, 4)
        return accel_train.Data(TensorDataset(points[:200], labels[:200]), TensorDataset(points[200:], labels[200:]))

    def build_model(self):
        return nn.Sequential(nn.Linear(4, self.width), nn.ReLU(), nn.Linear(self.width, 3))

    def losses(self, model, batch, progress):
        points, labels = batch
        return {"cross_entropy": F.cross_entropy(model(points), labels)}
