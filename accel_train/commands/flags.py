"""From the command line to a task and its config."""

import dataclasses
import io
import os
import shlex
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, NoReturn

import tyro

from accel_train.base.errors import UserError
from accel_train.base.hazards import FIRST_RULES
from accel_train.commands.flag_values import value_rules
from accel_train.commands.help import help_page
from accel_train.commands.unknown_flags import explain_unknown, positive_form
from accel_train.config import stored_settings
from accel_train.config.conversion import field_values, flag_name, flag_types, flatten, public_fields, to_plain
from accel_train.config.layers import (
    LENGTHS,
    apply_layers,
    config_class,
    nest,
    overlay,
    read_config_file,
    read_config_file_and_kind,
)
from accel_train.config.privacy import HiddenFields, has_hidden
from accel_train.config.schema import Config
from accel_train.config.task_lookup import RECIPES, check_task_class, find_task, is_same_task, task_name
from accel_train.config.traits import OF_LAUNCH, ONE_OFF, with_trait
from accel_train.config.yaml_reading import as_written
from accel_train.reporting.overview import versions
from accel_train.storage import forks, layout, weight_sources
from accel_train.storage.run_folder import read_hidden_fields, read_record
from accel_train.task import Task, method_of
from accel_train.workflows.eval_only import weights_to_evaluate

LoopOf = Callable[[type[Task]], Any]
"""From the task's class to the copy of the loop that will train it, or None."""


@dataclasses.dataclass
class _Layer:
    """The settings of one file."""

    source: Path
    settings: dict[str, Any]
    is_stored: bool
    """A run has written them, so they state every setting, and may hide some."""
    hashes: HiddenFields | None = None
    is_older: bool = False


def parse_command(
    arguments: Sequence[str], default_task: str | type[Task], loop_of: LoopOf = lambda _: None
) -> tuple[Task, Config]:
    """Later layers win: the task's defaults, the stored run's (for --eval-only and --resume), --config files, flags."""
    arguments = list(arguments)
    if "--version" in arguments:
        _say_and_leave(", ".join(f"{package} {version}" for package, version in versions().items()))
    reference = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    given = _group_flags(arguments, Config())
    layers = [_file_layer(Path(path).expanduser()) for path in given.pop("--config", [])]
    if "--out" not in given:
        for layer in layers:
            _refuse_config_of_a_copy(layer.source, layer.settings)
    named = next(filter(None, [reference, *[layer.settings.pop("recipe", None) for layer in reversed(layers)]]), None)
    stored, trained_by = None, None
    if "--eval-only" in given or any(layer.settings.get("eval_only") for layer in layers):
        stored = _layer_to_evaluate(layers, given, lambda: _task_class(named or default_task))
    elif (paths := _paths_given(layers, given)).get("resume"):  # a fork starts from its parent's settings
        out = paths.get("out") or Path("runs") / task_name(_task_class(named or default_task))
        if parent := forks.parent_settings(paths["resume"], out):
            stored = _Layer(Path("the parent run"), parent.settings, True, parent.hashes, parent.is_older)
    if stored:
        trained_by = stored.settings.pop("recipe", None)
    # A stored run names its task too, but only a recipe is taken from there: loading a run never runs its code.
    cls = _task_class(named or (trained_by in RECIPES and trained_by) or default_task)
    base = config_class(loop_of(cls))()
    given = {flag: values for flag, values in _group_flags(arguments, base).items() if flag != "--config"}
    if stored and is_same_task(trained_by, cls):
        # Flags of the loop that trained it may be unknown here, and evaluation needs none of them.
        known = {name: value for name, value in stored.settings.items() if name in ("task", *public_fields(base))}
        layers.insert(0, dataclasses.replace(stored, settings=stored_settings.with_known_fields(cls, known)))

    fields = [_take_task_fields(cls, base, layer, given) for layer in layers]
    task, flags = _parse_flags(cls, base, reduce(dict.__or__, fields, {}), [each.settings for each in layers], given)
    for layer, own in zip(layers, fields, strict=True):
        if layer.is_stored and to_plain(own) != to_plain({name: getattr(task, name) for name in own}):
            before = dataclasses.replace(task, **own)  # type: ignore[type-var]
            layer.settings = stored_settings.following_task(layer.settings, before, task, base)
    config = apply_layers(base, method_of(task, "default_settings")(), *(each.settings for each in layers), flags)
    stored_settings.refuse_hidden_settings(config)
    _refuse_flags_that_every_phase_sets(config, given)
    return task, config


