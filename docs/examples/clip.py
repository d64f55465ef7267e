"""A CLIP loss over the whole global batch, with its learned temperature: exact under any accumulation and processes."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import accel_train


class TwoTowers(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 8))
        self.text = nn.Sequential(nn.Linear(6, 32), nn.GELU(), nn.Linear(32, 8))
        self.logit_scale = nn.Parameter(torch.tensor([math.log(1 / 0.07)]))


@dataclass
class Clip(accel_train.Task):
    dropout: float = 0.1

    def default_settings(self):
        return {"steps": 300, "batch_size": 32, "optim": {"lr": 3e-3}}

    def build_data(self):
        texts = torch.randn(552, 6)
        images = (texts @ torch.randn(6, 12)).tanh()
        return accel_train.Data(TensorDataset(images[:512], texts[:512]), TensorDataset(images[512:], texts[512:]))

    def build_model(self):
        return TwoTowers(self.dropout)

    def embed(self, model, batch, progress):
        images, texts = batch
        return {"image": F.normalize(model.image(images)), "text": F.normalize(model.text(texts))}

    def batch_losses(self, model, embeddings, progress):
        logits = model.logit_scale.exp() * embeddings["image"] @ embeddings["text"].T
        pairs = torch.arange(len(logits), device=logits.device)
        return {"contrastive": (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2}

    def after_step(self, model, progress):
        model.logit_scale.clamp_(0, math.log(100))
