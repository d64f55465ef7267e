"""Your task. Swap in your own data, model and loss, then try it with `accel-train check task.py`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split

import accel_train


@dataclass
class MyTask(accel_train.Task):
    # Each field is a flag (--task.width 128), and its docstring is the help.
    width: int = 64
    """Hidden units."""

    def default_settings(self) -> dict:
        # Defaults for any other flag. The data's own seed keeps the split below the same for every --seed.
        return {"steps": 1000, "batch_size": 64, "optim": {"lr": 3e-3, "schedule": "cosine"}, "data": {"seed": 0}}

    def build_data(self) -> accel_train.Data:
        # Any datasets. Draw from the global generators: they are seeded for you, here and everywhere else.
        x = torch.rand(2000, 2) * 4 - 2
        y = (x[:, :1] * x[:, 1:]).sin()
        train, val = random_split(TensorDataset(x, y), [0.9, 0.1])
        return accel_train.Data(train=train, val=val)

    def build_model(self) -> nn.Module:
        # Any module. After training: accel_train.load_model("runs/MyTask", MyTask)
        hidden = [nn.Linear(2, self.width), nn.GELU(), nn.Linear(self.width, self.width), nn.GELU()]
        return nn.Sequential(*hidden, nn.Linear(self.width, 1))

    def losses(self, model: nn.Module, batch: tuple[Tensor, Tensor], progress: accel_train.Progress) -> dict:
        # Each term is a mean over the batch. If it runs over a mask, say how many it counts in `counts`.
        x, y = batch
        return {"mse": (model(x) - y).square().mean()}
