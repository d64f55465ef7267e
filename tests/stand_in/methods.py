"""The methods of a tensor that tell or change its device."""

import torch

from stand_in import sides
from stand_in.sides import CPU, GPU, HOST, put, side, wait

REAL = torch._C.TensorBase


def replace_on(cls):
    cls.device = property(lambda tensor: sides.CUDA if side(tensor) == GPU else REAL.device.__get__(tensor))
    cls.is_cuda = property(lambda tensor: side(tensor) == GPU)
    cls.is_cpu = property(lambda tensor: side(tensor) != GPU and not tensor.is_meta)
    cls.to, cls.numpy, cls.tolist, cls.pin_memory = to, numpy, tolist, pin_memory
    cls.cpu = lambda tensor: tensor.to(CPU)
    cls.cuda = lambda tensor, *_, **__: tensor.to(sides.CUDA)
    cls.record_stream = lambda *_: None


def to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    device = args[0].device if args and isinstance(args[0], torch.Tensor) else device
    if device is not None and device.type == "meta":
        return REAL.to(tensor, *args, **kwargs)
    origin = side(tensor)
    goal = origin if device is None else GPU if device.type == "cuda" else HOST
    crosses = {origin, goal} == {HOST, GPU}
    if crosses and not non_blocking:
        wait(f"copy to {goal}")
    with torch._C.DisableTorchFunction():
        moved = REAL.to(
            tensor, dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format
        )
    return put(moved, goal)


def numpy(tensor, force=False):
    if side(tensor) == GPU and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return REAL.numpy(tensor, force=force)


def tolist(tensor):
    if side(tensor) == GPU:
        wait("tolist")
    with torch._C.DisableTorchFunction():
        return REAL.tolist(tensor)


def pin_memory(tensor, device=None):
    if side(tensor) == GPU or tensor.layout != torch.strided:
        raise RuntimeError("cannot pin this tensor: only dense CPU tensors can be pinned")
    return tensor.clone()
