"""Weights from elsewhere: a run, a checkpoint, a Hugging Face folder, a safetensors file or a pickled state dict."""

import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel_train.base.errors import UserError, shortlist
from accel_train.storage import layout
from accel_train.storage.checkpoints import CHECKSUMS, Checkpoint, list_checkpoints, open_checkpoint
from accel_train.storage.plain_pickles import harmless_allowed
from accel_train.storage.weights import WeightsInfo, read_weights

NESTING_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module", "weights")
INDEX = ".index.json"
MAX_INDEX_BYTES = 64 * 2**20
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
    return open_checkpoint(max(paths, key=lambda path: path.name)) if paths else None


def read_info(source: Path) -> WeightsInfo:
    found = locate(source)
    if isinstance(found, Checkpoint):
        return found.info
    is_ours = not found.name.endswith(INDEX) and _is_safetensors(found)
    return read_weights(found, with_tensors=False)[1] if is_ours else WeightsInfo()


def read_any(source: Path) -> tuple[dict[str, Any], WeightsInfo]:
    """The tensors and their metadata."""
    found = locate(source)
    if isinstance(found, Checkpoint):
        return found.evaluation_weights(), found.info
    if found.name.endswith(INDEX):
        return {
            name: tensor for shard in _shards(found) for name, tensor in _read_file(shard)[0].items()
        }, WeightsInfo()
    return _read_file(found)


def _read_file(path: Path) -> tuple[dict[str, Any], WeightsInfo]:
    return read_weights(path) if _is_safetensors(path) else (_read_pickle(path), WeightsInfo())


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


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".safetensors" or file.read(9)[8:] == b"{"


def _read_pickle(path: Path) -> dict[str, Tensor]:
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
