"""The settings that a fork, `--resume CHECKPOINT --out NEW`, starts from: its parent's."""

from pathlib import Path
from typing import Any, NamedTuple

from accel_train.base.hazards import FIRST_RULES
from accel_train.config.layers import read_config_file
from accel_train.config.privacy import HiddenFields
from accel_train.config.schema import Config
from accel_train.config.traits import ONE_OFF, with_trait
from accel_train.storage import layout
from accel_train.storage.checkpoints import MANIFEST, read_manifest
from accel_train.storage.run_folder import read_hidden_fields, read_record

OF_ONE_RUN = ("format_version", "out", "note", "last_phase", "viewer", "init_from")
"""A fork has its own. It needs no --init-from, since its weights are the checkpoint's."""


class Parent(NamedTuple):
    settings: dict[str, Any]
    hashes: HiddenFields | None
    is_older: bool


def parent_settings(checkpoint: Path, out: Path | None) -> Parent | None:
    """Also where the run goes back to a checkpoint of its own. Once that is gone, the fork in `out` has them."""
    record = read_record(out) if out else {}
    # A fork of an earlier release did not start from its parent's settings, so it goes on with its own.
    is_older_fork = "parent_id" in record and "rules" not in (record.get("launches") or [{"rules": None}])[0]
    if (checkpoint / MANIFEST).is_file() and not is_older_fork:
        manifest = read_manifest(checkpoint)
        settings, hashes = dict(manifest["identity"]["settings"]), manifest["identity"].get("hidden")
        is_older = manifest["identity"].get("rules", FIRST_RULES) == FIRST_RULES
        if manifest["phase"]:  # it has the settings of its own phase only
            top = checkpoint.resolve().joinpath("../../../..").resolve()
            if not (top / layout.CONFIG).is_file():
                return None
            settings, hashes = read_config_file(top / layout.CONFIG), read_hidden_fields(top)
        is_own = record.get("run_id") == manifest["run_id"]
    elif out and record.get("resumed_from"):
        settings, hashes = read_config_file(out / layout.CONFIG), read_hidden_fields(out)
        is_older, is_own = hashes is None, True
    else:
        return None
    kept = {key: value for key, value in settings.items() if key not in (*OF_ONE_RUN, *with_trait(Config, ONE_OFF))}
    if not is_own:  # two runs must not share a mirror, or a name in a tracker
        kept["checkpoint"] = kept["checkpoint"] | {"remote": None}
        kept["track"] = kept["track"] | {"name": None}
    kept["distributed"] = {key: value for key, value in kept["distributed"].items() if key not in ("shard", "backend")}
    if (
        settings["checkpoint"].get("leave_out_frozen")
        or settings["checkpoint"].get("leave_out")
        or settings.get("export_trainable_only")
    ):
        kept["init_from"] = settings.get("init_from")  # which has what the checkpoint leaves out
    return Parent(kept, hashes, is_older)
