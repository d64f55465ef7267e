"""Compare a launch with the run that it would resume."""

import os
import typing
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accel_train.base.errors import UserError, shortlist
from accel_train.base.name_globs import matches
from accel_train.config.conversion import flag_name, flatten, from_plain, public_fields, to_plain
from accel_train.config.layers import LENGTHS
from accel_train.config.privacy import HIDDEN, has_hidden, hide
from accel_train.config.schema import DEFAULT_STEPS, Config
from accel_train.config.traits import COMPARED_APART, FREE, LENGTH, ONE_OFF, PICKS_BEST, annotations_of, with_trait
from accel_train.data import contents
from accel_train.data.contents import differing
from accel_train.lifecycle import provenance
from accel_train.lifecycle.agreement import SORT
from accel_train.lifecycle.provenance import describe_change
from accel_train.storage.records import Identity


def length_of(settings: dict[str, Any]) -> tuple[str, float]:
    return next(((unit, settings[unit]) for unit in LENGTHS if settings[unit] is not None), ("steps", DEFAULT_STEPS))


def _comparable_length(identity: Identity) -> tuple[str, float]:
    steps = identity["total_steps"]
    return ("steps", steps) if steps is not None else length_of(identity["settings"])


def is_longer(old: Identity, new: Identity) -> bool:
    (old_unit, old_length), (new_unit, new_length) = _comparable_length(old), _comparable_length(new)
    return old_unit == new_unit and new_length > old_length


def has_other_length(old: Identity, new: Identity) -> bool:
    return _comparable_length(old) != _comparable_length(new)


def changed_settings(old: dict[str, Any], new: dict[str, Any], config: Config) -> list[str]:
    """One line for each difference that would make it another run. `config` is of this launch's class."""
    before, now = flatten(hide(_with_newer_defaults(old, config), "", {})), flatten(new)
    if before["recipe"].rpartition(":")[2] != now["recipe"].rpartition(":")[2]:
        return [f"the task: {before['recipe']} -> {now['recipe']}"]
    free = ["format_version", "recipe", *with_trait(config, FREE, ONE_OFF, LENGTH, COMPARED_APART)]
    if not (before["eval.best"] or now["eval.best"]):
        free += with_trait(config, PICKS_BEST)
    # Their keys are the user's, so a key on one side only is a change, and not a field that a task has gained.
    open_ended = [path for path, kind in annotations_of(config).items() if typing.get_origin(kind) is dict]
    lines = []
    for key in before | now:
        was, is_now = before.get(key), now.get(key)
        if was == is_now or repr(was) == repr(is_now):  # NaN equals nothing
            continue
        group = next((group for group in open_ended if matches(key, group)), None)
        is_comparable = group or key.count(".") > 1 or (key in before and key in now)
        if any(matches(key, pattern) for pattern in free) or not is_comparable:
            continue
        if HIDDEN not in (was, is_now) and not _is_hidden_anew(was, is_now) and not _is_same_path(was, is_now):
            group = group or key
            lines.append(f"{flag_name(group)}{key[len(group) :].replace('.', ' ', 1)}: {was} -> {is_now}")
    return lines


def _with_newer_defaults(old: dict[str, Any], config: Config) -> dict[str, Any]:
    """A setting that was added since the run began had its default in that run."""
    known = {name: value for name, value in old.items() if name in public_fields(config)}
    with suppress(UserError):  # a flag of a copied loop has another type now, which then shows as a change
        return old | to_plain(from_plain(type(config), known, ""))
    return old


def _is_hidden_anew(was: Any, now: Any) -> bool:
    """Whether it differs only in the part that is hidden now, like a URL that has got a password."""
    if not (isinstance(was, str) and isinstance(now, str) and has_hidden([was, now])):
        return False
    return len({text.replace(f"{HIDDEN}@", "").partition("?")[0] for text in (was, now)}) == 1


def _is_same_path(first: Any, second: Any) -> bool:
    are_paths = all(isinstance(value, str) and os.path.exists(value) for value in (first, second))
    return are_paths and os.path.samefile(first, second)


