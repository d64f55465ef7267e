"""--help: the task's own flags and the common ones, and the others by group."""

import ast
import dataclasses
import enum
import inspect
import itertools
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import tyro

from accel_train.base.errors import no_match
from accel_train.commands.flag_values import as_words
from accel_train.config.conversion import flag_name, public_fields
from accel_train.config.privacy import hide
from accel_train.config.schema import Config
from accel_train.config.task_lookup import RECIPES, task_name
from accel_train.config.traits import COMMON, with_trait
from accel_train.task import Task

COLUMN = 30
PLACEHOLDERS = {int: "N", float: "X", Path: "PATH", dict: "NAME VALUE ..."}


@dataclasses.dataclass(frozen=True)
class Flag:
    path: str
    kind: Any
    default: Any
    meaning: str


def meanings(cls: type) -> dict[str, str]:
    """What the source says of each field: the string below it, or else the comment beside or above it."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        with suppress(OSError, TypeError, SyntaxError):  # typed into a prompt, or made by a function
            lines = textwrap.dedent(inspect.getsource(base)).splitlines()
            body = ast.parse("\n".join(lines)).body[0].body  # type: ignore[attr-defined]
            for field, below in itertools.zip_longest(body, body[1:]):
                if isinstance(field, ast.AnnAssign):
                    beside = lines[(field.end_lineno or field.lineno) - 1][field.end_col_offset :]
                    comment = re.match(r" *#(.*)", beside) or re.match(r" *#(.*)", lines[field.lineno - 2])
                    text = getattr(below.value, "value", "") if isinstance(below, ast.Expr) else comment and comment[1]
                    found[ast.unparse(field.target)] = " ".join(str(text or "").split())
    return found


def flags_of(settings: Any, prefix: str = "") -> Iterator[Flag]:
    """Of a dataclass and its groups, with its values as the defaults."""
    texts = meanings(type(settings))
    for name, kind in public_fields(settings).items():
        if dataclasses.is_dataclass(value := getattr(settings, name)):
            yield from flags_of(value, f"{prefix}{name}.")
        else:
            yield Flag(prefix + name, kind, value, texts.get(name, ""))


def help_page(task: Task, config: Config, topics: Sequence[str]) -> str:
    flags = [*flags_of(task, "task."), *flags_of(config)]
    groups: dict[str, list[Flag]] = {}
    for flag in flags:
        groups.setdefault(flag.path.partition(".")[0] if "." in flag.path else "run", []).append(flag)
    for topic in topics:
        if topic not in (*groups, "all"):
            raise no_match("--help", topic, [*groups, "all"])
    if topics:
        return "\n\n".join(_section(f"{name}:", own) for name, own in groups.items() if {name, "all"} & {*topics})

    of_loop = public_fields(config).keys() - public_fields(Config).keys()
    marked = with_trait(Config, COMMON)
    common = [flag for flag in flags if flag.path in marked or flag.path.split(".")[0] in of_loop]
    sections = [
        f"usage: {Path(sys.argv[0]).name} [RECIPE | file.py:Class] [--config FILE.yaml] [flags]",
        "\n".join(["Recipes:", *(f"  {name:10} {about}" for name, (_, about) in RECIPES.items())]),
        _section(f"Flags of {task_name(type(task))}, with [defaults]:", groups.get("task", [])),
        _section("Common flags:", common),
        f"More: --help all, or --help GROUP for one of\n  {' '.join(groups)}",
    ]
    return "\n\n".join(filter(None, sections))


def _section(title: str, flags: Sequence[Flag]) -> str:
    width, lines = min(120, shutil.get_terminal_size((120, 0)).columns), [title]
    for flag in flags:
        usage, text = f"  {_usage(flag)}", f"{flag.meaning} {_default(flag)}".strip()
        wrapped = textwrap.wrap(text, max(width, 60) - COLUMN, break_on_hyphens=False, break_long_words=False)
        has_room = wrapped and len(usage) < COLUMN - 1
        lines.append(usage.ljust(COLUMN) + wrapped.pop(0) if has_room else usage)
        lines += [" " * COLUMN + line for line in wrapped]
    return "\n".join(lines) if flags else ""


def _usage(flag: Flag) -> str:
    if flag.kind is bool:
        group, dot, name = flag.path.rpartition(".")
        return flag_name(f"{group}{dot}no_{name}" if flag.default is True else flag.path)
    return f"{flag_name(flag.path)} {_placeholder(flag.kind)}"


def _placeholder(kind: Any) -> str:
    origin, arguments = get_origin(kind) or kind, [each for each in get_args(kind) if each is not NoneType]
    if origin is Literal or (isinstance(kind, type) and issubclass(kind, enum.Enum)):
        return "|".join(map(str, arguments or kind.__members__))
    if origin is dict or not arguments:
        return PLACEHOLDERS.get(origin, "TEXT")
    if origin is tuple and ... not in arguments:
        return " ".join(map(_placeholder, arguments))
    return _placeholder(arguments[0]) + (" ..." if origin in (tuple, list, set, Sequence) else "")


def _default(flag: Flag) -> str:
    if flag.default is tyro.MISSING:
        return "[required]"
    if flag.kind is bool:
        return "[on unless this is given]" if flag.default else ""
    words = as_words(hide(flag.default, flag.path, {}))
    return f"[{' '.join(words)}]" if any(words) and flag.default is not None else ""
