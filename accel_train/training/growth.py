"""Models that grow, shrink or unfreeze parts while they train."""

import operator
from typing import Any

import torch
from torch import nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import Hazard, warn_of
from accel_train.base.name_globs import named_parameters, plain_name
from accel_train.base.refused_pairs import RefusedPair
from accel_train.context import Run
from accel_train.model.ema import Ema
from accel_train.model.flat_model import FlatModel
from accel_train.model.meta_device import requiring_values
from accel_train.model.replicas import require_equal_replicas
from accel_train.model.statistics import statistics_in
from accel_train.optim.combined import unwrapped
from accel_train.optim.rows import take_move
from accel_train.task import Progress, defines

_form_of = operator.attrgetter("shape", "requires_grad")


class ModelChanges:
    """Calls the task's `before_step` and `after_step`, and notices when parameters were replaced or unfrozen."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._has_before_step, self._has_after_step = defines(run.task, "before_step"), defines(run.task, "after_step")
        self._known: dict[str, tuple[nn.Parameter, torch.Size, bool]] = {}
        self._remember()

    def _remember(self) -> None:
        self._flat = FlatModel(self._model)
        current = self._flat.parameters
        moves = {name: move for name, p in current.items() if (move := take_move(p)) and name in self._known}
        for name, move in moves.items():
            if move.origin() is not self._known[name][0]:
                raise UserError(f"before_step set {name} to with_rows of another tensor. Give it {name} itself.")
        self._moves, self._known = moves, {name: (p, p.shape, p.requires_grad) for name, p in current.items()}
        self._forms = list(map(_form_of, current.values()))

    def _is_as_known(self) -> bool:
        return self._flat.is_current() and list(map(_form_of, self._flat.parameters.values())) == self._forms

    def before_step(self, progress: Progress) -> bool:
        """Call the task's `before_step`. Returns whether DDP, the optimizer and the EMA must look again."""
        run = self._run
        if progress.step == 1:  # and not only at the first checkpoint, when hours are lost
            require_equal_replicas(run, self._model)
        if self._has_before_step:
            run.seed("before_step", progress.step)  # the same on every process
            with torch.no_grad(), requiring_values(run, self._model):
                run.task.before_step(self._model, progress)
        if self._is_as_known():
            return False
        run.built.statistics = statistics_in(self._model)
        current = named_parameters(self._model)
        if current.keys() != self._known.keys():
            raise UserError(
                f"before_step added or removed parameters ({shortlist(current.keys() ^ self._known.keys())}), which a "
                "resume could not rebuild. Create every parameter in build_model; before_step may then resize it."
            )
        has_changed = False
        for name, parameter in current.items():
            has_changed |= self._has_changed(name, parameter)
        if has_changed and run.built.sharded_root is None:  # FSDP would go on gathering the tensors that `to` replaces
            self._model.to(run.device)
        self._remember()
        return has_changed

    def _has_changed(self, name: str, parameter: nn.Parameter) -> bool:
        built, (known, shape, was_trainable) = self._run.built, self._known[name]
        is_replaced = parameter is not known or parameter.shape != shape
        if is_replaced and built.sharded_root:
            raise RefusedPair("sharded growth", name)
        if name in built.frozen:
            parameter.requires_grad_(False)
        if parameter is known and parameter.shape != shape:
            self._renew(parameter)
        is_newly_trainable = parameter.requires_grad and name not in built.ever_trainable
        if is_newly_trainable:
            built.ever_trainable.add(name)
            self._warn_if_in_eval_mode(name)
        # DDP can pass over a parameter that is frozen for a while, unless it was told that all are used.
        is_switched = (
            parameter.requires_grad != was_trainable and not self._run.config.distributed.find_unused_parameters
        )
        return is_replaced or is_newly_trainable or is_switched

    def _warn_if_in_eval_mode(self, name: str) -> None:
        modules = {plain_name(path): module for path, module in self._model.named_modules()}
        for part in self._run.built.in_eval_mode:
            is_in_eval_mode = name.startswith(f"{part}.") and not modules[part].training
            if is_in_eval_mode and any(modules[part].children()):
                hazard = Hazard(
                    "modes",
                    f"The part {part!r} trains from this step on, and is still in evaluation mode: without dropout, "
                    "and with fixed batch-norm statistics.",
                    "Call its train() where you unfreeze it. To keep single layers off, call their eval() after that.",
                )
                warn_of(hazard)

    def _renew(self, old: nn.Parameter) -> None:
        """After `p.data = larger`, autograd still expects the old shape of this object."""
        new = nn.Parameter(old.data, old.requires_grad)
        for module in self._model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if parameter is old:
                    setattr(module, name, new)

    def carry_over(self, optimizer: Any, ema: Ema) -> None:
        """Point the optimizer and the EMA at the new parameters. Rows that stayed keep their state."""
        unwrapped(optimizer).follow_model(self._moves)
        ema.follow_model(self._moves)

    def after_step(self, progress: Progress) -> None:
        """Call the task's `after_step`."""
        run = self._run
        if not self._has_after_step:
            return
        run.seed("after_step", progress.step)  # the same on every process
        with torch.no_grad():
            run.task.after_step(self._model, progress)
        if self._is_as_known():
            return
        current = {name: (id(p), p.shape) for name, p in named_parameters(self._model).items()}
        known = {name: (id(p), shape) for name, (p, shape, _) in self._known.items()}
        if current != known:
            changed = sorted({name for name, _ in current.items() ^ known.items()})
            raise UserError(
                f"after_step replaced or resized {shortlist(changed)}. Change values there, and shapes in before_step."
            )
