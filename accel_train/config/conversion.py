"""Between typed dataclasses and the plain values of YAML and JSON."""

import dataclasses
import enum
import hashlib
import math
import re
import types
import typing
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal, Union

import numpy as np
import torch
import yaml

from accel_train.base.errors import UserError, no_match
from accel_train.config.schema import Duration, Schedule
from accel_train.config.yaml_reading import SettingsLoader, as_written, unspelt

MOST_VALUES_OF_A_SETTING = 1000
_type_hints = lru_cache(maxsize=64)(typing.get_type_hints)


def flag_name(path: str) -> str:
    return "--" + path.replace("_", "-")


def public_fields(cls: Any) -> dict[str, Any]:
    """The types of the fields that are settings."""
    hints = _type_hints(cls if isinstance(cls, type) else type(cls))
    return {f.name: hints[f.name] for f in dataclasses.fields(cls) if f.init and not f.name.startswith("_")}


def flag_types(cls: Any, prefix: str = "--") -> dict[str, Any]:
    """The type of each flag of a dataclass and of its groups."""
    found: dict[str, Any] = {}
    for name, kind in public_fields(cls).items():
        flag = prefix + name.replace("_", "-")
        found |= flag_types(kind, f"{flag}.") if dataclasses.is_dataclass(kind) else {flag: kind}
    return found


def to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {name: to_plain(getattr(value, name)) for name in public_fields(value)}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(to_plain(item) for item in value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return unspelt(value)
    if isinstance(value, PurePath):
        return str(value)
    # An address would differ from launch to launch, and read as a changed setting.
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def is_data(value: Any) -> bool:
    """Whether a field holds a dataset, a table or a large array, and no setting."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape) > MOST_VALUES_OF_A_SETTING
    is_plain = isinstance(value, str | bytes | range | Mapping | list | tuple | type | enum.Enum | torch.nn.Module)
    return not is_plain and hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


def outline_of_data(value: Any) -> list[Any]:
    """Enough to tell that it is another. The samples are compared once `build_data` has given them."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and not isinstance(value, np.memmap):
        return [list(value.shape), hashlib.sha256(value.tobytes()).hexdigest()]
    return [type(value).__name__, list(getattr(value, "shape", None) or [len(value)])]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def field_values(cls: Any, values: Any, path: str) -> dict[str, Any]:
    """`values` as typed arguments of the dataclass."""
    if not isinstance(values, Mapping):
        raise UserError(f"{flag_name(path)} takes keys with values, not {values!r}.")
    fields, prefix, arguments = public_fields(cls), f"{path}." if path else "", {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in fields:
            raise no_match("The setting", prefix + name, [prefix + known for known in fields])
        default = getattr(cls, name, None)
        # What has no plain form, like a function or a dtype, was stored by its name.
        is_named = isinstance(value, str) and not isinstance(default, str | None) and to_plain(default) == value
        arguments[name] = default if is_named else from_plain(fields[name], value, prefix + name)
    return arguments


def from_plain(kind: Any, value: Any, path: str) -> Any:
    """`value` as the type `kind`, or an error that names the setting at `path`."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (Union, types.UnionType):
        return _from_union(arguments, value, path)
    if origin is Literal:
        for choice in arguments:
            # YAML reads a bare `no` as False.
            if choice == value or (value is False and choice in ("no", "off")) or (value is True and choice == "on"):
                return choice
        raise no_match(flag_name(path), str(value), map(str, arguments))
    if kind is Any or not isinstance(origin, type):
        return value if path.startswith("phases") else unspelt(value)  # a phase's values get their types later
    if dataclasses.is_dataclass(origin):
        if isinstance(value, origin):
            return value
        return origin(**field_values(origin, _inline_options(value, path) if origin is Schedule else value, path))
    if issubclass(origin, enum.Enum) and not isinstance(value, origin):
        if str(value) not in origin.__members__:
            raise no_match(flag_name(path), str(value), origin.__members__)
        return origin[str(value)]
    if issubclass(origin, Mapping):
        value = _inline_options({} if value is None else value, path)
        if not isinstance(value, Mapping):
            raise UserError(f"{flag_name(path)} takes names with values, not {value!r}.")
        key_kind, item_kind = arguments or (Any, Any)
        return {from_plain(key_kind, k, path): from_plain(item_kind, v, f"{path} {k}") for k, v in value.items()}
    if origin in (tuple, list, set, frozenset, Sequence):
        return _from_sequence(tuple if origin is Sequence else origin, arguments, value, path)
    return _from_scalar(origin, value, path)


def _from_union(options: tuple[Any, ...], value: Any, path: str) -> Any:
    if type(None) in options and value in (None, "None"):
        return None
    errors = []
    is_duration = options[:3] == typing.get_args(Duration)  # where a quoted number is still a number
    for option in options if is_duration else sorted(options, key=lambda option: option is not type(unspelt(value))):
        try:
            return from_plain(option, value, path)
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _from_sequence(container: Any, arguments: tuple[Any, ...], value: Any, path: str) -> Any:
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [] if value is None else [value]
    is_fixed = container is tuple and len(arguments) > 1 and arguments[-1] is not ...
    kinds = arguments if is_fixed else [arguments[0] if arguments else Any] * len(items)
    if len(kinds) != len(items):
        raise UserError(f"{flag_name(path)} takes {len(kinds)} values, not {len(items)}.")
    return container(from_plain(kind, item, path) for kind, item in zip(kinds, items, strict=True))


def _from_scalar(kind: type, value: Any, path: str) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    try:
        if kind is float and (is_number or isinstance(value, str)):
            return float(value)
        if kind is int and (isinstance(value, str) or is_number):
            number = float(value) if isinstance(value, str) and "e" in value.lower() else value  # like 1e3
            if isinstance(number, str) or number == int(number):
                return int(number)
    except (ValueError, OverflowError):
        pass
    if kind is str and isinstance(value, str | PurePath | int | float) and not isinstance(value, bool):
        return as_written(value)
    if issubclass(kind, PurePath) and (is_number or isinstance(value, str | PurePath)):
        return kind(as_written(value))
    if kind is torch.dtype and isinstance(dtype := getattr(torch, str(value).removeprefix("torch."), None), kind):
        return dtype
    if kind not in (int, float) and isinstance(value, kind):
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(kind, kind.__name__)
    raise UserError(f"{flag_name(path)} takes {wanted}, not {value!r}.")


def parse_value(text: str, path: str) -> Any:
    try:
        return yaml.load(text, SettingsLoader)
    except yaml.YAMLError:
        raise UserError(f"{flag_name(path)}: cannot read {text!r}. Write options like a=1,b=[2,3].") from None


def _inline_options(value: Any, path: str) -> Any:
    """`cosine,final=0.1` as `{name: cosine, final: 0.1}`."""
    if not isinstance(value, str):
        return value
    named = value if "=" in value.split(",")[0] else f"name={value}"
    return parse_value("{" + named.replace("=", ": ").replace(",", ", ") + "}", path)
