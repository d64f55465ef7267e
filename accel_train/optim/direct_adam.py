"""Adam's fused kernel, called directly: for a small model, torch's bookkeeping takes longer than the kernel."""

import torch
from torch.nn import Parameter

from accel_train.base.torch_private import fused_adam, has_step_hooks


def step_directly(optimizer: torch.optim.Optimizer) -> bool:
    """Take the step that `optimizer.step()` would, to the same bits, or return False where it has more to do.

    Nothing is remembered between calls, so state, options and parameters that a loop has replaced are the ones used.
    """
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or len(optimizer.param_groups) != 1:
        return False
    [group] = optimizer.param_groups
    if not group["fused"] or group["amsgrad"] or isinstance(group["lr"], torch.Tensor) or has_step_hooks(optimizer):
        return False
    parameters, by_id = group["params"], {id(p): state for p, state in optimizer.state.items()}  # hashing is slow
    gradients, states = [p.grad for p in parameters if p.grad is not None], list(map(by_id.get, map(id, parameters)))
    kinds = {(type(p), p.device, p.dtype) for p in parameters}
    if len(gradients) < len(parameters) or not all(states) or len(kinds) != 1 or type(parameters[0]) is not Parameter:
        return False
    fused_adam(group, gradients, states)  # type: ignore[arg-type]
    return True
