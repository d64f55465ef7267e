"""Weights from elsewhere: a run, a checkpoint, a Hugging Face folder, a safetensors file or a pickled state dict."""

import dataclasses
import hashlib
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import FIRST_RULES
from accel_train.config.layers import read_config_file
from accel_train.config.privacy import PRIVATE, HiddenFields, restored
from accel_train.runtime.shards import placed_like
from accel_train.storage import layout
from accel_train.storage.checkpoints import (
    CHECKSUMS,
    Checkpoint,
    checkpoint_name,
    list_checkpoints,
    open_checkpoint,
    read_manifest,
    step_of,
)
from accel_train.storage.plain_pickles import harmless_allowed
from accel_train.storage.run_folder import read_hidden_fields, read_record
from accel_train.storage.weights import WeightsInfo, checksum_of, read_weights

NESTING_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module", "weights")
NAME_OF_EMA = re.compile(r"(^|[_.-])ema($|[_.-])", re.I)
WRAPPER_OF_EMA = re.compile(r"^((module|ema_model|ema|_orig_mod)\.)+")
INDEX = ".index.json"
MAX_INDEX_BYTES = 64 * 2**20
STRETCHES, STRETCH = 64, 1024
HUGGING_FACE_FILES = [
    name + ending
    for name in (
        *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
        *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
    )
    for ending in ("", INDEX)
]
"""What `save_pretrained` writes in transformers, diffusers and peft, whole or in shards."""


def locate(source: Path) -> Path | Checkpoint:
    """The file or checkpoint to read. For a run: its final weights or, until then, its newest checkpoint."""
    if source.is_file():
        return source
    if not source.exists():
        raise UserError(f"The weights {source} do not exist. Give a folder, or a .safetensors, .pt or .pth file.")
    if (source / CHECKSUMS).exists():
        return open_checkpoint(source)
    has_finished = (source / layout.RESULTS).exists() and (source / layout.MODEL).is_file()
    if not has_finished and (checkpoint := newest_checkpoint(source)):
        return checkpoint
    for name in HUGGING_FACE_FILES:
        if (source / name).is_file():
            return source / name
    raise UserError(
        f"{source} holds no model.safetensors and no checkpoint. Give a run folder, a folder that save_pretrained "
        "wrote, or a weights file."
    )


def newest_checkpoint(run_folder: Path) -> Checkpoint | None:
    folders = [run_folder / layout.CHECKPOINTS, *run_folder.glob(f"{layout.PHASES}/*/{layout.CHECKPOINTS}")]
    paths = [path for folder in folders for path in list_checkpoints(folder)]
    return open_checkpoint(max(paths, key=lambda path: step_of(path.name))) if paths else None


def checkpoint_beside(file: Path, step: int) -> Checkpoint | None:
    """That of the step at which a run exported this file, if the run still has it."""
    name = f"{layout.CHECKPOINTS}/{checkpoint_name(step)}"
    paths = [file.parent / name, *file.parent.glob(f"{layout.PHASES}/*/{name}")]
    is_runs = file.name in (layout.MODEL, layout.BEST_MODEL)
    return next((open_checkpoint(path) for path in paths if is_runs and path.is_dir()), None)


def read_info(source: Path) -> WeightsInfo:
    found = locate(source)
    if isinstance(found, Checkpoint):
        return found.info
    is_ours = not found.name.endswith(INDEX) and _is_safetensors(found)
    return _completed(read_weights(found, with_tensors=False)[1], found) if is_ours else WeightsInfo()


def read_any(source: Path, with_foreign_ema: bool = False) -> tuple[dict[str, Any], WeightsInfo]:
    """The tensors and their metadata. Our own files give their EMA, and another trainer's only if asked."""
    found = locate(source)
    if isinstance(found, Checkpoint):
        return found.evaluation_weights(), found.info
    if found.name.endswith(INDEX):
        return {
            name: tensor for shard in _shards(found) for name, tensor in _read_file(shard)[0].items()
        }, WeightsInfo()
    tensors, info = _read_file(found, with_foreign_ema)
    return tensors, _completed(info, found)


def _completed(info: WeightsInfo, file: Path) -> WeightsInfo:
    """A weights file is made to be shared. The run that it lies in has its full paths and larger fields."""
    folder = _run_folder_of(file, info)
    if folder is None:
        return info
    data_info = info.data_info
    with suppress(UserError, OSError, ValueError):
        settings, started_from = read_config_file(folder / layout.CONFIG), read_record(folder).get("started_from")
        if PRIVATE in str(data_info) and (paths := list_checkpoints(folder / layout.CHECKPOINTS)):
            data_info = restored(data_info, read_manifest(paths[-1])["weights"]["data_info"])
        config, started_from = restored(info.config, settings), restored(info.started_from, started_from)
        return dataclasses.replace(info, config=config, data_info=data_info, started_from=started_from)
    return info


