"""Where a tensor is, which its storage remembers, and where the host waits for the device."""

import re
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

HOST, GPU = "host", "gpu"
EITHER = "either"
"""Made inside torch's C++, where the device that was asked for is not seen."""
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)

waits = Counter()
_call = threading.local()


def side(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)
    with torch._C.DisableTorchFunction():
        has_storage = tensor.layout == torch.strided and not tensor.is_meta and torch._C._has_storage(tensor)
        return getattr(tensor.untyped_storage(), "side", HOST) if has_storage else EITHER


def put(tensor, where):
    with torch._C.DisableTorchFunction():
        if tensor.layout == torch.strided:
            getattr(tensor, "_local_tensor", tensor).untyped_storage().side = where
    return tensor


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def wait(why):
    """Count a wait under the first line that is not a library's."""
    frame = sys._getframe()
    while frame.f_back and re.search(r"site-packages|stand_in|/lib/python", frame.f_code.co_filename):
        frame = frame.f_back
    waits[f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno} {why}"] += 1


def side_of_call():
    """Of the torch function that is running, whose inner tensors are made there."""
    return getattr(_call, "side", None)


@contextmanager
def calling_on(where):
    before, _call.side = side_of_call(), where
    try:
        yield
    finally:
        _call.side = before
