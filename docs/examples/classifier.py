"""An image classifier: balanced classes, augmentation on the device, a best model and a picture."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import accel_train


def shapes(count):
    """Noisy discs, squares and rare diamonds. Any dataset of (image, label) can take their place."""
    labels = torch.multinomial(torch.tensor([6.0, 3.0, 1.0]), count, replacement=True)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 20)] * 2).view(1, 20, 20, 2)
    offsets = (grid - 0.4 * (torch.rand(count, 1, 1, 2) - 0.5)).abs()
    distances = torch.stack([offsets.norm(dim=3), offsets.amax(3), offsets.sum(3)])[labels, torch.arange(count)]
    images = (distances < 0.5 + 0.2 * torch.rand(count, 1, 1)) + 0.1 * torch.randn(count, 20, 20)
    return TensorDataset(images[:, None], labels)


@dataclass
class Classifier(accel_train.Task):
    width: int = 16
    """Channels of the first layer."""

    def default_settings(self):
        watch = {"every": 50, "best": "val/accuracy", "patience": 4}
        return {"steps": 400, "optim": {"lr": 1e-2, "schedule": "cosine"}, "eval": watch}

    def build_data(self):
        train = shapes(2000)
        labels = train.tensors[1]
        return accel_train.Data(train, shapes(300), shapes(300), sample_weights=1 / labels.bincount()[labels])

    def build_model(self):
        def stage(inputs, outputs):  # GroupNorm, unlike batch norm, treats each sample on its own
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2), nn.GroupNorm(4, outputs), nn.ReLU())

        features = [stage(1, self.width), stage(self.width, 2 * self.width), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*features, nn.Linear(2 * self.width, 3))

    def augment_batch(self, batch, progress):
        images, labels = batch
        is_flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        return torch.where(is_flipped, images.flip(3), images), labels

    def losses(self, model, batch, progress):
        images, labels = batch
        return {"cross_entropy": F.cross_entropy(model(images), labels)}

    def metrics(self, model, batch):
        images, labels = batch
        return {"is_right": model(images).argmax(1) == labels, "label": labels}

    def summarize(self, values):
        is_right, labels = values["is_right"].float(), values["label"]
        recalls = torch.stack([is_right[labels == label].mean() for label in labels.unique()])
        return {"accuracy": is_right.mean(), "worst_recall": recalls.min()}

    def visualize(self, model, batch):
        images, _ = batch
        return {"images": accel_train.Image(images), "guesses": accel_train.Text(str(model(images).argmax(1).tolist()))}
