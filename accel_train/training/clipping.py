"""Gradient norms and clipping."""

from typing import Any

import torch
from torch import Tensor, nn

from accel_train.base.torch_private import total_norm
from accel_train.context import Run
from accel_train.optim.combined import CombinedOptimizer, unwrapped
from accel_train.runtime.shards import gathered


def clip_gradients(run: Run, optimizer: Any) -> dict[str, Tensor]:
    """Unscale fp16 gradients, and clip them by --optim.clip and then by --optim.clip-modules.

    Returns each norm as it was before that clipping, under its name in the log. Collective if sharded.
    """
    combined, limit = unwrapped(optimizer), run.config.optim.clip
    total = run.accelerator.clip_grad_norm_(combined.parameters, limit) if limit else _gradient_norm(run, combined)
    norms = {"grad_norm": gathered(total) if run.built.sharded_root else total}
    for pattern, parameters in combined.clipped_modules.items():
        norm = nn.utils.clip_grad_norm_(parameters, run.config.optim.clip_modules[pattern])
        norms[f"grad_norm/{pattern}"] = gathered(norm)
    return norms


def _gradient_norm(run: Run, optimizer: CombinedOptimizer) -> Tensor:
    """Unscale the gradients and return their total norm, in a third of the time that clipping at infinity takes."""
    run.accelerator.unscale_gradients()
    gradients = [
        gradient.coalesce().values() if gradient.is_sparse else gradient
        for parameter in optimizer.parameters
        if (gradient := parameter.grad) is not None
    ]
    return total_norm(gradients) if gradients else torch.zeros(())
