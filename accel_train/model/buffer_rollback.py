"""Undo what forward passes did to the model's buffers and the task's state."""

import copy

import torch
from torch import Tensor, nn

from accel_train.task import Task, defines

SMALL = 2**16


class Backup:
    """A forward pass with a NaN leaves it in batch norm's statistics, even if the step is then skipped."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._task = task if defines(task, "state_dict") else None
        self._model, self._may_change = model, defines(task, "before_step")
        self._modules = [module for module in model.modules() if module._buffers]
        self._saved: dict[tuple[nn.Module, str], tuple[Tensor, int, Tensor]] = {}

    def take(self) -> None:
        self._task_state = copy.deepcopy(self._task.state_dict()) if self._task else {}
        if self._may_change:
            self._modules = [module for module in self._model.modules() if module._buffers]
        earlier, self._saved = self._saved, {}
        targets, sources = [], []
        for module in self._modules:
            for name, buffer in module._buffers.items():
                if buffer is None:
                    continue
                known, version, kept = earlier.get((module, name), (None, -1, buffer))
                if known is not buffer or kept.shape != buffer.shape:
                    kept = buffer.detach().clone()
                # Batch norm writes without counting versions, so only a large buffer is trusted to be unchanged.
                elif buffer.numel() <= SMALL or version != buffer._version:
                    targets.append(kept)
                    sources.append(buffer)
                self._saved[module, name] = (buffer, buffer._version, kept)
        if targets:
            with torch.no_grad():
                torch._foreach_copy_(targets, sources)

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), (buffer, _, kept) in self._saved.items():
            # A cache that was built anew (rotary angles for a longer input) goes with attributes that stay changed.
            if module._buffers[name] is buffer or name not in module._non_persistent_buffers_set:
                module._buffers[name] = buffer.copy_(kept)
        if self._task:
            self._task.load_state_dict(self._task_state)
