"""FSDP2 through torch's `fully_shard`, which runs on CPU processes too: what is tested there is what runs."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn

from accel_train.base.errors import UserError, no_match
from accel_train.base.torch_private import fsdp_kept_whole, start_fsdp_at
from accel_train.config.schema import Config


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # not imported here: that would slow every start
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> Tensor:
    """Collective for a sharded tensor."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@dataclass(frozen=True)
class Shards:
    """A stored tensor in parts along its first dimension. They are joined one tensor at a time, to bound memory."""

    parts: list[Tensor]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(len(part) for part in self.parts), *self.parts[0].shape[1:]])


def placed_like(value: Any, like: Any) -> Any:
    """A stored value, whole or in `Shards`, split as the parameter `like` is."""
    value = torch.cat(value.parts) if isinstance(value, Shards) else value
    if not is_sharded(like) or not isinstance(value, Tensor) or is_sharded(value) or value.shape != like.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(like.device), like.device_mesh, like.placements, src_data_rank=None)


def wants_sharding(config: Config, accelerator: Accelerator) -> bool:
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return config.distributed.shard and accelerator.num_processes > 1
    if os.environ.get("FSDP_VERSION") != "2":
        raise UserError("FSDP 1 is not supported. Set `fsdp_version: 2` in the launch config.")
    for option in ("FSDP_OFFLOAD_PARAMS", "FSDP_ACTIVATION_CHECKPOINTING"):
        if parse_flag_from_env(option):
            raise UserError(f"{option.lower()} is not supported with sharding. Turn it off in the launch config.")
    return accelerator.num_processes > 1


def refuse_what_cannot_be_sharded(config: Config, accelerator: Accelerator, model: nn.Module) -> None:
    optimizers = [config.optim.name, *(group.get("optimizer", "") for group in config.optim.groups.values())]
    refused = {
        "--precision fp16 (use bf16)": accelerator.scaler is not None,
        "--log.gradients-every": config.log.gradients_every is not None,
        "the optimizers Muon, Adafactor, SparseAdam and LBFGS": any(
            str(name).lower() in ("muon", "adafactor", "sparseadam", "lbfgs") for name in optimizers
        ),
        "a parameter without dimensions (give it the shape (1,))": any(p.ndim == 0 for p in model.parameters()),
        "parameters that are split other than along their first dimension, over all processes": any(
            is_sharded(p) and (len(p.placements) > 1 or not p.placements[0].is_shard(0))  # type: ignore[attr-defined]
            for p in model.parameters()
        ),
    }
    for what, is_used in refused.items():
        if is_used:
            raise UserError(f"Sharding (FSDP2) does not work with {what}. Leave one of the two out.")


def shard(root: nn.Module, config: Config, accelerator: Accelerator) -> None:
    """Each block is gathered while it runs. What is in no block is gathered for the whole forward pass."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    own: Any = next((p for p in root.parameters() if is_sharded(p)), None)
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,)) if own is None else own.device_mesh
    for block in _blocks(root, config) if own is None else []:
        fully_shard(block, mesh=mesh)
    fully_shard(root, mesh=mesh)
    start_fsdp_at(root)


def _blocks(root: nn.Module, config: Config) -> list[nn.Module]:
    from_launch = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split()
    names = config.distributed.shard_modules or from_launch
    classes = [type(module).__name__ for module in root.modules()]
    for name in names:
        if name not in classes:
            raise no_match("--distributed.shard-modules", name, classes)
    if names:
        blocks = [module for module in root.modules() if type(module).__name__ in names]
    else:
        members = [member for module in root.modules() if isinstance(module, nn.ModuleList) for member in module]
        blocks = [member for member in members if not isinstance(member, nn.ModuleList | nn.ModuleDict)]
    uses = [id(p) for _, p in root.named_parameters(remove_duplicate=False)]

    def is_untied(block: nn.Module) -> bool:
        inside = [id(p) for _, p in block.named_parameters(remove_duplicate=False)]
        return bool(inside) and all(uses.count(parameter) == inside.count(parameter) for parameter in inside)

    return [block for block in reversed(blocks) if is_untied(block)]  # inner blocks first


def whole_parameters(root: nn.Module | None) -> AbstractContextManager[None]:
    """Collective. Within it, processes may run the model any number of times, each on its own."""
    return nullcontext() if root is None else fsdp_kept_whole(root)
