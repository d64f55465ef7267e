"""Set up Accelerate and torch so that they do what the launch says."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any

import accelerate.optimizer
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import GradientAccumulationPlugin, parse_flag_from_env

from accel_train.base.accelerate_private import shared_state
from accel_train.base.errors import UserError
from accel_train.base.torch_private import cache_autograd_graphs, caches_autograd_graphs
from accel_train.config.schema import Config
from accel_train.runtime.guest import Guest
from accel_train.runtime.network import interface_to_peers

PREFERRED, STRICT = 1, 2
"""torch's levels of determinism: it warns of, or refuses, an operation that has no deterministic form."""


def make_accelerator(config: Config, guest: Guest) -> Accelerator:
    for engine in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if parse_flag_from_env(f"ACCELERATE_USE_{engine}"):
            raise UserError(f"The launch config turns on {engine}, which is not supported. Use DDP or FSDP2.")
    if config.cuda.allocator:
        _set_variable(guest, "PYTORCH_CUDA_ALLOC_CONF", config.cuda.allocator)
    # Under an FSDP launch config, transformers would leave the weights empty on all but the first process.
    if parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING"):
        _set_variable(guest, "FSDP_CPU_RAM_EFFICIENT_LOADING", "false")
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := interface_to_peers()):
        _set_variable(guest, "GLOO_SOCKET_IFNAME", interface)
    # Without cpu=True, several processes on a machine without GPUs would each train alone.
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    options = config.distributed
    if on_cpu and options.backend not in (None, "gloo", "mpi"):
        raise UserError(f"--distributed.backend {options.backend} does not run on CPU processes. Use gloo.")
    group = InitProcessGroupKwargs(timeout=timedelta(minutes=options.timeout_minutes))
    group.backend = options.backend or ("gloo" if on_cpu and int(os.environ.get("WORLD_SIZE", 1)) > 1 else "nccl")
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=options.find_unused_parameters,
        bucket_cap_mb=options.bucket_mb,
        gradient_as_bucket_view=options.bucket_views,
        broadcast_buffers=options.broadcast_buffers,
    )
    # Its optimizer searches the import path for this package twice in each step, which costs a small model a third.
    guest.change_attribute(accelerate.optimizer, "is_lomo_available", cache(accelerate.optimizer.is_lomo_available))
    for singleton in (PartialState, AcceleratorState, GradientState):
        guest.change(shared_state(singleton).copy, partial(_replace_shared_state, singleton), {})
    with _hidden_from_accelerate("ACCELERATE_USE_FSDP", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"):
        accelerator = Accelerator(
            cpu=on_cpu,
            mixed_precision=config.precision,
            step_scheduler_with_optimizer=False,  # or a prepared scheduler would step once per process
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1, sync_with_dataloader=False),
            kwargs_handlers=[ddp, group] if "WORLD_SIZE" in os.environ else [ddp],
        )
    launched = int(os.environ.get("WORLD_SIZE", accelerator.num_processes))
    if accelerator.num_processes != launched:
        raise UserError(
            f"{launched} processes were launched, but Accelerate sees {accelerator.num_processes}: they would train "
            "apart. Launch with one of the files in launch_configs/."
        )
    if accelerator.mixed_precision == "fp16" and accelerator.device.type == "cpu":
        # Accelerate ignores fp16 on a CPU, though torch can do it.
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    if accelerator.device.index not in (None, accelerator.local_process_index):
        # With one GPU per task, each sees its own as the first, and Accelerate would give DDP the local rank.
        _set_variable(guest, "ACCELERATE_BYPASS_DEVICE_MAP", "true")
    guest.use_device(accelerator.device)
    return accelerator


def _replace_shared_state(singleton: Any, values: dict[str, Any]) -> None:
    state = shared_state(singleton)
    # With several processes, PartialState describes their group, which lasts as long as they do.
    if singleton is not PartialState or not torch.distributed.is_initialized():
        state.clear()
    state.update(values)


def _set_variable(guest: Guest, name: str, value: str) -> None:
    def write(value: str | None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    guest.change(partial(os.environ.get, name), write, value)


@contextmanager
def _hidden_from_accelerate(*variables: str) -> Iterator[None]:
    """The loop works out accumulation from the batch sizes, and `fsdp.py` shards, on CPUs too."""
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def set_up_torch(config: Config, device: torch.device, guest: Guest) -> None:
    """Turn on what the config asks for. What the user's own code has turned on stays on."""
    wanted = STRICT if config.deterministic else PREFERRED if device.type == "cpu" else 0
    if wanted > torch.get_deterministic_debug_mode():
        guest.change(torch.get_deterministic_debug_mode, _set_determinism, wanted)
        guest.change_attribute(torch.utils.deterministic, "fill_uninitialized_memory", False)
    if device.type == "cuda":
        if config.deterministic and "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            _set_variable(guest, "CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if config.cuda.tf32:
            guest.change_attribute(torch.backends.cuda.matmul, "allow_tf32", True)
            guest.change_attribute(torch.backends.cudnn, "allow_tf32", True)
        if config.cuda.cudnn_benchmark or config.deterministic:
            guest.change_attribute(torch.backends.cudnn, "benchmark", config.cuda.cudnn_benchmark)
    # This cache of torch.compile can serve a graph with an earlier step's float baked in (PyTorch issue 197889).
    guest.change(caches_autograd_graphs, cache_autograd_graphs, False)


def _set_determinism(level: int) -> None:
    # Unlike set_deterministic_debug_mode, this tells Inductor too.
    torch.use_deterministic_algorithms(level > 0, warn_only=level == PREFERRED)
