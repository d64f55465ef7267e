"""Tasks whose model grows by rows, and one that a viewer can look at."""

from dataclasses import dataclass

import torch
from tasks import Regression, fault
from torch import nn

import accel_train
from accel_train import Statistic, with_rows


class Bumps(nn.Module):
    def __init__(self):
        super().__init__()
        self.centers, self.heights = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 3))
        self.pull, self.samples = Statistic(4), Statistic()

    def forward(self, x):
        closeness = (-(x[:, None] - self.centers).square().mean(2)).exp()
        self.pull.add_gradient(closeness, lambda gradient: gradient.abs().sum(0))
        with torch.no_grad():
            self.samples.add(len(x))
        return closeness @ self.heights


@dataclass
class Splitting(Regression):
    """Every third step it drops the bump that is pulled at least, clones the one pulled at most, and adds one."""

    def build_model(self):
        return Bumps()

    def before_step(self, model, progress):
        if progress.step % 3 == 2:
            order = model.pull.total.argsort(descending=True)
            for name, parameter in list(model.named_parameters()):
                grown = with_rows(parameter, order[:-1], added=torch.randn(1, parameter.shape[1]))
                setattr(model, name, with_rows(grown, torch.tensor([0, *range(len(grown))])))
            model.pull.reset(len(model.centers))
            fault("growing", progress.step)


@dataclass
class Lit(Regression):
    """Its pictures are red from where the viewer starts. Rendering draws numbers and moves batch norm's statistics."""

    batch_norm: bool = True
    dropout: float = 0.2

    def render_view(self, model, viewpoint):
        model.train()(torch.randn(8, 4))
        is_at_start = abs(float(viewpoint.T_world_camera[0, 3])) < 0.1
        colors = {"colour": [1.0, 0, 0] if is_at_start else [0, 1.0, 0], "depth": [0, 0, 1.0]}
        return {
            k: torch.tensor(v)[:, None, None].expand(3, viewpoint.height, viewpoint.width) for k, v in colors.items()
        }

    def viewpoints(self, model):
        poses = [
            torch.tensor([[1.0, 0, 0, x], [0, 0, 1, y], [0, -1, 0, 0], [0, 0, 0, 1]]) for x, y in ((0, -3), (0.2, -2))
        ]
        first, second = (accel_train.Viewpoint(pose, 64, 48, 0.8, distance=3) for pose in poses)
        return {"orbit": [first], "cameras": [first, second]}


@dataclass
class Unlit(Lit):
    def render_view(self, model, viewpoint):
        raise ValueError("no <b>light</b>")
