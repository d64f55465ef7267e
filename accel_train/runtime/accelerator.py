"""Set up Accelerate and torch so that they do what the launch says."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any, get_args

import accelerate.optimizer
import psutil
import torch
from accelerate import Accelerator, AutocastKwargs, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import GradientAccumulationPlugin, parse_flag_from_env

from accel_train.base.accelerate_private import Kind, given_to, shared_state
from accel_train.base.errors import UserError
from accel_train.base.torch_private import AUTOGRAD_COMPILER
from accel_train.config.schema import Config
from accel_train.runtime.guest import Guest
from accel_train.runtime.root import release_roots

PREFERRED, STRICT = 1, 2
"""torch's levels of determinism: it warns of, or refuses, an operation that has no deterministic form."""
VIRTUAL = ("docker", "virbr", "br-", "cni", "flannel")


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
    states = [shared_state(singleton) for singleton in (PartialState, AcceleratorState, GradientState)]
    guest.change(lambda: list(map(dict.copy, states)), partial(_replace_shared_states, states), [{}, {}, {}])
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
    if accelerator.native_amp and _autocast_cache_loses_gradients():
        accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
    if accelerator.device.index not in (None, accelerator.local_process_index):
        # With one GPU per task, each sees its own as the first, and Accelerate would give DDP the local rank.
        _set_variable(guest, "ACCELERATE_BYPASS_DEVICE_MAP", "true")
    guest.use_device(accelerator.device)
    if accelerator.scaler is not None:
        multiply_loss_scale(accelerator, 1 / accelerator.num_processes)
    return accelerator


@cache
def _autocast_cache_loses_gradients() -> bool:
    """torch 2.9 keeps a weight's cast from a pass without gradients, and trains on that (PyTorch issue 112583)."""
    weight = torch.ones(1, 1, device="cpu", requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), torch.enable_grad():
        with torch.no_grad():
            torch.mm(weight, weight)
        return not torch.mm(weight, weight).requires_grad


def multiply_loss_scale(accelerator: Accelerator, factor: float) -> None:
    """DDP divides by the number of processes after the backward pass, so each has that share of fp16's scale.

    The same gradients then overflow on any number.
    """
    state = accelerator.scaler.state_dict()
    accelerator.scaler.load_state_dict(state | {"scale": state["scale"] * factor})


def _replace_shared_states(states: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
    for state, content in zip(states, contents, strict=True):
        # With several processes, PartialState describes their group, which lasts as long as they do.
        if state is not states[0] or not torch.distributed.is_initialized():
            state.clear()
        state.update(content)


def empty_accelerator(accelerator: Accelerator) -> None:
    """Drop all that it holds, without the full garbage collection of its own `free_memory`."""
    release_roots(accelerator)
    for kind in get_args(Kind):
        given_to(accelerator, kind).clear()
    accelerator.trackers.clear()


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
        tells_inductor = config.compile or config.deterministic
        write = _set_determinism if tells_inductor else torch.set_deterministic_debug_mode
        guest.change(torch.get_deterministic_debug_mode, write, wanted)
        guest.change_attribute(torch.utils.deterministic, "fill_uninitialized_memory", False)
    if device.type == "cuda":
        if config.deterministic and "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            _set_variable(guest, "CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if config.cuda.tf32:
            _allow_tf32(guest, torch.backends.cuda.matmul, [torch.backends.cuda.matmul])
            _allow_tf32(guest, torch.backends.cudnn, [torch.backends.cudnn.conv, torch.backends.cudnn.rnn])  # type: ignore[attr-defined]
        if config.cuda.cudnn_benchmark or config.deterministic:
            guest.change_attribute(torch.backends.cudnn, "benchmark", config.cuda.cudnn_benchmark)
    # This cache of torch.compile can serve a graph with an earlier step's float baked in (PyTorch issue 197889).
    guest.change_attribute(AUTOGRAD_COMPILER, "enable_autograd_cache", False)


def _allow_tf32(guest: Guest, library: Any, operations: list[Any]) -> None:
    """torch has an older switch and newer ones, and refuses to read the older while they disagree. So both are set."""

    def write(precisions: list[str]) -> None:
        library.allow_tf32 = set(precisions) == {"tf32"}
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision

    guest.change(lambda: [operation.fp32_precision for operation in operations], write, ["tf32"] * len(operations))


def _set_determinism(level: int) -> None:
    # Unlike set_deterministic_debug_mode, this tells Inductor too.
    torch.use_deterministic_algorithms(level > 0, warn_only=level == PREFERRED)


def interface_to_peers() -> str | None:
    """None on one machine. Gloo would take the host name's address, which many systems map to 127.0.1.1."""
    main, world_size = os.environ.get("MASTER_ADDR"), os.environ.get("WORLD_SIZE")
    if not main or main == "localhost" or main.startswith("127.") or os.environ.get("LOCAL_WORLD_SIZE") == world_size:
        return None
    is_up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    interfaces = {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and name in is_up and not ipaddress.ip_address(address.address).is_loopback
    }
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
            route.connect((main, int(os.environ.get("MASTER_PORT", 1))))  # which sends nothing
            own = route.getsockname()[0]
    except OSError:  # IPv6, or a name that torch will complain of
        return None
    # The main machine may know its own name as a loopback address, and then has no route to go by.
    return interfaces.get(own) or next((name for name in interfaces.values() if not name.startswith(VIRTUAL)), None)
