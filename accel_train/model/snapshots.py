"""What a checkpoint holds: copies of the training state on the host, and the way back into a model."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.host_copy import host_copy
from accel_train.base.name_globs import named_parameters, select
from accel_train.context import Run
from accel_train.runtime.fsdp import gathered, is_sharded, local_part
from accel_train.storage.checkpoints import SHARD_MARK, Checkpoint
from accel_train.storage.weights import load_tensors, model_tensors


def snapshot(value: Any, where: str) -> Any:
    """A copy on the host that training cannot change, of only what loads again without running code."""
    if is_sharded(value):
        return {SHARD_MARK: host_copy(local_part(value.detach()))}
    if isinstance(value, Tensor):
        return host_copy(value, torch.preserve_format)
    if isinstance(value, Mapping):
        return {snapshot(key, where): snapshot(item, f"{where}[{key!r}]") for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(snapshot(item, where) for item in value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise UserError(
        f"{where} is a {type(value).__name__}, which only unpickling could load again. "
        "Keep tensors, Python numbers and strings, in lists and dicts."
    )


def _checksum(tensor: Tensor) -> str:
    return hashlib.sha256(host_copy(gathered(tensor.detach())).reshape(-1).view(torch.uint8).numpy().data).hexdigest()


class LeftOut:
    """The tensors that checkpoints go without. Their checksums let a resume prove that it rebuilt them."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._model, config, tensors = model, run.config.checkpoint, model_tensors(model)
        names = select("--checkpoint.leave-out", config.leave_out, tensors)
        if trained := [name for name in names if tensors[name].requires_grad]:
            raise UserError(
                f"--checkpoint.leave-out names parameters that are trained ({shortlist(trained)}), so a resume would "
                "lose their progress. Add them to --freeze, or keep them in."
            )
        if config.leave_out_frozen:
            names += [name for name, is_trainable in run.built_trainable.items() if not is_trainable]
        if run.checkpoint:  # what it stores may have changed since the start
            names = [name for name in names if name in run.checkpoint.left_out]
        self._known = {n: (tensors[n], tensors[n]._version, _checksum(tensors[n])) for n in names if n in tensors}

    def checksums(self) -> dict[str, str]:
        """Collective if sharded. A tensor that has changed after all is stored from then on."""
        tensors = model_tensors(self._model)
        for name, (known, version, checksum) in list(self._known.items()):
            tensor = tensors[name]
            is_untouched = tensor is known and tensor._version == version and isinstance(tensor, nn.Parameter)
            if tensor.requires_grad or not (is_untouched or _checksum(tensor) == checksum):
                del self._known[name]
        return {name: checksum for name, (_, _, checksum) in self._known.items()}


def restore_model(run: Run, model: nn.Module, checkpoint: Checkpoint) -> None:
    misfit = load_tensors(model, checkpoint.weights(), checkpoint.info.resized)
    misfit.missing[:] = [name for name in misfit.missing if name not in checkpoint.left_out]
    if misfit:
        raise UserError(
            f"The checkpoint {checkpoint.path} does not fit the model.\n{misfit.describe()}\nUndo the change to the "
            "model, or start a new run from what fits, with --init-from and --no-init-strict."
        )
    tensors = model_tensors(model)
    if other := [n for n, known in checkpoint.left_out.items() if n not in tensors or _checksum(tensors[n]) != known]:
        raise UserError(
            f"The checkpoint {checkpoint.path} leaves out {shortlist(other)}, and they now have other values than "
            "in the run. Give the same --init-from and the same pretrained model as then."
        )
    parameters = named_parameters(model)
    for name, is_trainable in checkpoint.manifest["switched"].items():
        parameters[name].requires_grad_(is_trainable and name not in run.frozen)
