"""A model's modules and parameters as lists, since a walk over its modules in each step would cost too much."""

import operator
from itertools import chain
from typing import Any

from torch import nn

from accel_train.base.name_globs import named_parameters
from accel_train.base.torch_private import members_of

_values = operator.methodcaller("values")


class FlatModel:
    """The lists as they were when it was made. `is_current` calls no Python function, however deep the model is."""

    def __init__(self, model: nn.Module) -> None:
        self.modules, self.parameters = list(model.modules()), named_parameters(model)
        self._tables = [table for module in self.modules for table in members_of(module)]
        self._members: list[Any] = list(chain.from_iterable(map(_values, self._tables)))

    def is_current(self) -> bool:
        """Whether the model still has the very same modules and parameters."""
        members = list(chain.from_iterable(map(_values, self._tables)))
        return len(members) == len(self._members) and all(map(operator.is_, members, self._members))
