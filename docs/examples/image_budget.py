"""VGGT's batches: each draws a number of frames and an aspect ratio, and holds as many scenes as a budget allows."""

import random
from dataclasses import dataclass

import torch
from torch import nn

import accel_train


class Scenes:
    """An index is a number, or (scene, frames, aspect ratio). The target is each frame's brightness."""

    def __init__(self, count):
        self.images = torch.rand(count, 6, 1, 1, 1) + 0.2 * torch.randn(count, 6, 1, 8, 8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        scene, frames, aspect = index if isinstance(index, tuple) else (index, 4, 1.0)
        images = self.images[scene, :frames, :, : round(8 * aspect)]
        return {"images": images, "brightness": images.mean((1, 2, 3))}


class ByBudget:
    """Has no length: how many batches an epoch makes depends on what it draws."""

    def __init__(self, scenes, budget):
        self.scenes, self.budget, self.epoch = scenes, budget, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        chance = random.Random(self.epoch)  # or the global generators, which the run seeds for each epoch
        waiting = chance.sample(range(self.scenes), self.scenes)
        while waiting:
            frames, aspect = chance.randint(2, 6), chance.choice((0.5, 0.75, 1.0))
            size = self.budget // frames
            yield [(scene, frames, aspect) for scene in waiting[:size]]
            waiting = waiting[size:]


@dataclass
class Brightness(accel_train.Task):
    budget: int = 24
    """Images per micro-batch."""

    def default_settings(self):
        return {"steps": 200, "micro_batches": 2, "optim": {"lr": 1e-2}}

    def build_data(self):
        return accel_train.Data(train=Scenes(40), val=Scenes(9), batch_sampler=ByBudget(40, self.budget))

    def build_model(self):
        return nn.Sequential(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Conv2d(8, 1, 1))

    def losses(self, model, batch, progress):
        found = model(batch["images"].flatten(0, 1)).mean((1, 2, 3))
        return {"mse": (found - batch["brightness"].flatten()).square().mean()}
