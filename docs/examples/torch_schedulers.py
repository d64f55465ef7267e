"""torch's schedulers, one for each optimizer. The run steps and saves them."""

from dataclasses import dataclass

import torch
from blobs import Blobs
from torch.optim import lr_scheduler


@dataclass
class PerOptimizer(Blobs):
    def build_optimizer(self, model):
        return [torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.9)]

    def build_scheduler(self, optimizer, total_steps):
        if isinstance(optimizer, torch.optim.AdamW):
            return lr_scheduler.OneCycleLR(optimizer, max_lr=0.03, total_steps=total_steps)
        warmup = lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=2)
        restarts = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=max(1, total_steps // 3))
        return lr_scheduler.SequentialLR(optimizer, [warmup, restarts], milestones=[2])


@dataclass
class OnPlateau(Blobs):
    """`--optim.schedule plateau` does the same without code."""

    def default_settings(self):
        return super().default_settings() | {"eval": {"every": 2, "best": "val/loss"}}

    def build_scheduler(self, optimizer, total_steps):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.05)
