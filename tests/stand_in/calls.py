"""CUDA's rules for calls of torch's functions: the `device` argument, autocast, and what NCCL takes."""

import re
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from stand_in import sides
from stand_in.sides import CPU, GPU, HOST, calling_on, put, side, tensors_in

HEADER = (Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h").read_text()


def _listed(macro):
    """The operations in one of the lists from which torch builds CUDA's autocast."""
    bodies = re.findall(rf"define AT_FORALL_{macro}\(_\)((?:.*\\\n)*.*)", HEADER)
    return {operation for body in bodies for operation in re.findall(r"_\((\w+)", body)}


NARROWED, PROMOTED = _listed("LOWER_PRECISION_FP"), _listed("PROMOTE")
WIDENED = _listed(r"FP32\w*") | {"norm", "cross_entropy", "normalize"}

NCCL_GROUPS = []
"""The process groups that were made with NCCL alone, or have inherited it. They take no tensor of the host."""


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", "").strip("_"), dict(kwargs or {})
        if name in ("get", "set", "parse_to"):
            return function(*args, **kwargs)
        is_on_gpu = any(side(tensor) == GPU for tensor in tensors_in(args, kwargs))
        is_collective = "distributed_c10d" in (getattr(function, "__module__", None) or "")
        if is_collective and not is_on_gpu and (kwargs.get("group") or torch.distributed.group.WORLD) in NCCL_GROUPS:
            raise RuntimeError("No backend type associated with device type cpu")

        names_device = kwargs.get("device") is not None and name != "to"
        if kwargs.get("device") is not None:
            is_on_gpu = isinstance(kwargs["device"], int) or torch.device(kwargs["device"]).type == "cuda"
        if is_on_gpu and names_device:
            kwargs["device"] = CPU
        if is_on_gpu and name in ("tensor", "as_tensor"):  # made on the host, and copied
            return function(*args, **kwargs).to(sides.CUDA)
        if is_on_gpu and name == "new_tensor":
            return put(function(*args, **kwargs), HOST).to(sides.CUDA)
        if is_on_gpu and torch.is_autocast_enabled("cuda"):
            args, kwargs = _autocast(name, (args, kwargs))

        with calling_on(None if name in ("backward", "grad") else GPU if is_on_gpu else HOST):
            result = function(*args, **kwargs)
        return put(result, GPU) if is_on_gpu and names_device and isinstance(result, torch.Tensor) else result


def _autocast(name, arguments):
    if name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")
    is_wide = name in WIDENED or (name in PROMOTED and torch.float32 in {t.dtype for t in tensors_in(arguments)})
    if not (is_wide or name in NARROWED):
        return arguments
    dtype = torch.float32 if is_wide else torch.get_autocast_dtype("cuda")
    return tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() and t.itemsize < 8 else t, arguments
    )
