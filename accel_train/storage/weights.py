"""Weights as safetensors files, under the names of the user's own module."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import save, save_file
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.files import check_format
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.name_globs import plain_name
from accel_train.base.torch_private import has_state_hooks
from accel_train.config.privacy import for_sharing, info_for_sharing, without_private_paths
from accel_train.runtime.shards import gathered, is_sharded, placed_like
from accel_train.storage import own_files
from accel_train.storage.records import Code

WEIGHTS_FORMAT = 1


@dataclass(frozen=True)
class WeightsInfo:
    """The metadata of a weights file: each field is one entry, as JSON. A foreign file has the defaults."""

    config: dict[str, Any] = field(default_factory=dict)
    data_info: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    progress: dict[str, Any] = field(default_factory=dict)
    resized: dict[str, list[int] | None] = field(default_factory=dict)
    """The tensors that training gave another shape, with the shape that `build_model` gave them, if any."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The checksum of each constant tensor that is not stored, since `build_model` or --init-from gives it."""
    started_from: str | None = None
    """With such tensors, the absolute path of the run's --init-from."""
    rules: int = FIRST_RULES
    inherited_seed: int | None = None
    code: Code | None = None
    """Those three are as in the run's `Identity`."""

    @property
    def data_seed(self) -> int | None:
        """The one that `build_data` had. None for a foreign file."""
        seeds = (self.config.get("data", {}).get("seed"), self.inherited_seed, self.config.get("seed"))
        return next((seed for seed in seeds if seed is not None), None)

    def for_sharing(self) -> "WeightsInfo":
        started_from = self.started_from and without_private_paths(self.started_from)
        shared = {"config": for_sharing(self.config), "data_info": info_for_sharing(self.data_info)}
        return replace(self, started_from=started_from, **shared)


