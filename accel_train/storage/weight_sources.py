"""Weights from elsewhere: a run folder, a checkpoint, a safetensors file or a pickled state dict."""

import argparse
import logging
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.name_globs import plain_name
from accel_train.storage.checkpoints import CHECKSUMS, Checkpoint, list_checkpoints, open_checkpoint
from accel_train.storage.weights import WeightsInfo, load_tensors, read_weights

log = logging.getLogger(__name__)

NESTING_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module", "weights")
WRAPPER_PREFIXES = ("module.", "model.", "net.", "network.", "_forward_module.")


def locate(source: Path) -> Path | Checkpoint:
    """For a run: its final weights or, while it is unfinished, its newest checkpoint."""
    if source.is_file():
        return source
    if not source.exists():
        raise UserError(f"The weights {source} do not exist. Give a run folder, or a .safetensors, .pt or .pth file.")
    if (source / CHECKSUMS).exists():
        return open_checkpoint(source)
    final = source / "model.safetensors"
    checkpoints = list_checkpoints(source / "checkpoints")
    checkpoints += [path for phase in source.glob("phases/*/checkpoints") for path in list_checkpoints(phase)]
    if final.is_file() and (not checkpoints or (source / "results.json").exists()):
        return final
    if checkpoints:
        return open_checkpoint(max(checkpoints, key=lambda path: path.name))
    raise UserError(f"{source} holds no model.safetensors and no checkpoint. Give a run folder or a weights file.")


def read_info(source: Path) -> WeightsInfo:
    found = locate(source)
    if isinstance(found, Checkpoint):
        return found.info
    return read_weights(found, with_tensors=False)[1] if _is_safetensors(found) else WeightsInfo()


def read_any(source: Path) -> tuple[dict[str, Any], WeightsInfo, list[str]]:
    """The tensors, their metadata, and the names that a checkpoint left out."""
    found = locate(source)
    if isinstance(found, Checkpoint):
        return found.averaged_weights(), found.info, list(found.left_out)
    if _is_safetensors(found):
        return *read_weights(found), []
    return _read_pickle(found), WeightsInfo(), []


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".safetensors" or file.read(9)[8:] == b"{"


def _read_pickle(path: Path) -> dict[str, Tensor]:
    # Plain data that training scripts often save beside their weights.
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    harmless: list[Any] = [argparse.Namespace, np.ndarray, np.dtype, scalar, array]
    harmless += [(scalar, "numpy.core.multiarray.scalar"), (array, "numpy.core.multiarray._reconstruct")]
    harmless += [type(np.dtype(code)) for code in "?bBhiIlLqefd"]
    try:
        with torch.serialization.safe_globals(harmless):
            stored = torch.load(path, map_location="cpu", weights_only=True)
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


def _without_wrappers(stored: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Strip as many wrapper prefixes as make the most names fit."""
    candidates = [{plain_name(name): tensor for name, tensor in stored.items()}]
    for candidate in candidates:
        for prefix in WRAPPER_PREFIXES:
            if any(name.startswith(prefix) for name in candidate) and len(candidates) < 16:
                candidates.append({name.removeprefix(prefix): tensor for name, tensor in candidate.items()})
    return max(candidates, key=lambda candidate: len(candidate.keys() & wanted.keys()))


def init_from(model: nn.Module, source: Path, strict: bool) -> None:
    stored, info, left_out = read_any(source)
    shapes = {plain_name(name): list(tensor.shape) for name, tensor in model.state_dict().items()}
    stored = _without_wrappers(stored, shapes)
    # Only a tensor that grew from this model's own shape may bring another one.
    misfit = load_tensors(model, stored, [name for name, built in info.resized.items() if shapes.get(name) == built])
    if misfit and (strict or len(misfit.unexpected) + len(misfit.misshaped) == len(stored)):
        fix = "Check the --task.* flags, or add --no-init-strict to load what fits." if strict else "Nothing fits."
        if left_out:
            fix = "This checkpoint leaves tensors out: finish its run, and use the final model."
        raise UserError(f"The weights {source} do not fit the model.\n{misfit.describe()}\n{fix}")
    if misfit:
        log.warning(f"Loaded what fits from {source}.\n{misfit.describe(limit=1000)}")