def _run_folder_of(file: Path, info: WeightsInfo) -> Path | None:
    """For a file in a run, or in one of its checkpoints, or set aside there."""
    if info.rules == FIRST_RULES:
        return None
    for folder in file.resolve().parents[:3]:
        for own in (folder / layout.PHASES / str(info.progress.get("phase")), folder):
            if (own / layout.RECORD).is_file():
                return own
    return None


def hidden_fields(source: Path) -> HiddenFields | None:
    """What tells the hidden settings of these weights, if their run is at hand."""
    found = locate(source)
    if isinstance(found, Checkpoint):
        return found.manifest["identity"].get("hidden")
    folder = _run_folder_of(found, read_info(found))
    return read_hidden_fields(folder) if folder else None


def fingerprint(source: Path) -> str:
    """Of the tensors, however they are stored. Of a large one, evenly spread stretches stand for the whole."""
    digest = hashlib.sha256()
    for name, stored in sorted(read_any(source)[0].items()):
        values = placed_like(stored, None).detach().to_dense().reshape(-1)
        if len(values) > STRETCHES * STRETCH:
            values = values.unfold(0, STRETCH, len(values) // STRETCHES).reshape(-1)
        digest.update(f"{name} {tuple(stored.shape)} {checksum_of(values)}".encode())
    return digest.hexdigest()[:16]


def _read_file(path: Path, with_ema: bool = False) -> tuple[dict[str, Any], WeightsInfo]:
    return read_weights(path) if _is_safetensors(path) else (_read_pickle(path, with_ema), WeightsInfo())


def _shards(index: Path) -> list[Path]:
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise UserError(f"{index} is over 64 MiB, the limit for an index of shards. Is it the right file?")
    try:
        shards = [index.with_name(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(
            f'{index} is not an index of shards: its "weight_map" must give, for each tensor, a file beside it. '
            "Copy or download it again."
        ) from None
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise UserError(f"{index} lists shards that are not beside it: {shortlist(missing)}. Copy or download them.")
    return shards


def is_foreign_format(source: Path) -> bool:
    """Neither safetensors nor a file of `torch.save`, which is a zip archive or a pickle."""
    if not source.is_file() or source.name.endswith(INDEX) or _is_safetensors(source):
        return False
    with source.open("rb") as file:
        return not file.read(2).startswith((b"PK", b"\x80"))


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".safetensors" or file.read(9)[8:] == b"{"


def _read_pickle(path: Path, with_ema: bool) -> dict[str, Tensor]:
    try:
        with harmless_allowed():
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError) as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{path} holds a pickled object ({found[1]}), and loading it could run code. If you trust the file, "
                "load it yourself and save the tensors alone: torch.save(model.state_dict(), 'weights.pt')."
            ) from None
        raise UserError(f"{path} is not a whole PyTorch or safetensors file. Copy or download it again.") from None
    averages = [key for key in stored if NAME_OF_EMA.search(str(key))] if isinstance(stored, Mapping) else []
    averages = [key for key in averages if isinstance(stored[key], Mapping)]
    others = {key: value for key, value in stored.items() if key not in averages} if averages else stored
    if not (averages and _holds_tensors(others)):
        return _state_dict_in(stored, path)
    raw = _state_dict_in(others, path)
    return _with_ema(raw, {key: stored[key] for key in averages}, path) if with_ema else raw


def _with_ema(raw: dict[str, Tensor], averages: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """An EMA may leave out buffers and frozen parameters, and have a wrapper's prefix and counters."""
    [first, *others] = averages.values()
    found = _state_dict_in(first, path) if _holds_tensors(first) and not others else {}
    by_name = {WRAPPER_OF_EMA.sub("", name): tensor for name, tensor in found.items()}
    averaged = {name: by_name[own] for name in raw if (own := WRAPPER_OF_EMA.sub("", name)) in by_name}
    if not averaged:
        raise UserError(
            f"{path} holds an EMA ({shortlist(averages)}) that cannot be matched to its weights by name. Add "
            "--eval.weights raw for those, or save the EMA alone as a state dict."
        )
    return raw | averaged


def _state_dict_in(stored: Any, path: Path) -> dict[str, Tensor]:
    while isinstance(stored, Mapping):
        nested = [key for key, value in stored.items() if isinstance(value, Mapping) and _holds_tensors(value)]
        known = [key for key in NESTING_KEYS if key in nested]
        if not nested and _holds_tensors(stored):
            return {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}
        if not known and len(nested) > 1:
            raise UserError(f"{path} holds several state dicts ({shortlist(nested)}). Save the one you mean alone.")
        stored = stored[(known or nested)[0]] if nested else None
    raise UserError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")


def _holds_tensors(tree: Mapping[Any, Any]) -> bool:
    return any(isinstance(v, Tensor) or (isinstance(v, Mapping) and _holds_tensors(v)) for v in tree.values())
