"""What a draw is made of."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Choice:
    """A habit of a task, or a setting of a run. The fields that hold tags are words with spaces between."""

    name: str
    flags: str = ""
    slot: str = ""
    """A draw has at most one choice of a slot."""
    tags: str = ""
    """`coupled`: the result depends on the split. `own`: no plain loop is written for it. `neutral`: it claims to leave
    the weights alone. `rounds`: up to rounding. `chaotic`: it amplifies rounding.
    Others are for `needs`, `senseless` and `refused`."""
    needs: str = ""
    senseless: str = ""
    """What it is never drawn with, since a user would not mean that: --optim.lr beside one's own optimizer."""
    refused: str = ""
    """What docs/refused.md lists it with."""
    weight: float = 1.0
    is_habit: bool = False

    @cached_property
    def marks(self):
        return {self.name, self.slot, *self.tags.split()} - {""}
