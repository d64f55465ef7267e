"""Several optimizers as one `state_dict` in torch's layout, with the names of the parameters, and the way back."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_train.optim.group_options import Changes
from accel_train.optim.param_groups import OPTIMIZERS
from accel_train.optim.wrappers import inner_state_hidden, links_kept, with_own_state
from accel_train.runtime.shards import placed_like

NOT_OPTIONS = ("params", "param_names", "optimizer")
INSIDE = "inside:"
"""Begins the key of a wrapped optimizer's entry in a parameter's state, like `inside:base_optimizer:exp_avg`."""
PLAIN_OPTIONS = bool | int | float | str | tuple | list | Tensor | None


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def pack(members: Sequence[torch.optim.Optimizer], names: Mapping[Any, str], changes: list[Changes]) -> dict[str, Any]:
    state: dict[int, Any] = {}
    groups, extras, first = [], [], 0
    for member in members:
        with inner_state_hidden(member):
            own, count = dict(member.state_dict()), len(parameters_of(member))
        own_state, _ = own.pop("state"), own.pop("param_groups")
        state |= {first + key: value for key, value in own_state.items() if key in range(count)}
        for path, inner in with_own_state(member).items():
            for number, parameter in enumerate(parameters_of(member), first):
                if entries := {f"{INSIDE}{path}:{key}": item for key, item in inner.state.get(parameter, {}).items()}:
                    state[number] = state.get(number, {}) | entries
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
        states = {
            parameter: {key: placed_like(value, parameter) for key, value in state.items()}
            for parameter in parameters_of(member)
            if (state := stored.get((type(member).__name__, names.get(parameter))))
        }
        _load(member, _entries(states, ""), extra)
        for path, inner in with_own_state(member).items():
            if entries := _entries(states, f"{INSIDE}{path}:"):
                with links_kept(member):
                    _load(inner, entries, {})


def _entries(states: dict[Any, dict[Any, Any]], prefix: str) -> dict[Any, dict[Any, Any]]:
    """Those of one wrapped optimizer or, without a prefix, the member's own."""

    def of(state: dict[Any, Any]) -> dict[Any, Any]:
        if prefix:
            return {key.removeprefix(prefix): item for key, item in state.items() if str(key).startswith(prefix)}
        return {key: item for key, item in state.items() if not str(key).startswith(INSIDE)}

    return {parameter: own for parameter, state in states.items() if (own := of(state))}


def _load(optimizer: torch.optim.Optimizer, states: dict[Any, dict[Any, Any]], extra: dict[str, Any]) -> None:
    own = optimizer.state_dict()
    numbered = {number: states[p] for number, p in enumerate(parameters_of(optimizer)) if p in states}
    with links_kept(optimizer):
        optimizer.load_state_dict({**own, **extra, "state": own["state"] | extra.get("state", {}) | numbered})
    for parameter, state in states.items():
        if (loaded := optimizer.state.get(parameter)) is not None:
            # torch's own kernels need their moments in the parameter's dtype, should that have changed.
            _undo_casts(loaded, state, parameter if type(optimizer) in OPTIMIZERS.values() else None)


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


class JointState(MutableMapping[Any, Any]):
    """The members' own state, so that an entry that a loop replaces or deletes is replaced or deleted there."""

    def __init__(self, members: list[torch.optim.Optimizer]) -> None:
        self._members = members

    def _state_with(self, parameter: Any) -> Any:
        for member in self._members:
            if parameter in member.state or any(parameter is p for p in parameters_of(member)):
                return member.state
        if len(self._members) == 1:
            return self._members[0].state
        raise KeyError("No optimizer has this parameter. Put it into its group first, and then give it its state.")

    def __getitem__(self, parameter: Any) -> Any:
        return self._state_with(parameter)[parameter]

    def __setitem__(self, parameter: Any, state: Any) -> None:
        self._state_with(parameter)[parameter] = state

    def __delitem__(self, parameter: Any) -> None:
        del self._state_with(parameter)[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in member.state for member in self._members)

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401 (looking one up would create it)

    def __iter__(self) -> Iterator[Any]:
        return iter([parameter for member in self._members for parameter in member.state])

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)
