"""plain_script.py as a task: the data, the model and the loss stay, and the rest becomes settings."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset

import accel_train


@dataclass
class Sine(accel_train.Task):
    def default_settings(self):
        optim = {"name": "sgd", "lr": 0.05, "options": {"momentum": 0.9}, "schedule": "cosine", "clip": 1.0}
        return {"epochs": 200, "batch_size": 256, "optim": optim}

    def build_data(self):
        x = torch.linspace(-3, 3, 256)[:, None]
        return accel_train.Data(train=TensorDataset(x, x.sin()))

    def build_model(self):
        return nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def losses(self, model, batch, progress):
        inputs, targets = batch
        return {"mse": nn.functional.mse_loss(model(inputs), targets)}
