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
    total = run.accelerator.clip_grad_norm_(combined.parameters, limit) if limit else gradient_norm(run, combined)
    return name_norms(total, clip_modules(run, combined))


def name_norms(total: Tensor, by_module: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"grad_norm": gathered(total)} | {f"grad_norm/{name}": norm for name, norm in by_module.items()}


def gradient_norm(run: Run, optimizer: CombinedOptimizer) -> Tensor:
    """Unscale the gradients and return their total norm, in a third of the time that clipping at infinity takes."""
    run.accelerator.unscale_gradients()
    gradients = [gradient for parameter in optimizer.parameters if (gradient := parameter.grad) is not None]
    gradients = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    return total_norm(gradients) if gradients else torch.zeros(())


def clip_modules(run: Run, optimizer: CombinedOptimizer) -> dict[str, Tensor]:
    """Clip unscaled gradients by --optim.clip-modules, and return each norm as it was before."""
    limits = run.config.optim.clip_modules
    return {
        pattern: gathered(nn.utils.clip_grad_norm_(parameters, limits[pattern]))
        for pattern, parameters in optimizer.clipped_modules.items()
    }
