"""Set up Accelerate and torch so that they do what the launch says."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import accelerate.optimizer
import torch
import torch._functorch.config
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import GradientAccumulationPlugin, parse_flag_from_env

from accel_train.base.errors import UserError
from accel_train.config.schema import Config


def make_accelerator(config: Config) -> Accelerator:
    for engine in ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"):
        if parse_flag_from_env(f"ACCELERATE_USE_{engine}"):
            raise UserError(f"The launch config turns on {engine}, which is not supported. Use DDP or FSDP2.")
    if config.cuda.allocator:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = config.cuda.allocator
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
    accelerate.optimizer.is_lomo_available = lambda: False
    AcceleratorState._reset_state()  # it is a singleton, and an earlier phase may have had another precision
    with _hidden_from_accelerate("ACCELERATE_USE_FSDP", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"):
        accelerator = Accelerator(
            cpu=on_cpu,
            mixed_precision=config.precision,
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
    return accelerator


@contextmanager
def _hidden_from_accelerate(*variables: str) -> Iterator[None]:
    """The loop works out accumulation from the batch sizes, and `sharding.py` shards, on CPUs too."""
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def torch_settings(config: Config, device: torch.device) -> Iterator[None]:
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    if config.deterministic or device.type == "cpu":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=not config.deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.cuda.tf32
        torch.backends.cudnn.benchmark = config.cuda.cudnn_benchmark
    try:
        # This cache of torch.compile can serve a graph with an earlier step's float baked in (PyTorch issue 197889).
        with torch._functorch.config.patch(enable_autograd_cache=False):
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