@dataclass(frozen=True)
class Differences:
    """Between a launch and the run so far, a line each."""

    changes: list[str]
    """They make it another run."""
    edits: list[str]
    """Of the task's code or of a hidden setting. They may be harmless."""
    notices: list[str]
    can_be_accepted: bool
    """Not if the run would have to start from other weights."""
    may_be_edited: bool
    """The task's file has changed, and its code cannot be compared."""


def compare(old: Identity, new: Identity, config: Config, is_fork: bool) -> Differences:
    changes, notices = changed_settings(old["settings"], new["settings"], config), []
    for name in old["data"] | new["data"]:
        was, now = old["data"].get(name, "no"), new["data"].get(name, "no")
        if was != now:
            changes.append(f"the length of the {name} data: {was} -> {now} samples")
    if not changes and (names := _changed_data(old, new)):
        changes.append(f"the data: {shortlist(names, 4)}. If you have not changed it: {SORT}")
    if "threads" in old and "threads" in new and old["threads"] != new["threads"]:
        changes.append(f"OMP_NUM_THREADS, on which exact sums depend: {old['threads']} -> {new['threads']}")
    lengths = " -> ".join("--{} {}".format(*length_of(identity["settings"])) for identity in (old, new))
    if is_longer(old, new):
        notices.append(f"the run is longer ({lengths}), so its schedules are stretched from here on.")
    elif has_other_length(old, new) and length_of(old["settings"]) != length_of(new["settings"]):
        changes.append(f"the length: {lengths}")
    if old.get("micro_batches") != new.get("micro_batches"):
        counts = [identity.get("micro_batches", "no batch sampler") for identity in (old, new)]
        changes.append("--micro-batches: {} -> {}".format(*counts))
    start, can_be_accepted = None, True
    if "start" in old:
        start, can_be_accepted = provenance.compare_starts(old["start"], new.get("start"), is_fork)
    elif config.init_from and not config._call.phase and not old["settings"].get("init_from"):
        notices.append(f"--init-from {config.init_from} is not read, since the run has weights of its own.")

    if old["micro_batch_size"] != new["micro_batch_size"]:
        sizes = f"{old['micro_batch_size']} -> {new['micro_batch_size']}"
        notices.append(f"the micro-batch size changes ({sizes}), so random draws differ from here on.")
    edits = [provenance.describe_edit(old.get("code"), new["code"]), *provenance.changed_hidden_settings(old, new)]
    is_code_compared = "code" in old and old["code"]["python"] == new["code"]["python"]
    files = old["task_file"], new["task_file"]
    may_be_edited = not is_code_compared and None not in files and files[0] != files[1]
    if may_be_edited:
        notices.append("the task file was edited since the run was saved.")
    if change := describe_change(old.get("loop"), new.get("loop")):
        notices.append(change)
    return Differences(
        list(filter(None, [*changes, start])), list(filter(None, edits)), notices, can_be_accepted, may_be_edited
    )


def _changed_data(old: Identity, new: Identity) -> list[str]:
    is_same_platform = old.get("platform") == new.get("platform")
    tolerance = contents.ON_THIS_PLATFORM if is_same_platform else contents.ON_ANOTHER
    names = differing(old.get("prints", {}), new.get("prints", {}))
    return list(dict.fromkeys(names + differing(old.get("contents", {}), new.get("contents", {}), tolerance)))


def refuse_or_accept(changes: list[str], folder: object, config: Config, can_go_on: bool = True) -> None:
    """`can_go_on` is whether any step remains that the new values could hold for."""
    if not changes or (config.accept_changes and can_go_on):
        return
    remedy = (
        "Add --fresh to set that run aside and start over, or choose another --out (in Python, fresh=True or out=)."
    )
    if can_go_on:
        remedy = f"Add --accept-changes to resume with the new values (in Python, accept_changes=True). {remedy}"
    lines = "".join(f"\n  {line}" for line in changes)
    raise UserError(f"{folder} holds a run that differs from this launch (old -> new):{lines}\n{remedy}")
