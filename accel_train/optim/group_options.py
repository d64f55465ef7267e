"""The one owner of the rates and other options in the optimizers' groups: it sets, reports and saves them."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel_train.base.errors import UserError, no_match
from accel_train.base.hazards import FIRST_RULES
from accel_train.base.torch_private import write_count
from accel_train.config.schema import Schedule
from accel_train.context import Run
from accel_train.optim.schedules import factor, is_constant
from accel_train.task import Progress

Group = dict[str, Any]
Changes = dict[str, list[Any]]
"""For each option that training has changed: its value as built, and now."""

BETAS = ("beta1", "beta2")
NOT_OPTIONS = ("params", "param_names")


class _TensorValue:
    """What a tensor option held at some time. It stays on its device, since reading it would wait for that."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.writes, self.copy = tensor, write_count(tensor), tensor.detach().clone()

    def __float__(self) -> float:
        return float(self.copy)


Value = float | _TensorValue


class _Option:
    """A learning rate, or another option that has a schedule."""

    def __init__(self, owner: Optimizer, index: int, name: str, logged_as: str, schedule: Schedule | None) -> None:
        self._owner, self._index = owner, index
        self.name, self.logged_as, self.schedule = name, logged_as, schedule
        self.has_scheduler = False
        """Whether a scheduler of the task's drives it."""
        self._last: Any = None
        self.applied = self.used = self.look()
        """As the step began, and at the optimizer's step."""
        self.base = float(self.applied)
        # As timm, MAE and BEiT mark layer-wise decay, for their schedules to apply. Some scale the rate themselves.
        is_unscaled = name == "lr" and self.base == float(getattr(owner, "defaults", {}).get("lr") or math.nan)
        self.scale = float(self.group.get("lr_scale", 1)) if is_unscaled else 1.0

    @property
    def group(self) -> Group:
        return self._owner.param_groups[self._index]  # `load_state_dict` makes new ones

    def look(self) -> Value:
        """A tensor gives the same object for as long as nothing has written to it."""
        group = self._owner.param_groups[self._index]
        value = group[self.name] if self.name in group else group["betas"][BETAS.index(self.name)]
        if not isinstance(value, Tensor):
            return value
        if self._last is None or self._last.tensor is not value or self._last.writes != write_count(value):
            self._last = _TensorValue(value)
        return self._last

    def lasting(self) -> Value:
        """The value without an edit that was for one step. A scheduler of the loop's own may step at any time."""
        now, is_the_loops = self.look(), "initial_lr" in self.group and self.name == "lr" and not self.has_scheduler
        return self.applied if now == self.used and (self.schedule or not is_the_loops) else now


