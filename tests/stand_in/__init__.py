"""A stand-in for CUDA: CPU tensors that follow a GPU's rules, so that the device paths run on any machine.

After `install()`, torch reports CUDA devices. Mixing devices raises, the device has its own generator and autocast,
operations without a deterministic form say so, and `waits` counts by line each point where the host would wait for the
device. DDP and FSDP take their CUDA paths, on which they rebuild their arguments, and groups of NCCL take no host
tensors. It cannot show kernels, streams, NCCL, memory or speed. It stays for the life of its process.
"""

import importlib.util
import os
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from stand_in import calls, kernels, methods, sides
from stand_in.sides import waits as waits


def install():
    if torch.cuda.is_available():
        return
    for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"):
        importlib.import_module(name)  # while torch.cuda still tells the truth
    count = len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(","))
    sides.CUDA = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
    methods.replace_on(Tensor)
    _replace_cuda(count)
    _replace_distributed(count)
    if importlib.util.find_spec("triton"):  # its interpreter need not copy tensors to the host and back
        executor = importlib.import_module("triton.runtime.interpreter").GridExecutor
        executor._init_args_hst, executor._restore_args_dev = lambda _, *given: given, _giving()
    by_kind = torch._C._group_tensors_by_device_and_dtype
    torch._C._group_tensors_by_device_and_dtype = lambda *lists: {
        (group[0][0][0].device, dtype): group for (_, dtype), group in by_kind(*lists).items()
    }
    _keep_rules_in_recomputation()
    kernels.Kernels().__enter__()
    calls.Calls().__enter__()


def _keep_rules_in_recomputation():
    """`backward` is a call itself, and torch suspends a mode within one. So a second pass would lack autocast."""
    frame = torch.utils.checkpoint._CheckpointFrame
    make = frame.__init__

    def make_with_rules(self, recompute, *more, **options):
        def with_rules(*arguments):
            with calls.Calls():
                return recompute(*arguments)

        make(self, with_rules, *more, **options)

    frame.__init__ = make_with_rules


class _Stream(torch.cpu.Stream):
    def record_event(self, event=None):
        return torch.cpu.Event()

    def wait_event(self, event):
        pass

    def is_capturing(self):
        return False


class _Event(torch.cpu.Event):
    def __init__(self, **_):
        pass

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class _Graph:
    def replay(self):
        """Nothing: the capture has run the work once."""


def _giving(value=None):
    return lambda *_, **__: value


def _replace_cuda(count):
    stream, generator = _Stream(), kernels.generator
    constants = {
        "is_available": True,
        "device_count": count,
        "current_device": sides.CUDA.index,
        "is_bf16_supported": True,
        "current_stream": stream,
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
        "mem_get_info": (2**20, 2**20),
        "get_device_name": "stand-in",
        "get_device_capability": (8, 0),
        "device": nullcontext(),
        "stream": nullcontext(),
        "graph": nullcontext(),
        **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats")),
    }
    vars(torch.cuda).update({name: _giving(value) for name, value in constants.items()})
    vars(torch.cuda).update(
        _initialized=True,
        Stream=_Stream,
        synchronize=lambda *_: sides.wait("synchronize"),
        Event=_Event,
        CUDAGraph=_Graph,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda *_: generator.get_state(),
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state=lambda state, *_: generator.set_state(state),
        set_rng_state_all=lambda states: generator.set_state(states[0]),
    )
    torch.cuda.nvtx.range = _giving(nullcontext())
    torch.accelerator.current_accelerator = _giving(torch.device("cuda"))
    torch.accelerator.current_stream = _giving(stream)


def _replace_distributed(count):
    start, wrap = dist.init_process_group, torch.nn.parallel.DistributedDataParallel.__init__

    def wrap_on_visible_device(self, module, device_ids=None, **options):
        if device_ids and device_ids[0] >= count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        wrap(self, module, device_ids=device_ids, **options)

    def start_on_gloo(backend=None, **options):
        start("gloo", **options)
        calls.NCCL_GROUPS.extend([dist.group.WORLD] if backend == "nccl" else [])

    def new_group_on_gloo(ranks=None, timeout=None, backend=None, **options):
        group = new_group(ranks, timeout, "gloo", **options)
        inherits = backend is None and dist.group.WORLD in calls.NCCL_GROUPS
        calls.NCCL_GROUPS.extend([group] if inherits or backend == "nccl" else [])
        return group

    new_group = dist.new_group
    dist.init_process_group = start_on_gloo
    dist.new_group = dist.distributed_c10d.new_group = new_group_on_gloo
    torch.nn.parallel.DistributedDataParallel.__init__ = wrap_on_visible_device
