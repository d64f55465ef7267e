"""The options of the optimizers' parameter groups: who sets them, what is logged, and what a checkpoint keeps."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from accel_train.base.errors import UserError, no_match
from accel_train.config.schema import Schedule
from accel_train.context import Run
from accel_train.optim.schedules import factor, is_constant
from accel_train.task import Progress

Group = dict[str, Any]
Changes = dict[str, list[Any]]
"""For each option that training has changed: its value as built, and now."""

BETAS = ("beta1", "beta2")
NOT_OPTIONS = ("params", "param_names")


@dataclass
class _Followed:
    """A learning rate, or another option that has a schedule."""

    group: int
    option: str
    logged_as: str
    schedule: Schedule | None
    base: float
    written: float
    used: float


class GroupOptions:
    """Sets the options that have a schedule, and leaves the others to whoever changes them.

    A change between `apply` and the optimizer's step holds for that step, so a loop can scale the scheduled rate.
    A change at any other time stays, as in plain PyTorch; it is refused if a schedule would overwrite it.
    """

    def __init__(self, run: Run, optimizer: torch.optim.Optimizer, names: list[str]) -> None:
        self._run, self._optimizer = run, optimizer
        self._built = [_options_of(group) for group in optimizer.param_groups]
        self.with_scheduler: set[int] = set()
        """The numbers of the groups that a scheduler of the task's drives."""
        self._followed = list(self._follow(names))
        self._is_use_noted = False

    def _follow(self, names: list[str]) -> Iterator[_Followed]:
        schedules, known = self._run.option_schedules, set()
        for number, (name, group) in enumerate(zip(names, self._optimizer.param_groups, strict=True)):
            for option, value in _numbers_of(group).items():
                known |= {option, f"{option}/{name}"}
                schedule = schedules.get(f"{option}/{name}", schedules.get(option))
                if schedule:
                    logged_as = option if name == "default" or len(names) == 1 else f"{option}/{name}"
                    yield _Followed(
                        number, option, logged_as, None if is_constant(schedule) else schedule, *[value] * 3
                    )
        for option, schedule in schedules.items():
            if option == "lr" and option not in known and not is_constant(schedule):
                raise UserError(
                    "The optimizer has no learning rate, so --optim.schedule and --optim.warmup would do nothing."
                )
            if option != "lr" and option not in known:
                raise no_match("--optim.schedules: the option", option, sorted(known))

    def scheduled_rates(self) -> set[int]:
        """The numbers of the groups whose learning rate follows a schedule."""
        return {entry.group for entry in self._followed if entry.option == "lr" and entry.schedule}

    def apply(self, progress: Progress) -> None:
        groups, self._is_use_noted = self._optimizer.param_groups, False
        for entry in self._followed:
            group = groups[entry.group]
            value = entry.base = self._standing_base(entry, group)
            if entry.schedule:
                value *= factor(entry.schedule, progress, self._run.state)
            if value != _read(group, entry.option):
                _write(group, entry.option, value)
            entry.written = entry.used = value

    def _standing_base(self, entry: _Followed, group: Group) -> float:
        now = _read(group, entry.option)
        has_scheduler = not entry.schedule and entry.option == "lr" and "initial_lr" in group
        if not has_scheduler and (now == entry.used or math.isclose(now, entry.written, rel_tol=1e-6)):
            return entry.base
        if entry.schedule:
            raise UserError(
                f"Your own code changed {entry.logged_as} from {entry.used:g} to {now:g} between two steps, and its "
                "schedule (--optim.schedule, --optim.warmup or --optim.schedules) would overwrite that. Keep one of "
                "the two. A torch scheduler belongs in the task's build_scheduler."
            )
        return now

    def note_use(self) -> None:
        """At the optimizer's step."""
        if not self._is_use_noted:
            groups, self._is_use_noted = self._optimizer.param_groups, True
            for entry in self._followed:
                entry.used = _read(groups[entry.group], entry.option)

    def take_used(self) -> dict[str, float]:
        """The values that this step used, under their names in the log."""
        self.note_use()  # a step that was skipped has not
        self._is_use_noted = False
        for entry in self._followed:
            if entry.group in self.with_scheduler and entry.option == "lr" and entry.used != entry.written:
                # A scheduler computes the next rate from the standing one, so an edit for this step must go.
                _write(self._optimizer.param_groups[entry.group], entry.option, entry.written)
        return {entry.logged_as: entry.used for entry in self._followed}

    def standing(self) -> dict[str, float]:
        return {e.logged_as: _read(self._optimizer.param_groups[e.group], e.option) for e in self._followed}

    def changes(self) -> list[Changes]:
        """For each group. What follows from the config is left out, so that an accepted change of it takes effect."""
        groups = self._optimizer.param_groups
        now = [_options_of(group) for group in groups]
        for entry in self._followed:
            _write(
                now[entry.group],
                entry.option,
                entry.base if entry.schedule else self._standing_base(entry, groups[entry.group]),
            )
        return [
            {name: [built.get(name), value] for name, value in options.items() if not _is_same(built.get(name), value)}
            for built, options in zip(self._built, now, strict=True)
        ]

    def restore(self, changes: list[Changes]) -> None:
        for group, built, changed in zip(self._optimizer.param_groups, self._built, changes, strict=True):
            for name, (was_built, value) in changed.items():
                if _is_same(was_built, built.get(name)):
                    group[name] = value.to(group[name].device) if isinstance(group.get(name), Tensor) else value
        self.accept_current()

    def accept_current(self) -> None:
        """Take the values as they stand for those of the last step."""
        groups = self._optimizer.param_groups
        for entry in self._followed:
            entry.written = entry.used = _read(groups[entry.group], entry.option)
            entry.base = entry.base if entry.schedule else entry.used


def _options_of(group: Group) -> Group:
    """A copy, since optimizers may change tensors and lists in place."""
    options = {name: value for name, value in group.items() if name not in NOT_OPTIONS}
    return {
        name: copy.deepcopy(value)
        if isinstance(value, Tensor)
        else copy.copy(value)
        if isinstance(value, list | dict)
        else value
        for name, value in options.items()
    }


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return type(first) is type(second) and torch.equal(first.cpu(), second.cpu())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return first is second or (first == second) is True or bool(isinstance(first, Real) and first == second)


def _numbers_of(group: Mapping[str, Any]) -> dict[str, float]:
    options = dict(group) | dict(zip(BETAS, group.get("betas") or (), strict=False))
    return {
        name: float(value)
        for name, value in options.items()
        if (isinstance(value, Real) and not isinstance(value, bool))
        or (isinstance(value, Tensor) and value.numel() == 1)
    }


def _read(group: Group, option: str) -> float:
    return float(group[option] if option in group else group["betas"][BETAS.index(option)])


def _write(group: Group, option: str, value: float) -> None:
    if option not in group:
        group["betas"] = tuple(
            value if name == option else old for name, old in zip((*BETAS, None, None), group["betas"], strict=False)
        )
    elif isinstance(group[option], Tensor):
        group[option].fill_(value)  # in place, since a compiled or captured step holds on to it
    else:
        group[option] = value
