"""What a checkpoint holds of the model: copies on the host, what training has switched, and the way back."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.base.batches import leaves_of, map_leaves
from accel_train.base.errors import UserError, shortlist
from accel_train.base.host_copy import host_copy
from accel_train.base.name_globs import named_parameters
from accel_train.context import Run
from accel_train.model.modes import modes_by_name, set_modes
from accel_train.runtime.shards import is_sharded, local_part
from accel_train.storage.checkpoints import SHARD_MARK, Checkpoint
from accel_train.storage.plain_pickles import require_plain_state
from accel_train.storage.weights import checksum_of, load_tensors, model_tensors


def snapshot(value: Any, where: str) -> Any:
    """A copy on the host that training cannot change, of only what loads again without running code."""
    require_plain_state(value, where)
    return _copied(value)


def _copied(value: Any) -> Any:
    if is_sharded(value):
        return {SHARD_MARK: host_copy(local_part(value.detach()))}
    if isinstance(value, Tensor):
        return host_copy(value, torch.preserve_format)
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    return copy.copy(value) if isinstance(value, np.ndarray) else value


def switches(run: Run, model: nn.Module) -> dict[str, Any]:
    """The entries of the manifest that say which parameters and modules the task has switched on or off."""
    built, trainable = run.built, {name: p.requires_grad for name, p in named_parameters(model).items()}
    return {
        "switched": {name: now for name, now in trainable.items() if now != built.trainable[name]},
        "ever_trainable": sorted(name for name in built.ever_trainable if not built.trainable[name]),
        "switched_modes": {
            name: now for name, now in modes_by_name(model).items() if now != built.modes.get(name, now)
        },
    }


def restore_model(run: Run, model: nn.Module, checkpoint: Checkpoint) -> None:
    manifest, left_out = checkpoint.manifest, checkpoint.info.left_out
    # Before the weights, since a module may change them with its mode.
    modes = modes_by_name(model) | manifest["switched_modes"]
    set_modes({module: modes[name] for name, module in model.named_modules()})
    # The weights that the phase began with may be in the model, and have other shapes than it was built with.
    grown = [name for name, tensor in model_tensors(model).items() if list(tensor.shape) != run.built.shapes.get(name)]
    misfit = load_tensors(model, checkpoint.weights(), [*checkpoint.info.resized, *grown])
    misfit.missing[:] = [name for name in misfit.missing if name not in left_out]
    if misfit:
        raise UserError(
            f"The checkpoint {checkpoint.path} does not fit the model.\n{misfit.describe()}\nUndo the change to the "
            "model, or start a new run from what fits, with --init-from and --no-init-strict."
        )
    tensors = model_tensors(model)
    if other := [
        name for name, known in left_out.items() if name not in tensors or checksum_of(tensors[name]) != known
    ]:
        raise UserError(
            f"The checkpoint {checkpoint.path} leaves out {shortlist(other)}, and they now have other values than "
            "in the run. Give the same --init-from and the same pretrained model as then."
        )
    parameters = named_parameters(model)
    for name, is_trainable in manifest["switched"].items():
        parameters[name].requires_grad_(is_trainable and name not in run.built.frozen)


def on_device_marks(value: Any) -> list[bool]:
    """For each tensor in a nested state, whether it is on a device."""
    return [not leaf.is_cpu for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def back_on_device(value: Any, marks: list[bool], device: torch.device) -> Any:
    """A copy of a stored state with each tensor where it was. Without marks, all stay on the host."""
    remaining = iter(marks)

    def place(leaf: Any) -> Any:
        return leaf.to(device if next(remaining, False) else "cpu", copy=True) if isinstance(leaf, Tensor) else leaf

    return map_leaves(place, value)
