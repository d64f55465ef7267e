"""A pretrained transformers backbone under a new head. It arrives in evaluation mode, and trains with dropout."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup

import accel_train

THINGS = ("the film", "this book", "the food here", "our room", "that song", "the view", "my phone", "the last act")
OPINIONS = {"is good": 1, "was really great": 1, "is lovely": 1, "is bad": 0, "was really dull": 0, "is awful": 0}


class Classifier(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(backbone.config.hidden_size, 2)

    def forward(self, tokens):
        hidden = self.backbone(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask).last_hidden_state
        return self.head(hidden[:, 0])


@dataclass
class Sentiment(accel_train.Task):
    pretrained: str = "distilbert/distilbert-base-uncased"

    def default_settings(self):
        optim = {"lr": 1e-3, "weight_decay": 0.01, "clip": 1.0, "groups": {"backbone": {"lr_scale": 0.05}}}
        return {"steps": 30, "batch_size": 8, "optim": optim}

    def build_data(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.pretrained)
        sentences = [(f"{thing} {opinion}", label) for thing in THINGS for opinion, label in OPINIONS.items()]
        return accel_train.Data(train=sentences[:36], val=sentences[36:])

    def collate_samples(self, samples):
        texts, labels = zip(*samples, strict=True)
        return self.tokenizer(list(texts), padding=True, return_tensors="pt"), torch.tensor(labels)

    def build_model(self):
        return Classifier(AutoModel.from_pretrained(self.pretrained))

    def build_scheduler(self, optimizer, total_steps):
        return get_linear_schedule_with_warmup(optimizer, total_steps // 4, total_steps)

    def losses(self, model, batch, progress):
        tokens, labels = batch
        return {"cross_entropy": F.cross_entropy(model(tokens), labels)}

    def metrics(self, model, batch):
        tokens, labels = batch
        logits = model(tokens)
        return {"accuracy": logits.argmax(1) == labels, "loss": F.cross_entropy(logits, labels, reduction="none")}
