"""A GAN: the terms alternate by step, and the player that rests gets no gradient, so it does not move."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import accel_train


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


@dataclass
class Ring(accel_train.Task):
    radius: float = 2.0
    """Of the circle that the real points lie on."""

    def default_settings(self):
        optim = {"name": "adam", "lr": 2e-3, "options": {"betas": [0.5, 0.99]}, "groups": {"critic": {"lr_scale": 2}}}
        return {"steps": 2000, "batch_size": 128, "optim": optim, "ema_decay": 0.99}

    def build_data(self):
        points = self.radius * F.normalize(torch.randn(5000, 2), dim=1)
        return accel_train.Data(train=points[:4500], val=points[4500:])

    def build_model(self):
        return nn.ModuleDict({"generator": mlp(4, 2), "critic": mlp(2, 1)})

    def generate(self, model, real):
        return model.generator(torch.randn(len(real), 4, device=real.device))

    def losses(self, model, real, progress):
        fake = self.generate(model, real)
        if progress.step % 2 == 0:
            return {"critic": (F.softplus(-model.critic(real)) + F.softplus(model.critic(fake.detach()))).mean()}
        # The gradient passes through the critic, and not into it.
        resting = {name: parameter.detach() for name, parameter in model.critic.named_parameters()}
        return {"generator": F.softplus(-functional_call(model.critic, resting, fake)).mean()}

    def metrics(self, model, real):
        return {"radius_error": (self.generate(model, real).norm(dim=1) - self.radius).abs()}
