"""Models that grow, shrink or thaw while they train."""

import torch
from torch import nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.name_globs import named_parameters
from accel_train.context import Run
from accel_train.task import Progress, defines


class ModelChanges:
    """Calls the task's `before_step`, and tells whether DDP, the optimizer and the EMA must look again."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._is_needed = defines(run.task, "before_step")
        self._remember()

    def _remember(self) -> None:
        self._known = {name: (p, p.shape, p.requires_grad) for name, p in named_parameters(self._model).items()}

    def before_step(self, progress: Progress) -> bool:
        if not self._is_needed:
            return False
        self._run.seed("before_step", progress.step)  # the same on every process
        with torch.no_grad():
            self._run.task.before_step(self._model, progress)
        current = named_parameters(self._model)
        if current.keys() != self._known.keys():
            raise UserError(
                f"before_step added or removed parameters ({shortlist(current.keys() ^ self._known.keys())}), which a "
                "resume could not rebuild. Create every parameter in build_model; before_step may then resize it."
            )
        has_changed = False
        for name, parameter in current.items():
            known, shape, was_trainable = self._known[name]
            is_replaced = parameter is not known or parameter.shape != shape
            if is_replaced and self._run.sharded_root:
                raise UserError(f"before_step replaced {name}, which does not work with sharding (FSDP2). Use DDP.")
            if name in self._run.frozen:
                parameter.requires_grad_(False)
            if parameter is known and parameter.shape != shape:
                self._renew(parameter)
            has_changed |= is_replaced or (parameter.requires_grad and not was_trainable)
        if has_changed:
            self._model.to(self._run.accelerator.device)
            self._remember()
        return has_changed

    def _renew(self, old: nn.Parameter) -> None:
        """After `p.data = larger`, autograd still expects the old shape of this object."""
        new = nn.Parameter(old.data, old.requires_grad)
        for module in self._model.modules():
            for name, parameter in list(module._parameters.items()):
                if parameter is old:
                    setattr(module, name, new)
