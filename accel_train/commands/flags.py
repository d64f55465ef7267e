"""From the command line to a task and its config."""

import dataclasses
import io
import os
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, NoReturn

import tyro

from accel_train.base.errors import UserError
from accel_train.commands.flag_values import value_rules
from accel_train.commands.help import help_page
from accel_train.commands.unknown_flags import explain_unknown, positive_form
from accel_train.config.conversion import field_values, flag_name, flag_types, public_fields
from accel_train.config.layers import apply_layers, config_class, nest, overlay, read_config_file, without_hidden
from accel_train.config.schema import Config
from accel_train.config.task_lookup import RECIPES, check_task_class, find_task, is_same_task, task_name
from accel_train.config.traits import OF_LAUNCH, ONE_OFF, with_trait
from accel_train.reporting.overview import versions
from accel_train.storage import layout, weight_sources
from accel_train.storage.run_folder import read_record
from accel_train.task import Task
from accel_train.workflows.eval_only import weights_to_evaluate

LoopOf = Callable[[type[Task]], Any]
"""From the task's class to the copy of the loop that will train it, or None."""


def parse_command(
    arguments: Sequence[str], default_task: str | type[Task], loop_of: LoopOf = lambda _: None
) -> tuple[Task, Config]:
    """Later layers win: the task's defaults, (for --eval-only) the stored run's, --config files, flags."""
    arguments = list(arguments)
    if "--version" in arguments:
        _say_and_leave(", ".join(f"{package} {version}" for package, version in versions().items()))
    reference = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    given = _group_flags(arguments, Config())
    paths = [Path(path).expanduser() for path in given.pop("--config", [])]
    layers = [(path, read_config_file(path)) for path in paths]
    for path, layer in layers if "--out" not in given else ():
        _refuse_config_of_a_copy(path, layer)
    named = next(filter(None, [reference, *[layer.pop("recipe", None) for _, layer in reversed(layers)]]), None)
    stored = {}
    if "--eval-only" in given or any(layer.get("eval_only") for _, layer in layers):
        places = {key: value for _, layer in layers for key, value in layer.items() if key in ("out", "init_from")}
        places |= {key: given[flag_name(key)][0] for key in ("out", "init_from") if given.get(flag_name(key))}
        places = {key: value for key, value in places.items() if value != "None"}
        out = places.get("out") or Path("runs") / task_name(_task_class(named or default_task))
        stored = _stored_settings(Path(out).expanduser(), places.get("init_from"))
    # A stored run names its task too, but only a recipe is taken from there: loading a run never runs its code.
    cls = _task_class(named or (stored.get("recipe") in RECIPES and stored["recipe"]) or default_task)
    base = config_class(loop_of(cls))()
    given = {flag: values for flag, values in _group_flags(arguments, base).items() if flag != "--config"}
    if is_same_task(stored.pop("recipe", None), cls):
        # Flags of the loop that trained it may be unknown here, and evaluation needs none of them.
        known = {name: value for name, value in stored.items() if name == "task" or name in public_fields(base)}
        layers.insert(0, (Path("the stored run"), known))

    task_values: dict[str, Any] = {}
    for path, layer in layers:
        if not isinstance(layer.get("task") or {}, dict):
            raise UserError(f"In {path}: `task` takes the task's fields; name the task with `recipe`.")
        try:
            task_values |= field_values(cls, without_hidden(layer.pop("task", None) or {}), "task")
            overlay(base, layer)
        except UserError as error:
            raise UserError(f"In {path}: {error}") from None
    task, flags = _parse_flags(cls, base, task_values, [layer for _, layer in layers], given)
    return task, apply_layers(base, task.default_settings(), *(layer for _, layer in layers), flags)


def _refuse_config_of_a_copy(path: Path, layer: Mapping[str, Any]) -> None:
    """A copied run folder's config.yaml still names the original."""
    out, own_id = Path(str(layer.get("out"))).expanduser(), read_record(path.parent).get("run_id")
    if own_id and read_record(out).get("run_id") == own_id and not out.samefile(path.parent):
        raise UserError(
            f"{path} lies in a copy of the run in {out}, and its `out` still names that one. "
            f"Add --out {path.parent} to train the copy, or --out {out} for the original."
        )


