"""Add, drop and reorder the rows of a parameter, so that what the optimizer and the EMA hold for each row follows."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from accel_train.base.errors import UserError
from accel_train.base.refused_pairs import RefusedPair
from accel_train.runtime.shards import is_sharded

STARTS_AT_ZERO = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "prev"),
}
"""The state of torch's optimizers that is 0 before a parameter's first step."""
STARTS_AT_OPTION = {"sum": "initial_accumulator_value", "step_size": "lr"}
STARTS_AT_WEIGHTS = {"ax", "z"}
"""ASGD's average, and the second sequence of a schedule-free optimizer."""


@dataclass(frozen=True)
class RowMove:
    """Where each row of a new parameter stood in the one that it replaces."""

    origin: weakref.ref[nn.Parameter]
    sources: Tensor
    """A row number for each row, or -1 for an added one."""

    def apply(self, old: Tensor, fresh: Tensor | float) -> Tensor:
        """`old` with its rows moved likewise. Added rows take their values from `fresh`."""
        sources = self.sources.to(old.device)
        padded = old if len(old) else old.new_zeros(1, *old.shape[1:])
        is_kept = (sources >= 0).view(-1, *[1] * (old.ndim - 1))
        return padded.index_select(0, sources.clamp(min=0)).where(is_kept, fresh).to(old.dtype)


_moves = WeakIdKeyDictionary()


def with_rows(parameter: nn.Parameter, keep: Tensor | None = None, added: Tensor | None = None) -> nn.Parameter:
    """Return a parameter of the rows `parameter[keep]` and then `added`, to put in its place in `before_step`.

    `keep` is a mask, or row numbers in any order and as often as you like; None keeps all. Each kept row brings its
    optimizer state and its EMA along, and an added row starts afresh.
    """
    if is_sharded(parameter):
        raise RefusedPair("sharded growth", "through with_rows")
    if parameter.ndim == 0 or (added is not None and added.shape[1:] != parameter.shape[1:]):
        given = "" if added is None else f", and `added` {tuple(added.shape)}"
        raise UserError(f"with_rows needs rows of one shape, but the parameter has {tuple(parameter.shape)}{given}.")
    rows = torch.arange(len(parameter), device=parameter.device)
    if keep is not None:
        rows = rows[torch.as_tensor(keep, device=rows.device)] if len(keep) else rows[:0]
    if rows.ndim != 1:
        raise UserError("with_rows takes as `keep` a mask over the rows, or a list of row numbers.")
    values = parameter.detach().index_select(0, rows)
    if added is not None:
        values, rows = (
            torch.cat([values, added.detach().to(values)]),
            torch.cat([rows, rows.new_full([len(added)], -1)]),
        )
    new, move = nn.Parameter(values, parameter.requires_grad), RowMove(weakref.ref(parameter), rows)
    if earlier := _moves.get(parameter):  # a second change within one step
        move = RowMove(earlier.origin, move.apply(earlier.sources, -1))
    _moves[new] = move
    return new


def take_move(parameter: nn.Parameter) -> RowMove | None:
    """How `with_rows` has made this parameter, if it has. Later changes count from here."""
    return _moves.pop(parameter, None)


def moved_state(
    state: Mapping[str, Any], move: RowMove, name: str, parameter: nn.Parameter, group: Mapping[str, Any]
) -> dict[str, Any]:
    """An optimizer's state of one parameter, for its new rows. `group` holds that optimizer's name and options."""
    origin, has_added = move.origin(), bool((move.sources < 0).any())
    assert origin is not None, "the optimizer holds it"

    def moved(key: str, value: Any) -> Any:
        if not isinstance(value, Tensor | list | dict) or (isinstance(value, Tensor) and value.ndim == 0):
            return value
        key = str(key).rpartition(":")[2]  # that of a wrapped optimizer has a prefix
        is_known = key in {*STARTS_AT_ZERO, *STARTS_AT_OPTION, *STARTS_AT_WEIGHTS}
        if not isinstance(value, Tensor) or value.shape != origin.shape or (has_added and not is_known):
            raise RefusedPair("rows of unknown state", f"{group['optimizer']}'s {key!r}, of {name}")
        return move.apply(value, parameter.detach() if key in STARTS_AT_WEIGHTS else start_of(key))

    def start_of(key: str) -> float:
        return group.get(STARTS_AT_OPTION.get(key, ""), 0)

    return {key: moved(key, value) for key, value in state.items()}
