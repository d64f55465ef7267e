"""Small constants on the device, without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def beside(tensor: Tensor, values: Any) -> Tensor:
    """The values on that tensor's device. `new_tensor` and a plain `to` would first wait for all queued work."""
    return torch.as_tensor(values).to(tensor.device, non_blocking=tensor.is_cuda)
