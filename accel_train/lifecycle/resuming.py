"""Decide, on the main process, where a launch starts; then make the run folder match that point."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_train.base.atomic_files import scratch_folder, sha256, write_text
from accel_train.base.errors import UserError
from accel_train.config.layers import to_yaml
from accel_train.config.schema import Config
from accel_train.lifecycle import compatibility
from accel_train.storage import checkpoints as store
from accel_train.storage import layout
from accel_train.storage.checkpoints import Checkpoint
from accel_train.storage.mirror import Mirror, prepare_remote
from accel_train.storage.records import Identity, RunRecord
from accel_train.storage.run_folder import (
    add_notice,
    is_finished,
    read_record,
    set_aside,
    start_over,
    update_record,
)


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint | None = None
    identity: Identity | None = None
    """Of the run so far; None for a new one."""
    is_finished: bool = False
    is_named: bool = False
    """By --resume, and for the first time: after a kill, the same command must not go back again."""


def find_origin(
    config: Config, folder: Path, settings: dict[str, Any], checksums: dict[Path, str] | None = None
) -> Origin:
    if config.fresh:
        if config.init_from and config.init_from.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"--fresh would move --init-from {config.init_from} away. Choose another --out.")
        return Origin()
    record = read_record(folder)
    if record.get("phases") or record.get("is_evaluation"):
        held = "a run in phases, and this launch has none" if record.get("phases") else "an evaluation"
        raise UserError(f"{folder} holds {held}. Add --fresh to set it aside, or choose another --out.")
    if config.resume and not has_gone_back(config, record, settings):
        checkpoint = store.open_checkpoint(config.resume)
        if store.list_checkpoints(folder / layout.CHECKPOINTS) and not is_kin(record, checkpoint):
            raise UserError(f"--out {folder} holds another run than --resume {config.resume}. Choose a new --out.")
        return Origin(checkpoint, checkpoint.manifest["identity"], is_named=True)
    if is_finished(folder):
        return Origin(None, record["identity"], is_finished=True)
    newest = latest_checkpoint(config, folder, checksums)
    return Origin(newest, newest.manifest["identity"]) if newest else Origin()


def has_gone_back(config: Config, record: RunRecord, settings: dict[str, Any]) -> bool:
    """Whether this very command has carried out its --resume already."""
    assert config.resume
    if "resumed_from" not in record:
        return False
    path, earlier, *checksum = record["resumed_from"]
    # The project may have moved since: a checkpoint is known by its contents or, once it is gone, by its path.
    _, _, now = resumed_from(config.resume, settings)
    is_same_path = path == str(config.resume.resolve()) or path.endswith(f"/{os.path.normpath(config.resume)}")
    is_same = checksum == [now] if checksum and now else is_same_path
    return is_same and not compatibility.changed_settings(earlier, settings, config)


def resumed_from(checkpoint: Path, settings: dict[str, Any]) -> list[Any]:
    """The entry of `run.json` for a --resume."""
    checksums = checkpoint / store.CHECKSUMS
    return [str(checkpoint.resolve()), settings, sha256(checksums) if checksums.is_file() else None]


def is_kin(record: RunRecord, checkpoint: Checkpoint) -> bool:
    return checkpoint.manifest["run_id"] in (record.get("run_id"), record.get("parent_id"))


def latest_checkpoint(config: Config, folder: Path, checksums: dict[Path, str] | None = None) -> Checkpoint | None:
    prepare_remote(config, folder / layout.CHECKPOINTS)
    checkpoint = store.newest_whole(folder / layout.CHECKPOINTS, checksums)
    record = read_record(folder)
    if checkpoint is None and (record.get("has_had_checkpoint") or record.get("finished")):
        raise UserError(
            f"{folder} holds a run, but no checkpoint to resume from. Put one back into checkpoints/, start a new "
            "run from its weights with --init-from, or add --fresh to set it aside and start over."
        )
    return checkpoint


def begin(config: Config, folder: Path, origin: Origin, identity: Identity) -> tuple[Origin, str]:
    """The first change to the folder, after everything about the launch was accepted. Gives the run's id too."""
    notices = compatibility.review(origin.identity, identity, folder, config) if origin.identity else []
    if origin.identity and origin.is_finished:
        if not compatibility.has_other_length(origin.identity, identity):
            Mirror(config, folder / layout.CHECKPOINTS, read_record(folder)["first_step"]).close(is_in_a_hurry=False)
            return origin, read_record(folder)["run_id"]
        origin = Origin(latest_checkpoint(config, folder), origin.identity)
    if config.fresh:
        prepare_remote(config, folder / layout.CHECKPOINTS, set_aside_after=0)
        start_over(folder)

    changes: RunRecord = {"finished": False}
    if origin.checkpoint and not is_kin(read_record(folder), origin.checkpoint):
        changes["parent_id" if origin.is_named else "run_id"] = origin.checkpoint.manifest["run_id"]
    if config._phase:
        changes["run_id"] = config._phase.run_id
    record = update_record(folder, **changes)
    if origin.is_named and origin.checkpoint:
        source = resumed_from(origin.checkpoint.path, identity["settings"])
        origin = Origin(_go_back(config, folder, origin.checkpoint), origin.identity)
        update_record(folder, resumed_from=source)
    if config._phase:
        update_record(config._phase.top, finished=False)
    store.remove_partials(folder)
    store.remove_partials(folder / layout.CHECKPOINTS)
    for name in layout.SUMMARIES:
        (folder / name).unlink(missing_ok=True)
        if config._phase:
            (config._phase.top / name).unlink(missing_ok=True)
    write_text(folder / layout.CONFIG, to_yaml(identity["settings"]))
    for notice in notices:
        add_notice(folder, origin.checkpoint.info.step if origin.checkpoint else 0, notice)
    return origin, record["run_id"]


def _go_back(config: Config, folder: Path, named: Checkpoint) -> Checkpoint:
    """Make the named checkpoint this folder's newest. What came after it is set aside."""
    assert config.resume
    checkpoints, step, best = folder / layout.CHECKPOINTS, named.info.step, named.manifest["state"]["best_step"]
    prepare_remote(config, checkpoints, set_aside_after=step)
    for source in (named.path.with_name(store.checkpoint_name(best or step)), named.path):
        target = checkpoints / store.checkpoint_name(step if source is named.path else best or step)
        if source.exists() and not target.exists():
            with scratch_folder(target) as partial:
                shutil.copytree(source, partial, dirs_exist_ok=True)
                partial.rename(target)
    later = [path.name for path in store.list_checkpoints(checkpoints) if store.step_of(path.name) > step]
    outcome = [*layout.OUTCOME, *read_record(folder).get("exports", [])]
    kept = set_aside(
        folder, [*(f"{layout.CHECKPOINTS}/{name}" for name in reversed(later)), *outcome], f"after-step-{step}"
    )
    update_record(folder, has_had_checkpoint=True)
    add_notice(folder, step, f"resuming from {config.resume}." + (f" What came after it is in {kept}." if kept else ""))
    return Checkpoint(checkpoints / store.checkpoint_name(step), named.manifest)
