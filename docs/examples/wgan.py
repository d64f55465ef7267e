"""A WGAN with a gradient penalty and several critic steps. The player that rests is frozen, so no loss trains both."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import accel_train


def mlp(inputs, outputs, bias=True):
    return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, outputs, bias))


@dataclass
class Wasserstein(accel_train.Task):
    critic_steps: int = 3
    """For each step of the generator."""

    def default_settings(self):
        return {"steps": 2000, "batch_size": 64, "loss_weights": {"penalty": 10}}

    def build_data(self):
        points = 2 * F.normalize(torch.randn(2200, 2))
        return accel_train.Data(train=points[:2000], val=points[2000:])

    def build_model(self):
        return nn.ModuleDict({"generator": mlp(4, 2), "critic": mlp(2, 1, bias=False)})  # a last bias would cancel

    def build_optimizer(self, model):
        return [torch.optim.Adam(player.parameters(), lr=2e-3, betas=(0.5, 0.9)) for player in model.values()]

    def is_critics_turn(self, progress):
        return progress.step % (self.critic_steps + 1) < self.critic_steps

    def before_step(self, model, progress):
        model.critic.requires_grad_(self.is_critics_turn(progress))
        model.generator.requires_grad_(not self.is_critics_turn(progress))

    def generate(self, model, real):
        return model.generator(torch.randn(len(real), 4, device=real.device))

    def losses(self, model, real, progress):
        fake = self.generate(model, real)
        if not self.is_critics_turn(progress):
            return {"generator": -model.critic(fake).mean()}
        between = torch.lerp(real, fake.to(real), torch.rand(len(real), 1, device=real.device)).requires_grad_()
        [slope] = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
        critic = model.critic(fake).mean() - model.critic(real).mean()
        return {"critic": critic, "penalty": (slope.norm(dim=1) - 1).square().mean()}

    def metrics(self, model, real):
        return {"radius_error": (self.generate(model, real).norm(dim=1) - 2).abs()}
