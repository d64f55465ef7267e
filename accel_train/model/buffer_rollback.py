"""Undo what forward passes did to the model's buffers and the task's state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from accel_train.base.batches import leaves_of
from accel_train.base.torch_private import buffers_of, copy_all, is_persistent
from accel_train.model.flat_model import FlatModel
from accel_train.task import Task, defines


class BufferRollback:
    """A forward pass with a NaN leaves it in batch norm's statistics, even if the step is then skipped."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self._task = task if defines(task, "state_dict") else None
        self._model = model
        self._list_buffers()
        self._saved: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}

    def _list_buffers(self) -> None:
        self._flat = FlatModel(self._model)
        self._tables = [(module, buffers_of(module)) for module in self._flat.modules]

    def take(self) -> None:
        """Copies every buffer: batch norm and `.data` write without a trace, so none can be known to be unchanged."""
        self._task_state = copy.deepcopy(self._task.state_dict()) if self._task else {}
        if not self._flat.is_current():
            self._list_buffers()
        earlier, self._saved = self._saved, {}
        targets, sources = [], []
        for module, table in self._tables:
            for name, buffer in table.items():
                if buffer is None:
                    continue
                known, kept = earlier.get((module, name), (None, buffer))
                if known is not buffer or kept.shape != buffer.shape or buffer.layout != torch.strided:
                    kept = buffer.detach().clone()
                else:
                    targets.append(kept)
                    sources.append(buffer)
                self._saved[module, name] = (buffer, kept)
        if targets:
            with torch.no_grad():
                copy_all(targets, sources)

    def changed(self) -> list[str]:
        """The names of the persistent buffers that differ from their copies. Waits for the device."""
        names = {module: f"{name}." if name else "" for name, module in self._model.named_modules()}
        return [
            names[module] + name
            for (module, name), (_, kept) in self._saved.items()
            if is_persistent(module, name) and not _is_same(buffers_of(module)[name], kept)
        ]

    def has_task_changed(self) -> bool:
        if not self._task:
            return False
        now, kept = self._task.state_dict(), self._task_state
        try:
            torch.testing.assert_close(now, kept, rtol=0, atol=0, equal_nan=True)
        except TypeError:  # it holds strings
            if repr(now) != repr(kept):
                return True
            # A tensor's repr rounds, and leaves out the middle of a long one.
            pairs = zip(leaves_of(now), leaves_of(kept), strict=True)
            return not all(_is_same(own, was) for own, was in pairs if isinstance(was, Tensor))
        except (AssertionError, ValueError):
            return True
        return False

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), (buffer, kept) in self._saved.items():
            # A cache that was built anew (rotary angles for a longer input) goes with attributes that stay changed.
            if buffers_of(module)[name] is buffer or is_persistent(module, name):
                # Quantisation's observers resize theirs in place, and an expanded buffer cannot be written to.
                if buffer.shape != kept.shape or buffer.layout != torch.strided or 0 in buffer.stride():
                    buffer.data = kept.clone()
                else:
                    buffer.copy_(kept)
                buffers_of(module)[name] = buffer
        if self._task:
            self._task.load_state_dict(self._task_state)


def _is_same(buffer: Tensor | None, kept: Tensor) -> bool:
    if buffer is None or buffer.shape != kept.shape or buffer.dtype != kept.dtype:
        return False
    return buffer.layout != torch.strided or bool(torch.isclose(buffer, kept, rtol=0, atol=0, equal_nan=True).all())


@contextmanager
def rolled_back(task: Task, model: nn.Module) -> Iterator[None]:
    """Whatever forward passes within it do to buffers and to the task's state is undone."""
    rollback = BufferRollback(task, model)
    rollback.take()
    try:
        yield
    finally:
        rollback.restore()
