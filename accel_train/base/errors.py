"""Errors that are meant for people: one message, no traceback."""

import difflib
import importlib
import signal
from collections.abc import Iterable
from types import ModuleType

ONCE = {"is_said_once": True}
"""As `extra` of a log call: a launch leaves out any later line with the same text."""


class UserError(Exception):
    """A mistake or a fault that the user can fix. The message names the file or flag, the cause and the fix."""


class StateLost(UserError):
    """The run's state is no longer one that it should have, so nothing is saved on the way out."""


class Interrupted(BaseException):
    """Raised when a signal has ended the run. Like `KeyboardInterrupt`, it passes through `except Exception`."""

    def __init__(self, signal_number: int, message: str = "") -> None:
        super().__init__(message or f"Stopped by {signal.Signals(signal_number).name}. Run the same command to resume.")
        self.signal_number = signal_number


def no_match(what: str, name: str, known: Iterable[str], list_known: bool = True) -> UserError:
    """The error for a name or pattern that matches nothing, with the near misses."""
    known = list(dict.fromkeys(known))
    if not known:
        return UserError(f"{what} {name!r} matches nothing: there are none.")
    near = difflib.get_close_matches(name.replace("*", ""), known, n=5, cutoff=0.5)
    near = near or (known if len(known) <= 3 and not list_known else [])
    hint = f" Did you mean {', '.join(near)}?" if near else ""
    if list_known and (len(known) <= 12 or not near):
        hint += f" Known: {shortlist(known)}."
    return UserError(f"{what} {name!r} matches nothing.{hint}")


def shortlist(items: Iterable[object], limit: int = 12) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{needed_for} needs the package {error.name or module}, which is not installed. "
            f'Install it with: pip install "accel-train[{extra}]"'
        ) from error


def counted(number: int, noun: str) -> str:
    """Like `1 process` and `2 processes`."""
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number} {noun}" if number == 1 else f"{number} {noun}{ending}"