def _file_layer(path: Path) -> _Layer:
    settings, is_stored = read_config_file_and_kind(path)
    hashes = read_hidden_fields(path.parent)
    return _Layer(path, settings, is_stored, hashes, is_older=bool(read_record(path.parent)) and not hashes)


def _take_task_fields(cls: type[Task], base: Config, layer: _Layer, given: Mapping[str, Any]) -> dict[str, Any]:
    """Remove them from the layer, and check the rest of it."""
    stated = layer.settings.pop("task", None) or {}
    try:
        if not isinstance(stated, dict):
            raise UserError("`task` takes the task's fields; name the task with `recipe`.")
        flags = {name: flag_name(f"task.{name}") for name in stated}
        replaced = [name for name, flag in flags.items() if any(f"{each}.".startswith(f"{flag}.") for each in given)]
        needed = {name: value for name, value in stated.items() if not (name in replaced and has_hidden(value))}
        values, missing = stored_settings.split_hidden(cls, needed, layer.hashes, layer.is_older)
        if missing:
            raise UserError(
                f"the value of task.{missing[0]} is hidden, since it looks like a credential or like data, and the "
                f"default is not known to be the same. Give {flags[missing[0]]} again."
            )
        overlay(base, layer.settings)
        return field_values(cls, values, "task")
    except UserError as error:
        raise UserError(f"In {layer.source}: {error}") from None


def _refuse_flags_that_every_phase_sets(config: Config, given: Mapping[str, Any]) -> None:
    if not config.phases or config.eval_only:
        return
    own = [{flag_name(path) for path in flatten(nest(phase))} for phase in config.phases.values()]
    for flag in given:
        if flag[2:] not in LENGTHS and all(flag in flags or positive_form(flag) in flags for flags in own):
            raise UserError(f"{flag} would do nothing, since every phase sets it itself. Change it in --phases.")


def _refuse_config_of_a_copy(path: Path, layer: Mapping[str, Any]) -> None:
    """A copied run folder's config.yaml still names the original."""
    out, own_id = Path(str(layer.get("out"))).expanduser(), read_record(path.parent).get("run_id")
    if own_id and read_record(out).get("run_id") == own_id and not out.samefile(path.parent):
        raise UserError(
            f"{path} lies in a copy of the run in {out}, and its `out` still names that one. "
            f"Add --out {shlex.quote(str(path.parent))} to train the copy, or --out {shlex.quote(str(out))} for the "
            "original."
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


def _layer_to_evaluate(
    layers: list[_Layer], given: Mapping[str, list[str]], task_class: Callable[[], type[Task]]
) -> _Layer:
    """--eval-only builds the model as it was trained, without its flags being typed again."""
    paths = _paths_given(layers, given)
    out = paths.get("out") or Path("runs") / task_name(task_class())
    source = weights_to_evaluate(out, paths.get("init_from"), is_out_named="out" in paths)
    info = weight_sources.read_info(source)
    settings = read_config_file(out / layout.CONFIG) if source == out else dict(info.config)
    dropped = {"format_version", *with_trait(Config, ONE_OFF, OF_LAUNCH)}
    kept = {key: value for key, value in settings.items() if key not in dropped}
    hashes = read_hidden_fields(out) if source == out else weight_sources.hidden_fields(source)
    return _Layer(Path("the stored run"), kept, True, hashes, is_older=info.rules == FIRST_RULES)


def _paths_given(layers: list[_Layer], given: Mapping[str, list[str]]) -> dict[str, Path]:
    """Those that say where stored settings lie, and so are needed before the flags are parsed."""
    keys = ("out", "init_from", "resume")
    places = {key: value for layer in layers for key, value in layer.settings.items() if key in keys}
    places |= {key: given[flag_name(key)][0] for key in keys if given.get(flag_name(key))}
    return {key: Path(as_written(value)).expanduser() for key, value in places.items() if value not in (None, "None")}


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
        defaults = reduce(overlay, [method_of(draft, "default_settings")() if is_whole else {}, *layers], base)
        _say_and_leave(help_page(draft, defaults, topics))
    command = dataclasses.make_dataclass(
        "Command", [("task", cls), ("config", Annotated[type(base), tyro.conf.arg(name="")])], frozen=True
    )
    parsed: Any
    with nullcontext() if is_first_process() else redirect_stderr(io.StringIO()):  # one message is enough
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


def is_first_process() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _say_and_leave(text: str) -> NoReturn:
    if is_first_process():
        print(text, flush=True)
    sys.exit(0)
