"""Settings that a run has stored, for the task as it is today: it may have lost fields, or be given other values."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NoReturn

from accel_train.base.errors import UserError, shortlist
from accel_train.config.conversion import field_values, flag_name, flatten, public_fields, to_plain
from accel_train.config.layers import nest, overlay
from accel_train.config.privacy import HiddenFields, has_hidden, hide, is_same_as_hidden
from accel_train.config.schema import Config
from accel_train.task import Task, method_of

log = logging.getLogger(__name__)


def known_fields(cls: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Without the fields that the dataclass, or one inside it, no longer has."""
    fields, known = public_fields(cls), {}
    for name, value in nest(stored).items():
        if name in fields:
            is_group = dataclasses.is_dataclass(fields[name]) and isinstance(value, Mapping)
            known[name] = known_fields(fields[name], value) if is_group else value
    return known


def with_known_fields(cls: type[Task], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same for all settings of a run, whose phases may set fields too."""
    known = nest(settings)
    if "task" in known:
        known["task"] = known_fields(cls, known["task"] or {})
    if known.get("phases"):
        known["phases"] = {name: with_known_fields(cls, phase) for name, phase in known["phases"].items()}
    return known


def split_hidden(
    cls: type[Task], stored: Mapping[str, Any], hashes: HiddenFields | None, is_older: bool
) -> tuple[dict[str, Any], list[str]]:
    """The fields that have their values, and the names of the hidden ones that did not have today's default.

    A run of an older release cannot tell, so there the default is taken, as it always was.
    """
    hidden = [name for name, value in stored.items() if has_hidden(value)]
    values = {name: value for name, value in stored.items() if name not in hidden}
    if is_older and hidden:
        log.warning(f"The run hides the value of {shortlist(hidden)}. Unless it is given, the default stands for it.")
        return values, []
    return values, [name for name in hidden if not _was_default(cls, name.replace("-", "_"), stored[name], hashes)]


def _was_default(cls: Any, name: str, stored: Any, hashes: HiddenFields | None) -> bool:
    field = cls.__dataclass_fields__.get(name)
    if field is None or field.default is field.default_factory is dataclasses.MISSING:
        return False
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    hidden: dict[str, Any] = {}
    is_alike = hide(to_plain(default), f"task.{name}", hidden) == stored
    return is_alike and bool(hidden) and all(is_same_as_hidden(path, value, hashes) for path, value in hidden.items())


def build_stored_task(cls: type[Task], stored: Mapping[str, Any], hashes: HiddenFields | None, is_older: bool) -> Task:
    """A field whose value is not stored is refused at its first use, so a model that needs none loads without."""
    values, missing = split_hidden(cls, known_fields(cls, stored), hashes, is_older)
    return cls(**field_values(cls, values, "task"), **{name: _Hidden(cls, name) for name in missing})


class _Hidden:
    def __init__(self, cls: type[Task], name: str) -> None:
        self._message = (
            f"{cls.__name__}.{name} is needed, and the stored settings hide its value, since it looks like a "
            f"credential or like data. Give the task itself in place of its class: {cls.__name__}({name}=...)."
        )

    def _refuse(self, *_: Any) -> NoReturn:
        raise UserError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # as copying and inspection ask for
            raise AttributeError(name)
        self._refuse()

    __eq__ = __ne__ = __hash__ = __bool__ = __str__ = __repr__ = __format__ = __fspath__ = _refuse
    __len__ = __iter__ = __getitem__ = __contains__ = __add__ = __radd__ = __int__ = __index__ = _refuse


def refuse_hidden_settings(config: Config) -> None:
    """Those of a stored config that no flag has replaced."""
    for path, value in flatten(to_plain(config)).items():
        if has_hidden(value) and path != "note":
            raise UserError(
                f"The stored settings hide the value of {path}. Give {flag_name(path.partition('.')[0])} again."
            )


def inherited_by(task: Task, stored: Mapping[str, Any], base: Config) -> dict[str, Any]:
    """A stored run's settings, for a task object whose fields may have other values."""
    settings = {key: value for key, value in stored.items() if key in public_fields(base)}
    fields = known_fields(task, stored.get("task") or {})
    other = {name: was for name, was in fields.items() if not has_hidden(was) and was != to_plain(getattr(task, name))}
    if not other:
        return settings
    before = dataclasses.replace(task, **field_values(type(task), other, "task"))  # type: ignore[type-var]
    return following_task(settings, before, task, base)


def following_task(stored: Mapping[str, Any], before: Task, now: Task, base: Config) -> dict[str, Any]:
    """A stored config states what `default_settings` derived from the old fields. That follows the new ones."""
    then, today = (to_plain(overlay(base, method_of(task, "default_settings")())) for task in (before, now))
    return _rebased(stored, then, today)


def _rebased(stored: Mapping[str, Any], then: Mapping[str, Any], today: Mapping[str, Any]) -> dict[str, Any]:
    absent, rebased = object(), {}
    for key in [*stored, *(key for key in today if key not in then)]:
        value, old, new = (tree.get(key, absent) for tree in (stored, then, today))
        if old != new and all(isinstance(each, Mapping) for each in (value, old, new)):
            value = _rebased(value, old, new)
        elif value == old:
            value = new
        if value is not absent:
            rebased[key] = value
    return rebased
