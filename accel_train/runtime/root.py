"""The one module that DDP, FSDP and autocast wrap, so that they see all that the task does with its model."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from accel_train.base.accelerate_private import forget_autocast, given_to
from accel_train.runtime.prepared import SavedApart


class Root(SavedApart, nn.Module):
    """Holds the model. Its forward pass is `objective`, which gets this module first."""

    objective: Callable[..., Any]

    def __init__(self, model: nn.Module, accelerator: Accelerator, has_unused: bool = False) -> None:
        super().__init__()
        self.model = model
        # Never trained. It gives DDP a gradient to wait for when every term of a micro-batch is empty.
        # One element per process, so that each holds one when it is sharded.
        self.anchor = nn.Parameter(torch.zeros(accelerator.num_processes, device=accelerator.device))
        # Or DDP warns, at length and on every process, that it found no unused parameter.
        self.unused = nn.Parameter(torch.zeros_like(self.anchor)) if has_unused else None

    def forward(self, *arguments: Any) -> Any:
        return self.objective(self, *arguments)


def root_of(objective: nn.Module) -> Root:
    """From what `wrap_objective` gave."""
    return objective if isinstance(objective, Root) else objective.module  # type: ignore[return-value]


def release_roots(accelerator: Accelerator) -> None:
    """Or Accelerate would keep an earlier wrapper alive, with its buckets and its parameters."""
    models = given_to(accelerator, "models")
    for prepared in list(models):
        if isinstance(root := accelerator.unwrap_model(prepared, keep_torch_compile=False), Root):
            forget_autocast(root)
            models.remove(prepared)
