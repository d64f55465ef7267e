"""FSDP2 through torch's `fully_shard`, which runs on CPU processes too: what is tested there is what runs."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn

from accel_train.base.batches import leaves_of
from accel_train.base.errors import UserError, no_match
from accel_train.base.refused_pairs import refuse_pairs
from accel_train.base.torch_private import has_gradient_hooks
from accel_train.config.schema import Config
from accel_train.runtime.held_arguments import hold_from_here, release_from_here
from accel_train.runtime.memory import return_freed_memory
from accel_train.runtime.root import Root
from accel_train.runtime.shards import is_sharded

log = logging.getLogger(__name__)
LARGE_BYTES = 4 * 2**20
MOST_BYTES_AT_ONCE = 256 * 2**20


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
    refused: dict[str, object] = {
        "sharded fp16": accelerator.scaler is not None,
        "sharded exact sum": config.distributed.exact_sum,
        "sharded analysis": config.log.gradients_every is not None,
        "sharded optimizer": any(
            str(name).lower() in ("muon", "adafactor", "sparseadam", "lbfgs") for name in optimizers
        ),
        "sharded scalar": any(p.ndim == 0 for p in model.parameters()),
        "sharded hook": any(map(has_gradient_hooks, model.parameters())),
        "sharded max_norm": any(
            getattr(module, "max_norm", None) is not None
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        ),
        "sharded columns": any(
            is_sharded(p) and (len(p.placements) > 1 or not p.placements[0].is_shard(0))  # type: ignore[attr-defined]
            for p in model.parameters()
        ),
    }
    refuse_pairs(refused)


def shard(root: Root, config: Config, accelerator: Accelerator) -> None:
    """Each block is gathered while it runs. What is in no block is gathered for the whole forward pass."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    own: Any = next((p for p in root.parameters() if is_sharded(p)), None)
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,)) if own is None else own.device_mesh
    # Autocast alone would keep a whole bf16 copy of each block for the backward pass. Inputs stay as they are.
    in_bf16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    blocks = _blocks(root, config) if own is None else []  # a task that shards its model has chosen them
    for block in blocks:
        dtypes = {p.dtype for p in block.parameters()}
        is_cast = accelerator.mixed_precision == "bf16" and dtypes <= {torch.float32, torch.bfloat16}
        norms = [module for module in block.modules() if is_cast and _needs_float32(module, accelerator.device)]
        for norm in norms:
            fully_shard(norm, mesh=mesh)
        if block not in norms:
            _shard_with_own_arguments(block, mesh=mesh, mp_policy=in_bf16 if is_cast else MixedPrecisionPolicy())
        if accelerator.device.type == "cpu" and sum(p.nbytes for p in block.parameters()) >= LARGE_BYTES:
            block.register_forward_hook(_return_memory)
    at_once = sum(p.nbytes for p in root.parameters() if not is_sharded(p))
    total = sum(p.nbytes for p in root.parameters())
    if at_once > max(MOST_BYTES_AT_ONCE, total / 2):
        log.warning(
            f"{at_once / total:.0%} of the parameters are in no block, so each device holds them whole while the "
            "model runs. Name the classes to gather one at a time with --distributed.shard-modules."
        )
    # The root's own parameter joins those of the model that are in no block, and FSDP wants one dtype there.
    beside = [p for name, p in root.named_parameters() if "." in name and not is_sharded(p) and p.is_floating_point()]
    if beside:
        root.anchor.data = root.anchor.data.to(max(beside, key=lambda p: p.requires_grad).dtype)
    _shard_with_own_arguments(root, mesh=mesh)


def _shard_with_own_arguments(module: nn.Module, **options: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    release_from_here(module)
    fully_shard(module, **options)
    hold_from_here(module)


def _return_memory(block: nn.Module, inputs: Any, output: Any) -> None:
    """After a block's forward pass, and before its backward pass."""
    return_freed_memory()
    for tensor in [leaf for leaf in leaves_of(output) if getattr(leaf, "requires_grad", False)][:1]:
        tensor.register_hook(lambda _: return_freed_memory())


def _needs_float32(module: nn.Module, device: torch.device) -> bool:
    """torch's norm layers refuse bf16 weights beside float32 inputs or statistics, unless autocast widens them."""
    is_widened = device.type == "cuda"
    is_norm = hasattr(module, "track_running_stats") or (
        isinstance(module, nn.LayerNorm | nn.GroupNorm) and not is_widened
    )
    return is_norm and any(not is_sharded(parameter) for parameter in module.parameters(recurse=False))


def initialise(root: nn.Module) -> None:
    """Collective. Make this module FSDP's root, or a block that evaluation calls would take itself for that."""
    with _no_block_frozen(root):
        run_root_idle(root)


def note_gradient_dtypes(root: nn.Module) -> None:
    """Collective. Each `unshard` makes FSDP note them again, so this follows any that was called on a frozen block."""
    with _no_block_frozen(root) as blocks:
        for block in blocks:
            block.unshard()
            block.reshard()


@contextmanager
def _no_block_frozen(root: nn.Module) -> Iterator[list[Any]]:
    """FSDP notes which dtype a block's gradients have, and of a frozen block none. The task may unfreeze it later."""
    from torch.distributed.fsdp import FSDPModule

    blocks: list[Any] = [module for module in root.modules() if isinstance(module, FSDPModule)]
    taken: set[nn.Parameter] = set()
    frozen: list[nn.Parameter] = []
    for block in reversed(blocks):
        own = [p for p in block.parameters() if p not in taken and p.is_floating_point()]
        taken.update(own)
        if own and not any(p.requires_grad for p in own):
            frozen.append(own[0].requires_grad_(True))
    yield blocks
    for parameter in frozen:
        parameter.requires_grad_(False)


def run_root_idle(root: Any) -> None:
    """Collective. A forward pass that does nothing, after which FSDP has the same order of modules on all."""
    forward, root.forward = root.forward, lambda: None
    try:
        with torch.no_grad():
            root()
    finally:
        root.forward = forward
    root.reshard()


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
        if any(parameter.is_meta for parameter in root.parameters()):  # so it is too large to be gathered whole
            chosen = {*blocks, *_large_members_of_sequences(root, blocks)}
            blocks = [module for module in root.modules() if module in chosen]
    uses = Counter(id(p) for _, p in root.named_parameters(remove_duplicate=False))

    def is_untied(block: nn.Module) -> bool:
        inside = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[parameter] == count for parameter, count in inside.items())

    return [block for block in reversed(dict.fromkeys(blocks)) if is_untied(block)]  # inner blocks first


def _large_members_of_sequences(root: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The large members of each `Sequential` that lies in no block."""
    taken = {inner for block in blocks for inner in block.modules()}
    members = [member for module in root.modules() if isinstance(module, nn.Sequential) for member in module]
    return [m for m in members if m not in taken and sum(p.nbytes for p in m.parameters()) >= LARGE_BYTES]


def stop_communication(root: nn.Module) -> None:
    """From here on each process gathers copies of its own shard: the memory is that of a real pass, the values not."""
    from torch.distributed.fsdp import FSDPModule

    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(_WithoutPeers())  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(_WithoutPeers())  # type: ignore[arg-type]


class _WithoutPeers:
    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        length = min(len(output_tensor), len(input_tensor))
        output_tensor.view(-1, length).copy_(input_tensor[:length].clone())
