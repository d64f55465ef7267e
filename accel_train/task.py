"""The contract between the user's code and the loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.batches import collate
from accel_train.media import Media


@dataclass(frozen=True)
class Data:
    """Each split is a dataset or `{name: dataset}`. Named training sets are mixed, see `--data.weights`."""

    train: Any
    val: Any = None
    test: Any = None
    sample_weights: Any = None
    """One weight per training sample, for class balance; `{name: weights}` for named training sets."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """What the model takes from the data (bounds, a vocabulary), as JSON values: see `Task.data_info`."""


@dataclass(frozen=True)
class Progress:
    """Where a run, or its current phase, stands."""

    step: int
    """Optimizer steps so far, from 0. A skipped step counts too."""
    fraction: float
    """From 0 to 1."""
    epoch: int = 0
    phase: str | None = None


class Task:
    """Subclass this as a dataclass: its fields become `--task.*` flags. The first three methods are required."""

    data_info: Mapping[str, Any] = MappingProxyType({})
    """`Data.info`, set before `build_model`. It is stored with the weights, so a model is rebuilt without its data."""
    helper_models: Mapping[str, Any] = MappingProxyType({})
    """What `build_helpers` gave: frozen, in evaluation mode and on the device."""

    def build_data(self) -> Data:
        """Runs first, and on each machine's first process before the others."""
        raise NotImplementedError

    def build_model(self) -> nn.Module:
        """Any module. Seeded alike on every process."""
        raise NotImplementedError

    def losses(self, model: Any, batch: Any, progress: Progress) -> Mapping[str, Tensor]:
        """`{term: its mean over this micro-batch}`. The objective is their weighted sum."""
        raise NotImplementedError

    def counts(self, batch: Any) -> Mapping[str, Any]:
        """`{term: how many things its mean runs over}`, from the batch on the host. Default: the samples."""
        return {}

    def metrics(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """`{name: one value per sample}`. Default: evaluation reports the loss terms, by their counts."""
        raise NotImplementedError

    def summarize(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Figures from the `metrics` of a whole set, in the set's order. Default: their means."""
        return {name: value.double().mean() for name, value in values.items() if isinstance(value, Tensor)}

    def model_metrics(self, model: Any) -> Mapping[str, Any]:
        """Figures of the model as a whole, like its mesh's distance from a true one. Once per validation."""
        return {}

    def visualize(self, model: Any, batch: Any) -> Mapping[str, Media]:
        """`{name: Image, Video, Figure, Mesh or Text}` for a few samples."""
        return {}

    def before_step(self, model: Any, progress: Progress) -> None:
        """Grow, prune or anneal the model. Whatever changes must live in its `state_dict`."""

    def default_settings(self) -> Mapping[str, Any]:
        """This task's defaults, with the keys of a config file: `{"steps": 5000, "optim": {"lr": 1e-2}}`."""
        return {}

    def collate_samples(self, samples: list[Any]) -> Any:
        """Make a batch of samples; pad them here."""
        return collate(samples)

    def augment_batch(self, batch: Any, progress: Progress) -> Any:
        """Change a training batch on the device, after its `counts` were taken."""
        return batch

    def build_helpers(self) -> Mapping[str, nn.Module]:
        """Frozen models (a teacher, a VAE) for `self.helper_models`. They are never saved."""
        return {}

    def build_optimizer(self, model: Any) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer]:
        """Optimizers of your own, over disjoint parameters. Default: as the `--optim.*` flags say."""
        raise NotImplementedError

    def predict_outputs(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """`{name: one tensor per sample}`, which `--eval-only --eval.save-outputs` writes."""
        raise NotImplementedError

    def export_files(self, model: Any, folder: Path) -> Mapping[str, Media] | None:
        """At the end, on one process: write files that then move into the run folder, and return media to show."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """State outside the model that training changes: tensors, numbers and strings, in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


def defines(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)
