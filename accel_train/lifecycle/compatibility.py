"""Compare a launch with the run that it would go on with."""

import os
from typing import Any

from accel_train.base.errors import UserError
from accel_train.base.name_globs import matches
from accel_train.config.conversion import flag_name, flatten
from accel_train.config.layers import HIDDEN, LENGTHS, ONE_OFF
from accel_train.config.schema import DEFAULT_STEPS

FREE = (
    *ONE_OFF,
    *("format_version", "out", "workers", "note", "profile", "recompute", "init_from", "init_strict", "last_phase"),
    *("log", "media", "track", "checkpoint", "optim.max_skips", "cuda.allocator"),
    *("eval.batch_size", "eval.at_start", "eval.test_every", "eval.save_metrics", "eval.save_outputs"),
    *("distributed.find_unused_parameters", "distributed.bucket_*", "distributed.backend"),
    *("distributed.timeout_minutes", "distributed.shard*"),
)
"""Settings that leave the weights as they are, up to rounding."""
COMPARED_APART = (*LENGTHS, "micro_batch_size", "recipe")
OPEN_ENDED = (
    "loss_weights",
    "loss_schedules",
    "data.weights",
    "optim.options",
    "optim.groups",
    "optim.schedules",
    "optim.clip_modules",
)
"""Settings whose keys are the user's, so that a key on one side only is a change and not a newer version's setting."""


def length_of(settings: dict[str, Any]) -> tuple[str, float]:
    return next(((unit, settings[unit]) for unit in LENGTHS if settings[unit] is not None), ("steps", DEFAULT_STEPS))


def _comparable_length(identity: dict[str, Any]) -> tuple[str, float]:
    steps = identity["total_steps"]
    return ("steps", steps) if steps is not None else length_of(identity["settings"])


def is_longer(old: dict[str, Any], new: dict[str, Any]) -> bool:
    (old_unit, old_length), (new_unit, new_length) = _comparable_length(old), _comparable_length(new)
    return old_unit == new_unit and new_length > old_length


def has_other_length(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return _comparable_length(old) != _comparable_length(new)


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    before, now = flatten(old), flatten(new)
    free = [*FREE, *COMPARED_APART]
    if not (before["eval.best"] or now["eval.best"]):
        free += ["eval.every", "eval.every_epochs"]
    lines = []
    if before["recipe"].rpartition(":")[2] != now["recipe"].rpartition(":")[2]:
        return [f"the task: {before['recipe']} -> {now['recipe']}"]
    for key in before | now:
        was, is_now = before.get(key), now.get(key)
        is_open_ended = any(matches(key, group) for group in OPEN_ENDED) or key.count(".") > 1
        if any(matches(key, pattern) for pattern in free) or not (is_open_ended or (key in before and key in now)):
            continue
        if was != is_now and HIDDEN not in (was, is_now) and not _is_same_path(was, is_now):
            group = next((group for group in OPEN_ENDED if matches(key, group)), key)
            lines.append(f"{flag_name(group)}{key[len(group) :].replace('.', ' ', 1)}: {was} -> {is_now}")
    return lines


def _is_same_path(first: Any, second: Any) -> bool:
    are_paths = all(isinstance(value, str) and os.path.exists(value) for value in (first, second))
    return are_paths and os.path.samefile(first, second)


def review(old: dict[str, Any], new: dict[str, Any], folder: object, accept: bool) -> list[str]:
    """The notices to record. Raises for changes that would make it another run, unless they are accepted."""
    refused, notices = changed_settings(old["settings"], new["settings"]), []
    for name in old["data"] | new["data"]:
        was, now = old["data"].get(name, "no"), new["data"].get(name, "no")
        if was != now:
            refused.append(f"the length of the {name} data: {was} -> {now} samples")
    lengths = " -> ".join("--{} {}".format(*length_of(identity["settings"])) for identity in (old, new))
    if is_longer(old, new):
        notices.append(f"the run is longer ({lengths}), so its schedules are stretched from here on.")
    elif has_other_length(old, new) and length_of(old["settings"]) != length_of(new["settings"]):
        refused.append(f"the length: {lengths}")
    refuse_or_accept(refused, folder, accept)
    notices += [f"accepted a change of {line}" for line in refused]
    if old["micro_batch_size"] != new["micro_batch_size"]:
        sizes = f"{old['micro_batch_size']} -> {new['micro_batch_size']}"
        notices.append(f"the micro-batch size changes ({sizes}), so random draws differ from here on.")
    if None not in (old["task_file"], new["task_file"]) and old["task_file"] != new["task_file"]:
        notices.append("the task file was edited since the run was saved.")
    return notices


def refuse_or_accept(changes: list[str], folder: object, accept: bool) -> None:
    if changes and not accept:
        raise UserError(
            f"{folder} holds a run that differs from this launch (old -> new):\n  " + "\n  ".join(changes) + "\n"
            "Add --accept-changes to go on with the new values, add --fresh to set that run aside and start over, "
            "or choose another --out."
        )
