"""Compare a launch with the run that it would resume."""

import os
import typing
from contextlib import suppress
from typing import Any

from accel_train.base.errors import UserError, shortlist
from accel_train.base.name_globs import matches
from accel_train.config.conversion import flag_name, flatten, from_plain, public_fields, to_plain
from accel_train.config.layers import HIDDEN, LENGTHS
from accel_train.config.schema import DEFAULT_STEPS, Config
from accel_train.config.traits import COMPARED_APART, FREE, LENGTH, ONE_OFF, PICKS_BEST, annotations_of, with_trait
from accel_train.data.sample_prints import differing
from accel_train.lifecycle.agreement import SORT
from accel_train.lifecycle.loop_source import describe_change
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
    before, now = flatten(_with_newer_defaults(old, config)), flatten(new)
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
        group = next((group for group in open_ended if matches(key, group)), None)
        is_comparable = group or key.count(".") > 1 or (key in before and key in now)
        if any(matches(key, pattern) for pattern in free) or not is_comparable:
            continue
        if was != is_now and HIDDEN not in (was, is_now) and not _is_same_path(was, is_now):
            group = group or key
            lines.append(f"{flag_name(group)}{key[len(group) :].replace('.', ' ', 1)}: {was} -> {is_now}")
    return lines


def _with_newer_defaults(old: dict[str, Any], config: Config) -> dict[str, Any]:
    """A setting that was added since the run began had its default in that run."""
    known = {name: value for name, value in old.items() if name in public_fields(config)}
    with suppress(UserError):  # a flag of a copied loop has another type now, which then shows as a change
        return old | to_plain(from_plain(type(config), known, ""))
    return old


def _is_same_path(first: Any, second: Any) -> bool:
    are_paths = all(isinstance(value, str) and os.path.exists(value) for value in (first, second))
    return are_paths and os.path.samefile(first, second)


def review(old: Identity, new: Identity, folder: object, config: Config) -> list[str]:
    """The notices to record. Raises for changes that would make it another run, unless they are accepted."""
    refused, notices = changed_settings(old["settings"], new["settings"], config), []
    for name in old["data"] | new["data"]:
        was, now = old["data"].get(name, "no"), new["data"].get(name, "no")
        if was != now:
            refused.append(f"the length of the {name} data: {was} -> {now} samples")
    if not refused and (names := differing(old.get("prints", {}), new.get("prints", {}))):
        refused.append(f"the data: {shortlist(names, 4)}. {SORT}")
    if "threads" in old and "threads" in new and old["threads"] != new["threads"]:
        refused.append(f"OMP_NUM_THREADS, on which exact sums depend: {old['threads']} -> {new['threads']}")
    lengths = " -> ".join("--{} {}".format(*length_of(identity["settings"])) for identity in (old, new))
    if is_longer(old, new):
        notices.append(f"the run is longer ({lengths}), so its schedules are stretched from here on.")
    elif has_other_length(old, new) and length_of(old["settings"]) != length_of(new["settings"]):
        refused.append(f"the length: {lengths}")
    if old.get("micro_batches") != new.get("micro_batches"):
        counts = [identity.get("micro_batches", "no batch sampler") for identity in (old, new)]
        refused.append("--micro-batches: {} -> {}".format(*counts))
    refuse_or_accept(refused, folder, config.accept_changes)
    notices += [f"accepted a change of {line}" for line in refused]
    if old["micro_batch_size"] != new["micro_batch_size"]:
        sizes = f"{old['micro_batch_size']} -> {new['micro_batch_size']}"
        notices.append(f"the micro-batch size changes ({sizes}), so random draws differ from here on.")
    if None not in (old["task_file"], new["task_file"]) and old["task_file"] != new["task_file"]:
        notices.append("the task file was edited since the run was saved.")
    if change := describe_change(old.get("loop"), new.get("loop")):
        notices.append(change)
    return notices


def refuse_or_accept(changes: list[str], folder: object, accept: bool) -> None:
    if changes and not accept:
        raise UserError(
            f"{folder} holds a run that differs from this launch (old -> new):\n  " + "\n  ".join(changes) + "\n"
            "Add --accept-changes to resume with the new values, add --fresh to set that run aside and start over, "
            "or choose another --out."
        )
