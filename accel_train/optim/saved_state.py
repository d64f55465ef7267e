"""Several optimizers as one `state_dict` in torch's layout, with the names of the parameters, and the way back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_train.optim.group_options import Changes
from accel_train.optim.param_groups import OPTIMIZERS
from accel_train.runtime.shards import placed_like

NOT_OPTIONS = ("params", "param_names", "optimizer")
PLAIN_OPTIONS = bool | int | float | str | tuple | list | Tensor | None


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def pack(members: Sequence[torch.optim.Optimizer], names: Mapping[Any, str], changes: list[Changes]) -> dict[str, Any]:
    state: dict[int, Any] = {}
    groups, extras, first = [], [], 0
    for member in members:
        own, count = dict(member.state_dict()), len(parameters_of(member))
        own_state, _ = own.pop("state"), own.pop("param_groups")
        state |= {first + key: value for key, value in own_state.items() if key in range(count)}
        # What an optimizer keeps for itself as a whole, in its state or beside it.
        extras.append({"state": {key: value for key, value in own_state.items() if key not in range(count)}, **own})
        for group in member.param_groups:
            options = {name: value for name, value in group.items() if isinstance(value, PLAIN_OPTIONS)}
            numbers, first = list(range(first, first + len(group["params"]))), first + len(group["params"])
            own_names = [names.get(parameter, "") for parameter in group["params"]]
            groups.append(options | {"params": numbers, "param_names": own_names, "optimizer": type(member).__name__})
    return {"state": state, "param_groups": groups, "extras": extras, "changes": changes}


def unpack(members: Sequence[torch.optim.Optimizer], names: Mapping[Any, str], packed: Mapping[str, Any]) -> None:
    """State goes by parameter name, so that it survives other groups and other process counts. Options stay."""
    stored = {
        (group["optimizer"], name): packed["state"][number]
        for group in packed["param_groups"]
        for number, name in zip(group["params"], group["param_names"], strict=True)
        if number in packed["state"]
    }
    extras: list[dict[str, Any]] = packed.get("extras", [])
    extras = extras if len(extras) == len(members) else [{}] * len(members)
    for member, extra in zip(members, extras, strict=True):
        own, parameters = member.state_dict(), parameters_of(member)
        states = {
            number: {key: placed_like(value, parameter) for key, value in state.items()}
            for number, parameter in enumerate(parameters)
            if (state := stored.get((type(member).__name__, names.get(parameter))))
        }
        member.load_state_dict({**own, **extra, "state": own["state"] | extra.get("state", {}) | states})
        for number, state in states.items():
            if (loaded := member.state.get(parameters[number])) is not None:
                # torch's own kernels need their moments in the parameter's dtype, should that have changed.
                keeps = parameters[number] if type(member) in OPTIMIZERS.values() else None
                _undo_casts(loaded, state, keeps)


def _undo_casts(loaded: Any, stored: Any, parameter: Tensor | None) -> None:
    """`load_state_dict` casts state to its parameter's dtype, which would round float32 master weights to bf16."""
    for key in stored if isinstance(stored, dict) else range(len(stored)):
        if isinstance(stored, dict) and key not in loaded:
            continue
        was, now = stored[key], loaded[key]
        if isinstance(was, Tensor) and isinstance(now, Tensor):
            is_moment = parameter is not None and was.ndim > 0 and was.shape == parameter.shape
            if was.dtype != now.dtype and was.shape == now.shape and key != "step" and not is_moment:
                loaded[key] = was.to(now.device, copy=True)
        elif isinstance(was, str):  # which torch takes for a sequence to cast
            loaded[key] = was
        elif isinstance(was, dict | list) and isinstance(now, type(was)) and len(now) == len(was):
            _undo_casts(now, was, parameter)


def restore_groups_of_format_1(members: Sequence[torch.optim.Optimizer], stored: list[dict[str, Any]]) -> None:
    """It did not tell what training had changed. Optimizers from outside torch may keep running values in groups."""
    owners = [(member, group) for member in members for group in member.param_groups]
    for (member, group), values in zip(owners, stored, strict=True):
        if type(member) not in OPTIMIZERS.values():
            group.update({k: v for k, v in values.items() if k not in (*NOT_OPTIONS, "lr")})
