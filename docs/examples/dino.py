"""DINO: a momentum teacher in `after_step`, and a centre that is taken over the whole global batch."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import accel_train


class StudentAndTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()  # and so it stays
        self.register_buffer("centre", torch.zeros(16))


@dataclass
class Dino(accel_train.Task):
    momentum: float = 0.9

    def default_settings(self):
        return {"steps": 300, "batch_size": 32, "optim": {"lr": 3e-3}}

    def build_data(self):
        points = 2 * torch.randn(6, 8)[torch.randint(6, (552,))] + 0.3 * torch.randn(552, 8)
        return accel_train.Data(points[:512], points[512:])

    def build_model(self):
        return StudentAndTeacher()

    def embed(self, model, points, progress):
        views = points[:, None] + 0.3 * torch.randn(len(points), 2, 8, device=points.device)
        return {"student": model.student(views), "teacher": model.teacher(views)}

    def batch_losses(self, model, embeddings, progress):
        targets = ((embeddings["teacher"] - model.centre) / 0.04).softmax(2)
        if model.training:
            model.centre.lerp_(embeddings["teacher"].mean((0, 1)).float(), 0.1)  # the same on every process
        return {"distillation": -(targets.flip(1) * (embeddings["student"] / 0.1).log_softmax(2)).sum(2).mean()}

    def after_step(self, model, progress):
        for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            slow.lerp_(fast, 1 - self.momentum)
