"""Stored weights into a model: under other prefixes, and with the tensors that they leave out rebuilt."""

import copy
import glob
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.name_globs import plain_name
from accel_train.base.seeding import seed_generators
from accel_train.context import Run
from accel_train.model.meta_device import fill_on_host
from accel_train.model.modes import start_training
from accel_train.model.pretrained import as_its_library_loads, without_adapters_base
from accel_train.runtime.guest import Guest
from accel_train.storage import layout, weight_sources
from accel_train.storage.weights import Misfit, WeightsInfo, checksum_of, load_tensors
from accel_train.task import Task, defines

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
    for source in _possible_starts(info):
        if depth < MAX_SOURCES and absent.keys() & own.keys():
            take_from(tensors_by_name(_model_at_start(task, info, source, depth + 1)))
    return load_tensors(model, tensors, resizable)


def names_given(model: nn.Module, stored: Mapping[str, Any]) -> set[str]:
    """The model's names of the tensors that these weights would fill."""
    own = tensors_by_name(model)
    renamed = _renamed(dict(stored), model, own)
    return {name for name, tensor in renamed.items() if name in own and tensor.shape == own[name].shape}


def _possible_starts(info: WeightsInfo) -> Iterator[Path | None]:
    """The --init-from of the run that wrote these weights. A run that has trained on since has set its model aside."""
    given = [Path(source).expanduser() for source in (info.started_from, info.config.get("init_from")) if source]
    yield from dict.fromkeys(given) or [None]
    for source in given:
        folder, name = (source, layout.MODEL) if source.is_dir() else (source.parent, source.name)
        yield from sorted(folder.glob(f"{layout.SET_ASIDE}/*/{glob.escape(name)}"))


def _model_at_start(task: Task, info: WeightsInfo, source: Path | None, depth: int) -> nn.Module:
    """The model as the run that wrote these weights began with it, if it started from `source`."""
    with Guest():
        seed_generators(info.config.get("seed", 0))
        model = call_build_model(copy.copy(task), task.data_info)
    fill_on_host(model, set(), info.config.get("seed", 0))
    start_training(model)
    if source:
        with suppress(UserError):  # it has moved: what it gave then counts as missing
            with_ema = info.rules > FIRST_RULES and info.config.get("eval", {}).get("weights") != "raw"
            if is_imported(task, source):
                imported = task.import_weights(source)
                load_weights(task, model, imported, WeightsInfo(), with_other_rows(model, imported), depth)
                return model
            stored, earlier = weight_sources.read_any(source, with_ema)
            if info.rules > FIRST_RULES and not earlier.config:
                stored = as_its_library_loads(model, source, stored, accepts_changes=True)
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


def grown_tensors(task: Task, model: nn.Module, stored: Mapping[str, Any], info: WeightsInfo) -> list[str]:
    """Those that may bring another shape, to be used as they are. A plain state dict does not say which have grown."""
    is_stated = info.config or not defines(task, "before_step")
    return list(info.resized) if is_stated else with_other_rows(model, stored)


def is_imported(task: Task, source: Path) -> bool:
    return defines(task, "import_weights") and weight_sources.is_foreign_format(source)


def with_other_rows(model: nn.Module, stored: Mapping[str, Any]) -> list[str]:
    """The tensors whose shapes differ from the model's, if they all differ only in their number of rows."""
    own = tensors_by_name(model)
    shapes = {name: tensor.shape for name, tensor in _renamed(dict(stored), model, own).items() if name in own}
    differing = [name for name, shape in shapes.items() if shape != own[name].shape]
    has_other_rows_only = all(shapes[name] and shapes[name][1:] == own[name].shape[1:] for name in differing)
    return differing if has_other_rows_only else []


def read_start(run: Run, model: nn.Module, source: Path) -> tuple[dict[str, Any], WeightsInfo]:
    """The weights of --init-from. A run of the first rules took a foreign file as it lay there."""
    config = run.config
    if is_imported(run.task, source):
        return dict(run.task.import_weights(source)), WeightsInfo()
    if run.rules == FIRST_RULES and not config.eval_only:
        return weight_sources.read_any(source)
    stored, info = weight_sources.read_any(source, with_foreign_ema=config.eval.weights != "raw")
    is_accepted = config.accept_changes or run.checkpoint is not None
    return stored if info.config else as_its_library_loads(model, source, stored, is_accepted), info


def init_from(run: Run, model: nn.Module, source: Path) -> None:
    task, config, (stored, info) = run.task, run.config, read_start(run, model, source)
    shapes = {name: list(tensor.shape) for name, tensor in tensors_by_name(model).items()}
    # Only a tensor that grew from this model's own shape may bring another one.
    resizable = [name for name, built in info.resized.items() if shapes.get(name) == built]
    if is_imported(task, source):
        resizable = with_other_rows(model, stored)
    elif config.eval_only:
        resizable = grown_tensors(task, model, stored, info)
    misfit, strict = load_weights(task, model, stored, info, resizable), config.init_strict
    misfit.missing[:] = without_adapters_base(misfit.missing, model, source)
    # Older files of a transformers model hold buffers that it has dropped since; it lists them in this attribute.
    dropped = [key for m in model.modules() for key in getattr(m, "_keys_to_ignore_on_load_unexpected", None) or ()]
    misfit.unexpected[:] = [name for name in misfit.unexpected if not any(re.search(key, name) for key in dropped)]
    if config.eval_only and (misfit.missing or misfit.misshaped):
        fix = (
            "An evaluation scores only what has loaded. Check the --task.* flags; to score a new head or adapter on "
            "these weights, train with --eval.at-start."
        )
        raise UserError(
            f"The weights {source} do not fit the model.\n{misfit.describe()}\n{explain_left_out(misfit, info) or fix}"
        )
    if misfit and (strict or len(misfit.unexpected) + len(misfit.misshaped) == len(stored)):
        fix = "Check the --task.* flags, or add --no-init-strict to load what fits." if strict else "Nothing fits."
        raise UserError(
            f"The weights {source} do not fit the model.\n{misfit.describe()}\n{explain_left_out(misfit, info) or fix}"
        )
    if misfit:
        log.warning(f"Loaded what fits from {source}.\n{misfit.describe(limit=1000)}")