def _group_flags(arguments: list[str], base: Config) -> dict[str, list[str]]:
    """Each flag once, with the values of all its mentions."""
    mentions: list[tuple[str, list[str]]] = []
    for argument in arguments:
        if argument.startswith("--") or argument == "-h":
            flag, equals, value = argument.partition("=")
            mentions.append((flag.replace("_", "-"), [value] if equals else []))
        elif mentions:
            mentions[-1][1].append(argument)
        else:
            raise UserError(f"Cannot read {argument!r}: name one task first, and then only flags. See --help.")
    grouped: dict[str, list[str]] = {}
    adding_up = {flag for flag, kind in flag_types(base).items() if typing.get_origin(kind) in (dict, tuple)}
    for flag, values in mentions:
        if flag == "--config" and not values:
            raise UserError("--config needs the path of a YAML file.")
        earlier = grouped.pop(flag, [])
        grouped[flag] = earlier + values if flag in adding_up or flag == "--config" else values
    return grouped


def _task_class(reference: Any) -> type[Task]:
    return check_task_class(reference) if isinstance(reference, type) else find_task(str(reference))


def _stored_settings(out: Path, init_from: str | None) -> dict[str, Any]:
    """--eval-only builds the model as it was trained, without its flags being typed again."""
    source = weights_to_evaluate(out, Path(init_from) if init_from else None)
    settings = read_config_file(out / layout.CONFIG) if source == out else dict(weight_sources.read_info(source).config)
    dropped = {"format_version", *with_trait(Config, ONE_OFF, OF_LAUNCH)}
    return {key: value for key, value in settings.items() if key not in dropped}


def _parse_flags(
    cls: type[Task],
    base: Config,
    task_values: dict[str, Any],
    layers: list[dict[str, Any]],
    given: dict[str, list[str]],
) -> tuple[Task, dict[str, Any]]:
    types, draft = flag_types(base) | flag_types(cls, "--task."), _draft(cls, task_values)
    if (topics := given.get("--help", given.get("-h"))) is not None:
        is_whole = not any(value is tyro.MISSING for value in vars(draft).values())
        defaults = reduce(overlay, [draft.default_settings() if is_whole else {}, *layers], base)
        _say_and_leave(help_page(draft, defaults, topics))
    command = dataclasses.make_dataclass(
        "Command", [("task", cls), ("config", Annotated[type(base), tyro.conf.arg(name="")])], frozen=True
    )
    parsed: Any
    with nullcontext() if _is_first_process() else redirect_stderr(io.StringIO()):  # one message is enough
        parsed, unknown = tyro.cli(
            command,
            args=[word for flag, values in given.items() for word in _words(flag, values)],
            default=command(draft, base),
            prog=Path(sys.argv[0]).name,
            return_unknown_args=True,
            registry=value_rules(),
        )
    if unknown:
        flags_left = [word for word in unknown[1:] if word.partition("=")[0] in given]
        raise UserError("\n".join(str(explain_unknown(word, given, types)) for word in [unknown[0], *flags_left]))
    flags: dict[str, Any] = {}
    for flag in given:
        path = (flag if flag in types else positive_form(flag))[2:].replace("-", "_")
        if not path.startswith("task."):
            flags[path] = reduce(getattr, path.split("."), parsed.config)
    # Pairs come back untyped, like the values of a config file.
    pairs = {
        name: getattr(parsed.task, name) for name, kind in public_fields(cls).items() if typing.get_origin(kind) is dict
    }
    return overlay(parsed.task, pairs, "task") if pairs else parsed.task, nest(flags)


def _words(flag: str, values: list[str]) -> list[str]:
    return [f"{flag}={values[0]}"] if len(values) == 1 and values[0].startswith("-") else [flag, *values]


def _draft(cls: type[Task], values: Mapping[str, Any]) -> Any:
    """The task with its defaults, made without its constructor since required fields may still be missing."""
    draft = object.__new__(cls)
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        default = field.default if field.default is not dataclasses.MISSING else tyro.MISSING
        default = field.default_factory() if field.default_factory is not dataclasses.MISSING else default
        if field.init or default is not tyro.MISSING:
            object.__setattr__(draft, field.name, values.get(field.name, default))
    return draft


def _is_first_process() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _say_and_leave(text: str) -> NoReturn:
    if _is_first_process():
        print(text, flush=True)
    sys.exit(0)
