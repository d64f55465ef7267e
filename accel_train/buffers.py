"""Undo what forward passes did to the model's buffers."""

import torch
from torch import Tensor, nn

SMALL = 2**16


class BufferBackup:
    """A forward pass with a NaN leaves it in batch norm's statistics, even if the step is then skipped."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if module._buffers]
        self._saved: dict[tuple[nn.Module, str], tuple[Tensor, int, Tensor]] = {}

    @torch.no_grad()
    def take(self) -> None:
        targets, sources = [], []
        for module in self._modules:
            for name, buffer in module._buffers.items():
                if buffer is None:
                    continue
                known, version, copy = self._saved.get((module, name), (None, -1, buffer))
                if known is not buffer or copy.shape != buffer.shape:
                    copy = buffer.clone()
                # Batch norm writes without counting versions, so only a large buffer is trusted to be unchanged.
                elif buffer.numel() <= SMALL or version != buffer._version:
                    targets.append(copy)
                    sources.append(buffer)
                self._saved[module, name] = (buffer, buffer._version, copy)
        if targets:
            torch._foreach_copy_(targets, sources)

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), (buffer, _, copy) in self._saved.items():
            module._buffers[name] = buffer.copy_(copy)
