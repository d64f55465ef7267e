"""The contract between the user's code and the loop."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.batches import all_numbers, collate
from accel_train.media import Media, Viewpoint


@dataclass(frozen=True)
class Data:
    """The data of a task. Each split is a dataset or `{name: dataset}`; named training sets are mixed."""

    train: Any
    val: Any = None
    test: Any = None
    sample_weights: Any = None
    """One weight per training sample, for class balance; `{name: weights}` for named training sets."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """What the model takes from the data (bounds, a vocabulary), as JSON values: see `Task.data_info`."""
    batch_sampler: Any = None
    """An iterable of lists of indices into `train`. Each list is one micro-batch; see `--micro-batches`."""
    predict: Any = None
    """A dataset without labels. Only `predict_outputs` sees it, and --eval-only writes what that gives."""
    splits_itself: bool = False
    """Each stream gives every process and worker its own part, as webdataset's do, so the run splits none again."""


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
    """Your data, model and losses. Subclass it as a dataclass, whose fields become `--task.*` flags.

    `build_data`, `build_model` and `losses` are required; `embed` and `batch_losses` may stand in for `losses`.
    """

    data_info: Mapping[str, Any] = MappingProxyType({})
    """`Data.info`, set before `build_model`. It is stored with the weights, so a model is rebuilt without its data.

    During `build_data` it is that of the stored weights that the launch starts from, or empty.
    """
    has_stored_weights: bool = False
    """Whether the launch starts from stored weights of this task. Their `data_info` may be older, or empty."""
    helper_models: Mapping[str, Any] = MappingProxyType({})
    """What `build_helpers` gave: frozen, in evaluation mode and on the device."""

    def build_data(self) -> Data:
        """Return the datasets. Runs first, and on each machine's first process before the others."""
        raise NotImplementedError

    def build_model(self) -> nn.Module:
        """Return any module. It is seeded alike on every process."""
        raise NotImplementedError

    def losses(self, model: Any, batch: Any, progress: Progress) -> Mapping[str, Tensor]:
        """Return `{term: its mean over this micro-batch}`. The objective is their weighted sum."""
        raise NotImplementedError

    def counts(self, batch: Any) -> Mapping[str, Any]:
        """Return `{term: how many things its mean runs over}`, from the batch on the host. Default: the samples."""
        return {}

    def embed(self, model: Any, batch: Any, progress: Progress) -> Mapping[str, Tensor]:
        """Return `{name: one row per sample}`, for `batch_losses`."""
        raise NotImplementedError

    def batch_losses(self, model: Any, embeddings: Mapping[str, Tensor], progress: Progress) -> Mapping[str, Tensor]:
        """Return `{term: scalar}` from what `embed` gave for the whole global batch, in its order."""
        raise NotImplementedError

    def metrics(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Return `{name: one value per sample}`. Default: evaluation reports the loss terms, by their counts."""
        raise NotImplementedError

    def summarize(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `{name: number}` from the `metrics` of a whole set, in the set's order. Default: their means."""
        numbers = {name: all_numbers(value) for name, value in values.items()}
        return {name: value.double().mean() for name, value in numbers.items() if value is not None}

    def model_metrics(self, model: Any) -> Mapping[str, Any]:
        """Return metrics of the model as a whole, like its mesh's distance from a true one. Once per validation."""
        return {}

    def visualize(self, model: Any, batch: Any) -> Mapping[str, Media]:
        """Return `{name: Image, Video, Figure, Mesh or Text}` for a few samples."""
        return {}

    def before_step(self, model: Any, progress: Progress) -> None:
        """Grow, prune or anneal the model. What changes must live in its `state_dict`. See also `with_rows`."""

    def after_step(self, model: Any, progress: Progress) -> None:
        """Update a momentum teacher, or clamp weights: after each applied step, before the EMA, without gradients."""

    def default_settings(self) -> Mapping[str, Any]:
        """Return this task's defaults, with the keys of a config file: `{"steps": 5000, "optim": {"lr": 1e-2}}`."""
        return {}

    def collate_samples(self, samples: list[Any]) -> Any:
        """Make a batch of samples; pad them here."""
        return collate(samples)

    def augment_batch(self, batch: Any, progress: Progress) -> Any:
        """Change a training batch on the device, after its `counts` were taken."""
        return batch

    def build_helpers(self) -> Mapping[str, nn.Module]:
        """Return frozen models (a teacher, a VAE) for `self.helper_models`. They are never saved."""
        return {}

    def build_optimizer(self, model: Any) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer]:
        """Return optimizers of your own, over disjoint parameters. Default: as the `--optim.*` flags say."""
        raise NotImplementedError

    def build_scheduler(self, optimizer: Any, total_steps: Any) -> Any:
        """Return any torch scheduler for this optimizer, or None to leave it to `--optim.schedule`.

        It is called for each optimizer, stepped once per step (a plateau one per validation, on `--eval.best`), and
        saved. `total_steps` is None for a length in minutes.
        """
        return None

    def predict_outputs(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Return `{name: one tensor, number or text per sample}`, for `accel_train.predict` and `Data.predict`."""
        raise NotImplementedError

    def import_weights(self, path: Path) -> Mapping[str, Tensor]:
        """Return the model's whole state dict from a file that is neither safetensors nor PyTorch's, like a PLY.

        Its tensors may have other numbers of rows. Without data, as for `view`, it is called before `build_model`,
        and may fill the empty `self.data_info`.
        """
        raise NotImplementedError

    def export_files(self, model: Any, folder: Path) -> Mapping[str, Media] | None:
        """Write files that then move into the run folder, and return media to show. At the end, on one process."""
        return None

    def export_evaluation(self, model: Any, folder: Path) -> Mapping[str, Media] | None:
        """Like `export_files`, for `--eval-only`: write predictions, which then move into the evaluation's folder."""
        return None

    def render_view(self, model: Any, viewpoint: Viewpoint) -> Mapping[str, Tensor]:
        """Return `{layer: (3, H, W) from 0 to 1}`, like colour and depth, for `--view`, `view` and `render`."""
        raise NotImplementedError

    def viewpoints(self, model: Any) -> Mapping[str, Sequence[Viewpoint]]:
        """Return paths for `render`: `orbit`, where the viewer starts too, and `cameras`, which it draws."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return state outside the model that training changes: tensors, numbers and strings, in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


def defines(task: Task, method: str) -> bool:
    """Whether the task has its own version of this method of the contract."""
    return class_defines(type(task), method)  # type: ignore[arg-type]


def method_of(task: Task, name: str) -> Callable[..., Any]:
    """The task's method, or the default one where a field has taken its name."""
    if name in getattr(task, "__dataclass_fields__", ()):
        return partial(getattr(Task, name), task)
    return getattr(task, name)


@cache
def class_defines(cls: type[Task], method: str) -> bool:
    """A field of that name is none, and neither is a function that takes other arguments."""
    if method in ("embed", "batch_losses"):
        return _has_contracts_form(cls, "embed") and _has_contracts_form(cls, "batch_losses")
    return _has_contracts_form(cls, method)


def _has_contracts_form(cls: type[Task], method: str) -> bool:
    own, contract = getattr(cls, method), getattr(Task, method)
    if own is contract or method in getattr(cls, "__dataclass_fields__", ()) or not callable(own):
        return False
    arguments = list(inspect.signature(contract).parameters)
    takes_self = inspect.isfunction(inspect.getattr_static(cls, method))
    try:
        inspect.signature(own).bind(*(arguments if takes_self else arguments[1:]))
    except TypeError:
        return False
    return True
