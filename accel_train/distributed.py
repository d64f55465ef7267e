"""Start Accelerate so that it does what the launch says, and let the processes talk on the host."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import accelerate.optimizer
import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import GradientAccumulationPlugin, parse_flag_from_env

from accel_train import launcher
from accel_train.config import Config
from accel_train.errors import UserError

Result = TypeVar("Result")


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


def share_out_threads() -> None:
    if launcher.user_chose_threads() or not (launcher.is_launched() or "LOCAL_WORLD_SIZE" in os.environ):
        return
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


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
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)


@cache
def _host_group(timeout_minutes: float) -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(minutes=timeout_minutes))


def leave_process_groups() -> None:
    """Gloo's threads must let go of their last tensors while Python still runs, or the process aborts as it exits."""
    if dist.is_initialized():
        time.sleep(0.2)  # which also lets a slower peer read the last message before its connection closes
        _host_group.cache_clear()
        dist.destroy_process_group()
        gc.collect()


class Peers:
    """Collectives on the host, which never wait for a device. Every process must make the same calls in order."""

    def __init__(self, config: Config) -> None:
        state = PartialState()
        self.rank, self.count = state.process_index, state.num_processes
        self.is_main = self.rank == 0
        self._is_local_main = state.is_local_main_process
        self._group = _host_group(config.distributed.timeout_minutes) if self.count > 1 else None

    def gather(self, value: Result) -> list[Result]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self._group)
        return values

    def largest(self, values: list[float]) -> list[float]:
        if self.count == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def wait(self) -> None:
        self.largest([0.0])

    def on_main(self, function: Callable[[], Result]) -> Result:
        """Call it on the main process, and give every process its result or its `UserError`."""
        if self.count == 1:
            return function()
        outcome: Any = None
        try:
            outcome = function() if self.is_main else None
        except UserError as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def local_main_first(self, function: Callable[[], Result]) -> Result:
        if not self._is_local_main:
            self.wait()
        result = function()
        if self._is_local_main:
            self.wait()
        return result
