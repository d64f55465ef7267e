"""LBFGS on a physics-informed network: u'' = -u with u(0) = 0 and u'(0) = 1. The loop gives it its closure."""

from dataclasses import dataclass

import torch
from torch import nn

import accel_train


def with_derivatives(model, times):
    times = times.detach().requires_grad_()
    value = model(times)
    [slope] = torch.autograd.grad(value.sum(), times, create_graph=True)
    [curvature] = torch.autograd.grad(slope.sum(), times, create_graph=True)
    return value, slope, curvature


@dataclass
class Oscillator(accel_train.Task):
    def default_settings(self):
        # LBFGS wants the same batch in every step: the whole set, in as many micro-batches as memory asks for.
        optim = {"name": "lbfgs", "options": {"max_iter": 4, "line_search_fn": "strong_wolfe"}}
        return {"steps": 60, "batch_size": 32, "optim": optim}

    def build_data(self):
        times = torch.linspace(0, 3, 64, dtype=torch.float64)[:, None]
        return accel_train.Data(train=times[::2], val=times[1::2])

    def build_model(self):
        return nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)).double()

    def losses(self, model, times, progress):
        value, _, curvature = with_derivatives(model, times)
        start, slope, _ = with_derivatives(model, times.new_zeros(1, 1))
        return {"equation": (curvature + value).square().mean(), "start": (start**2 + (slope - 1) ** 2).mean()}

    def metrics(self, model, times):
        return {"error": (model(times) - times.sin()).abs()[:, 0]}
