"""CUDA's rules for single operations: devices do not mix, the device has its own generator, and some wait."""

import re
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stand_in.sides import CPU, EITHER, GPU, HOST, put, side, side_of_call, tensors_in, wait

WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "_unique2", "unique_dim"}
WAITING |= {"unique_consecutive", "_linalg_check_errors"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
COPYING = {"copy_", "_foreach_copy_", "set_"}
NOT_DETERMINISTIC = re.compile(
    r"(_adaptive_avg_pool.d|adaptive_max_pool2d|avg_pool3d|grid_sampler_.d|upsample_(linear1|bicubic2)d|_ctc_loss)"
    r"_backward|nll_loss2d_forward|histc"
)
generator = torch.Generator()


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # they come back as operations on their plain tensors
        name, kwargs = operation.overloadpacket.__name__, dict(kwargs or {})
        inputs = tensors_in(args, kwargs)
        sides = [side(tensor) for tensor in inputs]
        where = _side_of_result(sides, kwargs.get("device"))
        if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
            kwargs["device"] = CPU
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False

        if name == "copy_" and {*sides} == {HOST, GPU} and not (len(args) > 2 and args[2]):
            wait("copy_")
        elif GPU in sides and operation.namespace == "aten" and name not in COPYING:
            _refuse_mixed_devices(operation, name, args, inputs)
            if name in WAITING:
                wait(name)
            if name == "repeat_interleave" and kwargs.get("output_size") is None:
                wait("repeat_interleave's total"), wait("repeat_interleave's check of the counts")
            is_strict = torch.get_deterministic_debug_mode() == 2
            if is_strict and NOT_DETERMINISTIC.fullmatch(name):
                raise RuntimeError(f"{name} does not have a deterministic implementation")

        draws = where == GPU and torch.Tag.nondeterministic_seeded in operation.tags
        if draws and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        with _device_generator() if draws else nullcontext():
            result = operation(*args, **kwargs)

        if not operation.is_view and name != "copy_" and operation.namespace != "c10d":
            for tensor in tensors_in(result):
                if name == "set_" or side(tensor) == EITHER or not any(tensor is given for given in inputs):
                    put(tensor, where)
        return result


def _side_of_result(sides, device):
    if device is not None and device.type == "cuda":
        return GPU
    if device is not None and side_of_call() == HOST:
        return HOST
    return GPU if GPU in sides else HOST if HOST in sides else side_of_call() or EITHER


def _refuse_mixed_devices(operation, name, args, inputs):
    on_host = [tensor for tensor in inputs if side(tensor) == HOST]
    if name in INDEXING and side(args[0]) != HOST:
        indices = tensors_in(args[1])
        if any(index.dtype == torch.bool or side(index) == HOST for index in indices):
            wait("index by a mask or from the host")
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
    takes_scalars = name not in ("stack", "cat") and not name.startswith(("_fused", "_amp"))
    writes_to_host = operation._schema.is_mutable and isinstance(args[0], torch.Tensor) and side(args[0]) == HOST
    if writes_to_host or any(tensor.ndim or not takes_scalars for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu in {operation}")


@contextmanager
def _device_generator():
    of_host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    yield
    generator.set_state(torch.get_rng_state())
    torch.set_rng_state(of_host)