class GroupOptions:
    """Sets the options that have a schedule, and leaves the others to whoever changes them.

    A change between `apply` and the optimizer's step holds for that step, so a loop can scale the scheduled rate.
    A change at any other time stays, as in plain PyTorch; it is refused if a schedule would overwrite it.
    """

    def __init__(self, run: Run, members: list[Optimizer], names: list[str], aliases: list[list[str]]) -> None:
        self._run, self._members = run, members
        self._built = [_options_of(group) for group in self._groups()]
        self._options = list(self._follow(names, aliases))
        self._noted_step: int | None = None
        if run.rules == FIRST_RULES:
            for option in self._options:
                option.scale = 1.0

    def _groups(self) -> list[Group]:
        return [group for member in self._members for group in member.param_groups]

    def _follow(self, names: list[str], aliases: list[list[str]]) -> Iterator[_Option]:
        schedules, known = self._run.option_schedules, set()
        places = [(member, index) for member in self._members for index in range(len(member.param_groups))]
        for (member, index), name, own_aliases in zip(places, names, aliases, strict=True):
            for option in _numbers_in(member.param_groups[index]):
                keys = [*(f"{option}/{each}" for each in (name, *own_aliases)), option]
                known.update(keys)
                if schedule := next((schedules[key] for key in keys if key in schedules), None):
                    logged_as = option if name == "default" or len(names) == 1 else f"{option}/{name}"
                    yield _Option(member, index, option, logged_as, None if is_constant(schedule) else schedule)
        for option, schedule in schedules.items():
            if option == "lr" and option not in known and not is_constant(schedule):
                raise UserError(
                    "The optimizer has no learning rate, so --optim.schedule and --optim.warmup would do nothing."
                )
            if option != "lr" and option not in known:
                raise no_match("--optim.schedules: the option", option, sorted(known))

    def leave_to_scheduler(self, member: Optimizer) -> None:
        """A scheduler of the task's drives this optimizer's rates."""
        for option in self._options:
            if option.name == "lr" and any(option.group is group for group in member.param_groups):
                option.has_scheduler, option.scale = True, 1.0
                if option.schedule:
                    raise UserError(
                        "The task's build_scheduler sets the learning rate, and so would --optim.schedule or "
                        "--optim.warmup. Keep one of the two."
                    )

    def undo_edits(self) -> None:
        """Those for the last step alone. A scheduler would compute its next rate from the edited one."""
        for option in self._options:
            if option.used != option.applied:
                if option.lasting() is option.applied:
                    _write(option.group, option.name, option.applied)
                    option.applied = option.look()
                option.used = option.applied

    def apply(self, progress: Progress) -> None:
        """After `undo_edits`."""
        for option in self._options:
            if option.schedule:
                _refuse_change_between_steps(option)
                value = option.base * factor(option.schedule, progress, self._run.state)
                _write(option.group, option.name, value * option.scale)
            elif option.scale != 1 and "initial_lr" not in option.group and float(option.look()) == option.base:
                _write(option.group, option.name, option.base * option.scale)
            option.applied = option.used = option.look()

    def note_use(self) -> None:
        """At the optimizer's step, or in its place."""
        if self._noted_step != self._run.state.step:
            self._noted_step = self._run.state.step
            for option in self._options:
                option.used = option.look()

    def used(self) -> dict[str, Value]:
        """The values that the last step used, under their names in the log."""
        return {option.logged_as: option.used for option in self._options}

    def changes(self) -> list[Changes]:
        """For each group. What follows from the config is left out, so that an accepted change of it takes effect."""
        groups = self._groups()
        copies = {id(group): _options_of(group) for group in groups}
        for option in self._options:
            _write(copies[id(option.group)], option.name, option.base if option.schedule else option.lasting())
        now = [copies[id(group)] for group in groups]
        return [
            {name: [built.get(name), value] for name, value in options.items() if not _is_same(built.get(name), value)}
            for built, options in zip(self._built, now, strict=True)
        ]

    def restore(self, changes: list[Changes]) -> None:
        for group, built, changed in zip(self._groups(), self._built, changes, strict=True):
            if "initial_lr" in changed:  # a scheduler has made its first step again, also on what stood as built
                changed = {name: [value, value] for name, value in _options_of(built).items()} | changed
            for name, (was_built, value) in changed.items():
                if _is_same(was_built, built.get(name)):
                    group[name] = value.to(group[name].device) if isinstance(group.get(name), Tensor) else value
        self.accept_current()

    def set_as_built(self, names: Collection[str]) -> None:
        for group, built in zip(self._groups(), self._built, strict=True):
            for name in names:
                group.pop(name, None)
            group.update({name: value for name, value in _options_of(built).items() if name in names})

    def accept_current(self) -> None:
        """Take the values as they stand for those of the last step."""
        for option in self._options:
            option.applied = option.used = option.look()


def _refuse_change_between_steps(option: _Option) -> None:
    now = option.look()
    if now != option.applied and not math.isclose(float(now), float(option.applied), rel_tol=1e-6):
        raise UserError(
            f"Your own code changed {option.logged_as} from {float(option.applied):g} to {float(now):g} between two "
            "steps, and its schedule (--optim.schedule, --optim.warmup or --optim.schedules) would overwrite that. "
            "Keep one of the two. A torch scheduler belongs in the task's build_scheduler."
        )


def _options_of(group: Group) -> Group:
    """A copy, since optimizers may change tensors and lists in place."""
    options = {name: value for name, value in group.items() if name not in NOT_OPTIONS}
    for name, value in options.items():
        if isinstance(value, Tensor):
            options[name] = copy.deepcopy(value)
        elif isinstance(value, list | dict):
            options[name] = copy.copy(value)
    return options


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return type(first) is type(second) and torch.equal(first.cpu(), second.cpu())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return first is second or (first == second) is True or bool(isinstance(first, Real) and first == second)


def _numbers_in(group: Mapping[str, Any]) -> list[str]:
    options = dict(group) | dict(zip(BETAS, group.get("betas") or (), strict=False))
    return [name for name, value in options.items() if _is_number(value)]


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real) and not isinstance(value, bool)


def _write(group: Group, name: str, value: Value) -> None:
    if name not in group:
        betas = list(group["betas"])
        betas[BETAS.index(name)] = float(value)
        group["betas"] = tuple(betas)
    elif isinstance(group[name], Tensor):  # in place, since a compiled or captured step holds on to it
        group[name].fill_(value.copy.reshape(()) if isinstance(value, _TensorValue) else value)
    else:
        group[name] = float(value)