FROM_IDENTITY = ("rules", "inherited_seed", "code")


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict`, with a tied tensor once, under its first name."""
    return {names[0]: tensor for names, tensor in _tied_groups(model)}


def _tied_groups(model: nn.Module) -> list[tuple[list[str], Tensor]]:
    groups: dict[Any, tuple[list[str], Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.is_sparse:
            raise UserError(
                f"{name} in the model's state_dict is not a dense tensor, so safetensors cannot hold it. "
                "Make it a buffer, or move it to the task's state_dict."
            )
        if _stored_dtype(tensor.dtype) is None:
            raise UserError(
                f"{name} in the model's state_dict is {tensor.dtype}, which safetensors cannot hold. "
                "Keep it in another dtype (torch.view_as_real for a complex one) or, if it is constant, "
                "register it with persistent=False."
            )
        if nn.parameter.is_lazy(tensor):
            raise UserError(f"{name} has no shape yet. Call the lazy model once in build_model.")
        has_memory = not (is_sharded(tensor) or tensor.is_meta) and tensor.numel() > 0
        memory = (tensor.data_ptr(), tensor.shape, tensor.stride()) if has_memory else id(tensor)
        groups.setdefault(memory, ([], tensor))[0].append(plain_name(name))
    return list(groups.values())


@cache
def _stored_dtype(dtype: torch.dtype) -> str | None:
    """safetensors' name for it, if it has one."""
    try:
        [(_, stored)] = deserialize(save({"probe": torch.empty(1, dtype=dtype, device="cpu")}))
    except (KeyError, SafetensorError, RuntimeError, TypeError, ValueError):
        return None
    return stored["dtype"]


def checksum_of(tensor: Tensor) -> str:
    """Collective for a sharded tensor."""
    return hashlib.sha256(_bytes_of(gathered(tensor.detach()))).hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _metadata(info: WeightsInfo | None) -> dict[str, str]:
    metadata = {"format": "pt", "format_version": str(WEIGHTS_FORMAT)}
    return metadata | ({key: json.dumps(value) for key, value in asdict(info.for_sharing()).items()} if info else {})


def write_tensors(tensors: dict[str, Tensor], path: Path, info: WeightsInfo | None = None) -> None:
    try:
        save_file(tensors, path, _metadata(info))
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), str(error).split(": ")[-1], str(path)) from error
        raise
    with suppress(OSError):  # a file system without modes
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask


def save_weights_in_turn(
    forms: Mapping[str, Any], tensors: Iterable[tuple[str, Tensor]], path: Path, info: WeightsInfo
) -> None:
    """Write the same file as `write_tensors`, holding one tensor at a time, which safetensors' own writer cannot.

    `forms` has something with the shape and dtype of each tensor.
    """
    header: dict[str, Any] = {}
    end = 0
    for name in sorted(forms, key=lambda name: -forms[name].dtype.itemsize):  # so that each is aligned to its dtype
        shape, dtype = list(forms[name].shape), forms[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _stored_dtype(dtype), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": _metadata(info), **header}).encode()
    text += b" " * (-len(text) % 8)
    with own_files.replacing(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors:
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(_bytes_of(tensor.to(forms[name].dtype)))


def read_weights(path: Path, *, with_tensors: bool = True) -> tuple[dict[str, Tensor], WeightsInfo]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys() if with_tensors else []
            tensors = {name: file.get_tensor(name) for name in names}
        if "resized" not in metadata:
            return tensors, WeightsInfo()
        check_format(path, metadata.get("format_version"), WEIGHTS_FORMAT)
        return tensors, WeightsInfo(
            **{key: json.loads(metadata[key]) for key in asdict(WeightsInfo()) if key in metadata}
        )
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} is not a whole safetensors file ({error}). Copy or download it again.") from None


@dataclass(frozen=True)
class Misfit:
    missing: list[str]
    unexpected: list[str]
    misshaped: list[str]

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshaped)

    def describe(self, limit: int = 12) -> str:
        kinds = {"missing": self.missing, "unexpected": self.unexpected, "mis-shaped": self.misshaped}
        return "\n".join(f"  {kind}: {shortlist(names, limit)}" for kind, names in kinds.items() if names)


def _match_buffers(model: nn.Module, stored: Mapping[str, Any], resizable: Collection[str]) -> None:
    """Training may have made a buffer, or given two that began as one tensor a value each."""
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    groups = _tied_groups(model)
    known = {name for names, _ in groups for name in names}
    made = [name for name in resizable if name in stored and name not in known]
    parted = [name for names, _ in groups for name in [name for name in names if name in stored][1:]]
    device = groups[0][1].device if groups else None
    for name in made + parted:
        owner, _, leaf = name.rpartition(".")
        if owner in modules and not isinstance(getattr(modules[owner], leaf, None), nn.Parameter):
            modules[owner].register_buffer(leaf, stored[name].to(device, copy=True))


@torch.no_grad()
def load_tensors(model: nn.Module, stored: Mapping[str, Any], resizable: Collection[str] = ()) -> Misfit:
    """Load what fits, and say what did not. The `resizable` tensors take their shape from the file."""
    _match_buffers(model, stored, resizable)
    misfit, known = Misfit([], [], []), set()
    fitting: dict[str, Tensor] = {}
    for names, target in _tied_groups(model):
        known.update(names)
        name = next((name for name in names if name in stored), None)
        if name is None:
            misfit.missing.append(names[0])
            continue
        shape = stored[name].shape
        if shape != target.shape and name in resizable and not is_sharded(target):
            target.data = target.new_empty(shape)  # the same object, so that ties hold
        if shape == target.shape:
            fitting |= dict.fromkeys(names, placed_like(stored[name], target))
        else:
            misfit.misshaped.append(f"{name} (file {tuple(shape)}, model {tuple(target.shape)})")
    misfit.unexpected.extend(name for name in stored if name not in known)
    _copy_into(model, "", fitting)
    return misfit


def _copy_into(module: nn.Module, prefix: str, tensors: Mapping[str, Tensor]) -> None:
    """Only a module with hooks gets `load_state_dict`, whose time grows with the square of a list's length."""
    if has_state_hooks(module):
        state = module.state_dict()
        state.update({name: tensors[key] for name in state if (key := plain_name(prefix + name)) in tensors})
        module.load_state_dict(state)
        return
    for name, own in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if (key := plain_name(prefix + name)) in tensors:
            own.copy_(tensors[key])
    for name, child in module.named_children():
        _copy_into(child, f"{prefix}{name}.", tensors)
