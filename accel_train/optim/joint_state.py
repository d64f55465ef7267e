"""The state of several optimizers as one mapping."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from accel_train.optim import saved_state


class JointState(MutableMapping[Any, Any]):
    """The members' own state, so that an entry that a loop replaces or deletes is replaced or deleted there."""

    def __init__(self, members: list[torch.optim.Optimizer]) -> None:
        self._members = members

    def _state_with(self, parameter: Any) -> Any:
        for member in self._members:
            if parameter in member.state or any(parameter is p for p in saved_state.parameters_of(member)):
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
