"""Settings in layers: the toolkit's defaults, the task's, a config file, flags. And the config file itself."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from accel_train.base.errors import UserError
from accel_train.base.files import check_format
from accel_train.config.conversion import field_values, is_data, outline_of_data, public_fields, to_plain
from accel_train.config.privacy import HIDDEN, hide
from accel_train.config.schema import Config
from accel_train.config.task_lookup import task_reference
from accel_train.config.traits import INTERVAL, LENGTH, ONE_OFF, with_trait
from accel_train.config.validation import validate
from accel_train.config.yaml_reading import SettingsLoader
from accel_train.task import Task, method_of

CONFIG_FORMAT = 1
MAX_CONFIG_BYTES = 2**20
LENGTHS = with_trait(Config, LENGTH)
NOTHING_ONE_OFF = {name: getattr(Config, name) for name in with_trait(Config, ONE_OFF)}


def as_lists(value: Any) -> Any:
    """Other libraries' containers, like Hydra's, as plain dicts and lists."""
    if isinstance(value, Mapping):
        return {key: as_lists(item) for key, item in value.items()}
    is_other_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple)
    return list(map(as_lists, value)) if is_other_list else value


def config_class(loop: Callable[..., Any] | None) -> type[Config]:
    """`Config`, or the subclass of it that the loop's second parameter is annotated with."""
    parameters = list(inspect.signature(loop).parameters.values()) if loop else []
    cls = parameters[1].annotation if len(parameters) > 1 else None
    if isinstance(cls, str):  # under `from __future__ import annotations`
        cls = getattr(inspect.unwrap(loop), "__globals__", {}).get(cls)  # type: ignore[arg-type]
    if not (isinstance(cls, type) and issubclass(cls, Config)):
        return Config
    if "__dataclass_fields__" not in vars(cls):
        raise UserError(
            f"{cls.__name__} is not a dataclass, so its fields cannot be flags. Put @dataclass(frozen=True) above it."
        )
    return cls


def tasks_defaults(task: Task, config: Config) -> Config:
    """The config that the task would have without any flag."""
    return overlay(type(config)(), method_of(task, "default_settings")())


def apply_layers(config: Config, *layers: Mapping[str, Any]) -> Config:
    for layer in layers:
        config = overlay(config, layer)
    validate(config)
    return config


def overlay(base: Any, layer: Mapping[str, Any], path: str = "") -> Any:
    """A copy of the dataclass with the layer's values. Groups and dicts are merged; all else is replaced."""
    layer, changes = nest(layer), {}
    fields = public_fields(base)
    for name, value in layer.items():
        old = getattr(base, name, None)
        if name in fields and dataclasses.is_dataclass(old) and isinstance(value, Mapping | None):
            changes[name] = overlay(old, value or {}, f"{path}.{name}".lstrip("."))
            continue
        if name == "phases" and isinstance(value, list):
            value = _phases_by_name(value)
        new = field_values(base, {name: value}, path)[name]
        is_merged = isinstance(old, dict) and new and name != "phases" and not path.startswith("task")
        changes[name] = old | new if is_merged else new
    # Of settings that say the same thing in different units, the upper layer's replaces all below it.
    if not path.startswith("task"):
        lengths, intervals = ([name for name in with_trait(base, t) if name in fields] for t in (LENGTH, INTERVAL))
        if changes.get("phases") or any(changes.get(name) is not None for name in lengths):
            changes = dict.fromkeys(lengths) | changes
        # `every: None` means never, also where a lower layer counts in epochs.
        if intervals and ("every" in changes or any(changes.get(name) is not None for name in intervals)):
            changes = dict.fromkeys(intervals) | changes
    return dataclasses.replace(base, **changes)


def nest(layer: Mapping[str, Any]) -> dict[str, Any]:
    """`{"optim.weight-decay": 1}` as `{"optim": {"weight_decay": 1}}`, one level at a time."""
    nested: dict[str, Any] = {}
    for key, value in layer.items():
        name, dot, rest = str(key).replace("-", "_").partition(".")
        value = {rest: value} if dot else value
        is_group = isinstance(value, Mapping) and isinstance(nested.get(name), Mapping)
        nested[name] = {**nested[name], **value} if is_group else value
    return nested


def _phases_by_name(phases: list[Any]) -> dict[str, Any]:
    names = [phase.get("name") if isinstance(phase, Mapping) else None for phase in phases]
    if None in names or len(set(map(str, names))) < len(names):
        raise UserError("Each entry in the list of phases needs a `name` of its own.")
    return {str(phase["name"]): {k: v for k, v in phase.items() if k != "name"} for phase in phases}


def describe(task: Task, config: Config) -> dict[str, Any]:
    """Every setting as plain values, without credentials: what `config.yaml` holds."""
    return describe_with_hidden(task, config)[0]


def describe_with_hidden(task: Task, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, and the value of each one that they hide, by its dotted path."""
    hidden: dict[str, Any] = {}
    fields = {}
    for name in public_fields(task):
        value = getattr(task, name)
        if is_data(value):
            fields[name], hidden[f"task.{name}"] = HIDDEN, outline_of_data(value)
        else:
            fields[name] = to_plain(value)
    head = {"format_version": CONFIG_FORMAT, "recipe": task_reference(type(task)), "task": fields}
    return hide(head | to_plain(config) | NOTHING_ONE_OFF, "", hidden), hidden


def to_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)


@lru_cache(maxsize=4)  # a launch in phases reads the same file for each one's weights
def _parsed(data: bytes) -> Any:
    return yaml.load(data, SettingsLoader)  # from bytes, so that YAML sees a byte-order mark


def read_config_file(path: Path) -> dict[str, Any]:
    return read_config_file_and_kind(path)[0]


def read_config_file_and_kind(path: Path) -> tuple[dict[str, Any], bool]:
    """Its settings, and whether a run has written it."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UserError(f"{path} is over 1 MiB, the limit for a config file. Is it the right file?")
        settings = copy.deepcopy(_parsed(path.read_bytes()))
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UserError(f"{path} is not valid YAML (UTF-8, indented with spaces): {cause}") from None
    if settings is None:
        return {}, False
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold keys with values, like `steps: 1000`.")
    settings = nest(settings)
    is_stored = "format_version" in settings
    check_format(path, settings.pop("format_version", CONFIG_FORMAT), CONFIG_FORMAT)
    return settings, is_stored
