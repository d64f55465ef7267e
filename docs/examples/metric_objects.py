"""torchmetrics, in both of its idioms. Each counts every sample once, on any number of processes."""

from dataclasses import dataclass

from blobs import Blobs
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassStatScores


def collection():
    scores = {"f1": MulticlassF1Score(3), "auroc": MulticlassAUROC(3)}
    return MetricCollection(scores | {"stats": MulticlassStatScores(3, average="micro")})


def numbers(computed):
    return {"f1": computed["f1"], "auroc": computed["auroc"], "samples": computed["stats"][-1]}


@dataclass
class FromValues(Blobs):
    """The faster way on several processes: they share the set out, and `summarize` gets all values."""

    def metrics(self, model, batch):
        points, labels = batch
        return {"probabilities": model(points).softmax(1), "labels": labels}

    def summarize(self, values):
        scores = collection()
        scores.update(values["probabilities"], values["labels"])
        return numbers(scores.compute())


@dataclass
class Updated(Blobs):
    """As torchmetrics' docs have it: update for each batch, then compute and reset."""

    def __post_init__(self):
        self.scores = collection()

    def metrics(self, model, batch):
        points, labels = batch
        self.scores.to(points.device).update(model(points).softmax(1), labels)
        return {}

    def summarize(self, values):
        computed = self.scores.compute()
        self.scores.reset()
        return numbers(computed)
