"""Stored weights into a model: under other prefixes, and with the tensors that they leave out rebuilt."""

import copy
import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.name_globs import plain_name
from accel_train.base.seeding import seed_generators
from accel_train.model.meta_device import fill_on_host
from accel_train.model.modes import start_training
from accel_train.runtime.guest import Guest
from accel_train.storage import weight_sources
from accel_train.storage.weights import Misfit, WeightsInfo, checksum_of, load_tensors
from accel_train.task import Task

log = logging.getLogger(__name__)

WRAPPER_PREFIXES = ("module.", "model.", "net.", "network.", "_forward_module.")
ADDED_BY_PEFT = re.compile(r"\.(base_layer|default|modules_to_save)(?=\.|$)")
MAX_SOURCES = 8
"""Weights that leave tensors out may have started from others that do."""


@dataclass(frozen=True)
class _Absent:
    checksum: str


def call_build_model(task: Task, data_info: Mapping[str, Any]) -> nn.Module:
    object.__setattr__(task, "data_info", data_info)  # the task may be a frozen dataclass
    model = task.build_model()
    if not isinstance(model, nn.Module):
        raise UserError(f"build_model must return a torch.nn.Module, not {type(model).__name__}.")
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def tensors_by_name(model: nn.Module) -> dict[str, Any]:
    return {plain_name(name): tensor for name, tensor in model.state_dict().items()}


def load_weights(
    task: Task,
    model: nn.Module,
    stored: Mapping[str, Any],
    info: WeightsInfo,
    resizable: Collection[str],
    depth: int = 0,
) -> Misfit:
    """Load what fits. What the weights leave out must be in the model already, or come from rebuilding their start."""
    own = tensors_by_name(model)
    tensors = _renamed(dict(stored) | {name: _Absent(checksum) for name, checksum in info.left_out.items()}, model, own)
    absent = {name: tensors.pop(name) for name, tensor in list(tensors.items()) if isinstance(tensor, _Absent)}

    def take_from(source: Mapping[str, Any]) -> None:
        for name in [name for name in absent if name in source and checksum_of(source[name]) == absent[name].checksum]:
            tensors[name] = source[name]
            del absent[name]

    take_from(own)
    if absent.keys() & own.keys() and depth < MAX_SOURCES:
        take_from(tensors_by_name(_model_at_start(task, info, depth + 1)))
    return load_tensors(model, tensors, resizable)


def names_given(model: nn.Module, stored: Mapping[str, Any]) -> set[str]:
    """The model's names of the tensors that these weights would fill."""
    own = tensors_by_name(model)
    renamed = _renamed(dict(stored), model, own)
    return {name for name, tensor in renamed.items() if name in own and tensor.shape == own[name].shape}


def _model_at_start(task: Task, info: WeightsInfo, depth: int) -> nn.Module:
    """The model as the run that wrote these weights began with it."""
    with Guest():
        seed_generators(info.config.get("seed", 0))
        model = call_build_model(copy.copy(task), task.data_info)
    fill_on_host(model, set(), info.config.get("seed", 0))
    start_training(model)
    for source in dict.fromkeys(filter(None, (info.started_from, info.config.get("init_from")))):
        with suppress(UserError):  # it has moved: what it gave then counts as missing
            stored, earlier = weight_sources.read_any(Path(source).expanduser())
            load_weights(task, model, stored, earlier, earlier.resized, depth)
    return model


def explain_left_out(misfit: Misfit, info: WeightsInfo) -> str | None:
    if not any(name.endswith(other) or other.endswith(name) for name in misfit.missing for other in info.left_out):
        return None
    origin = (
        f"build_model and --init-from {info.config['init_from']}" if info.config.get("init_from") else "build_model"
    )
    return (
        f"They leave frozen tensors out, which came from {origin}, and those are gone or have other values now. "
        "Use the same pretrained model as then."
    )


def _renamed(stored: dict[str, Any], model: nn.Module, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors under the model's names: without wrappers' prefixes, or below the module that they are for."""
    if stored.keys() <= wanted.keys():
        return stored
    spellings = {ADDED_BY_PEFT.sub("", name): name for name in wanted} | {name: name for name in wanted}
    stripped = [{plain_name(name): tensor for name, tensor in stored.items()}]
    # Hugging Face saves a backbone under its own prefix where the model had a head.
    prefixes = {*WRAPPER_PREFIXES, *(f"{p}." for m in model.modules() if (p := getattr(m, "base_model_prefix", "")))}
    for candidate in stripped:
        for prefix in sorted(prefixes):
            if any(name.startswith(prefix) for name in candidate) and len(stripped) < 16:
                stripped.append({name.removeprefix(prefix): tensor for name, tensor in candidate.items()})

    def fit(choice: tuple[str, dict[str, Any]]) -> int:
        """A point for each name that the model has, and one more if the shape is right too."""
        parent, tensors = choice
        pairs = [(wanted[spellings[parent + name]], t) for name, t in tensors.items() if parent + name in spellings]
        return sum(1 + (own.shape == getattr(tensor, "shape", own.shape)) for own, tensor in pairs)

    parents = [f"{plain_name(name)}." for name, module in model.named_modules() if name and any(module.children())]
    prefix, tensors = max((("", candidate) for candidate in stripped), key=fit)
    if not fit((prefix, tensors)) and parents:
        below = [(parent, candidate) for parent in parents for candidate in stripped]
        most = max(map(fit, below))
        if most and len(places := list(dict.fromkeys(choice[0] for choice in below if fit(choice) == most))) > 1:
            raise UserError(
                f"The weights fit several parts of the model ({shortlist(places)}). Load them in build_model."
            )
        prefix, tensors = max(below, key=fit) if most else (prefix, tensors)
    return {spellings.get(prefix + name, name): tensor for name, tensor in tensors.items()}


def init_from(task: Task, model: nn.Module, source: Path, strict: bool) -> None:
    stored, info = weight_sources.read_any(source)
    shapes = {name: list(tensor.shape) for name, tensor in tensors_by_name(model).items()}
    # Only a tensor that grew from this model's own shape may bring another one.
    misfit = load_weights(
        task, model, stored, info, [name for name, built in info.resized.items() if shapes.get(name) == built]
    )
    # Older files of a transformers model hold buffers that it has dropped since; it lists them in this attribute.
    dropped = [key for m in model.modules() for key in getattr(m, "_keys_to_ignore_on_load_unexpected", None) or ()]
    misfit.unexpected[:] = [name for name in misfit.unexpected if not any(re.search(key, name) for key in dropped)]
    if misfit and (strict or len(misfit.unexpected) + len(misfit.misshaped) == len(stored)):
        fix = "Check the --task.* flags, or add --no-init-strict to load what fits." if strict else "Nothing fits."
        raise UserError(
            f"The weights {source} do not fit the model.\n{misfit.describe()}\n{explain_left_out(misfit, info) or fix}"
        )
    if misfit:
        log.warning(f"Loaded what fits from {source}.\n{misfit.describe(limit=1000)}")
