"""Decide, on the main process, where a launch starts; then make the run folder match that point."""

import logging
import os
import shutil
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accel_train.base.errors import UserError
from accel_train.base.files import sha256
from accel_train.base.hazards import FIRST_RULES, RULES
from accel_train.config.schema import Config
from accel_train.context import Resumption
from accel_train.lifecycle import compatibility
from accel_train.lifecycle.provenance import describe_change, is_edited
from accel_train.storage import checkpoints as store
from accel_train.storage import layout, own_files, weight_sources
from accel_train.storage.checkpoints import Checkpoint
from accel_train.storage.mirror import complete_mirror, prepare_remote
from accel_train.storage.notes import note_path, write_note
from accel_train.storage.records import Identity, RunRecord
from accel_train.storage.run_folder import (
    add_notice,
    exported_files,
    finished_identity,
    is_finished,
    keep_notice,
    read_record,
    reopen,
    start_over,
    update_record,
    write_settings,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint | None = None
    identity: Identity | None = None
    """Of the run so far; None for a new one."""
    is_finished: bool = False
    is_named: bool = False
    """By --resume, and for the first time: after a kill, the same command must not go back again."""
    data_info: dict[str, Any] = field(default_factory=dict)
    """That of the run's weights."""
    rules: int = RULES

    def can_go_on(self, config: Config, is_longer: bool) -> bool:
        """Whether steps remain, in this run or in a later phase."""
        return not self.is_finished or is_longer or bool(config._call.phase and not config._call.phase.is_last)


def _origin_at(checkpoint: Checkpoint, is_named: bool = False) -> Origin:
    info = checkpoint.info
    return Origin(checkpoint, checkpoint.manifest["identity"], False, is_named, info.data_info, info.rules)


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
        return _origin_at(checkpoint, is_named=True)
    if is_finished(folder):
        identity, data_info = finished_identity(folder), weight_sources.read_info(folder).data_info
        return Origin(None, identity, True, data_info=data_info, rules=identity.get("rules", FIRST_RULES))
    newest = latest_checkpoint(config, folder, checksums)
    return _origin_at(newest) if newest else Origin(rules=record.get("rules", RULES))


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
    if checkpoint and record.get("has_had_checkpoint") and not is_kin(record, checkpoint):
        raise UserError(
            f"{checkpoint.path} is of another run than {folder}. Move it out of that folder, or resume from it with "
            "--resume and a new --out."
        )
    return checkpoint


@dataclass(frozen=True)
class Decision:
    """How a launch goes on, once all that can be known before its first step has been accepted."""

    origin: Origin
    run_id: str
    notices: list[str]
    resumption: Resumption


def decide(config: Config, folder: Path, origin: Origin, identity: Identity) -> Decision:
    """Raises for whatever would make it another run, unless that is accepted."""
    notices, resumption = _review(config, folder, origin, identity)
    if origin.identity and origin.is_finished:
        if compatibility.has_other_length(origin.identity, identity):
            origin = replace(origin, checkpoint=latest_checkpoint(config, folder), is_finished=False)
        else:
            for notice in notices:
                log.warning(f"Notice: {notice}")
            if not config._call.phase:
                complete_mirror(config, folder)
    record = RunRecord() if config.fresh else read_record(folder)
    run_id = record.get("run_id") or uuid.uuid4().hex[:12]
    if origin.checkpoint and not origin.is_named and not is_kin(record, origin.checkpoint):
        run_id = origin.checkpoint.manifest["run_id"]
    return Decision(origin, config._call.phase.run_id if config._call.phase else run_id, notices, resumption)


def _review(config: Config, folder: Path, origin: Origin, identity: Identity) -> tuple[list[str], Resumption]:
    if origin.identity is None:
        return [], Resumption()
    is_fork = origin.is_named or "parent_id" in read_record(folder)
    found = compatibility.compare(origin.identity, identity, config, is_fork)
    is_longer = compatibility.is_longer(origin.identity, identity)
    can_go_on = origin.can_go_on(config, is_longer)
    # An edit alone goes on trial: the first steps will show whether it matters.
    is_on_trial = not (found.changes or config.accept_changes or origin.is_finished)
    refused = [] if is_on_trial else found.changes + found.edits
    loops = origin.identity.get("loop"), identity.get("loop")
    if not can_go_on and origin.rules > FIRST_RULES and is_edited(*loops):
        refused.append("the loop was edited")
    compatibility.refuse_or_accept(refused, folder, config, can_go_on and found.can_be_accepted)
    notices = found.notices + [f"accepted a change of {line}" for line in refused]
    is_changed = bool(refused or describe_change(*loops) or found.may_be_edited)
    return notices, Resumption(tuple(found.edits) if is_on_trial else (), is_changed, is_longer)


def begin(config: Config, folder: Path, decision: Decision, identity: Identity) -> None:
    """The first change to the folder."""
    checkpoint = decision.origin.checkpoint
    if config.fresh:
        prepare_remote(config, folder / layout.CHECKPOINTS, set_aside_after=0)
        start_over(folder)
    changes = RunRecord(run_id=decision.run_id)
    if checkpoint and decision.origin.is_named and not is_kin(read_record(folder), checkpoint):
        changes["parent_id"] = checkpoint.manifest["run_id"]
    if config.micro_batch_size == "auto":  # for a launch that is killed before its first checkpoint
        changes["micro_batch_size"] = identity["micro_batch_size"]
    update_record(folder, **changes)
    if checkpoint and decision.origin.is_named:
        source = resumed_from(checkpoint.path, identity["settings"])
        _go_back(config, folder, checkpoint)
        update_record(folder, resumed_from=source)
    if config._call.phase:
        reopen(config._call.phase.top)
    reopen(folder)
    store.remove_partials(folder)
    write_settings(folder, identity["settings"], identity["hidden"])
    for notice in decision.notices:
        add_notice(folder, checkpoint.info.step if checkpoint else 0, notice)


def _go_back(config: Config, folder: Path, named: Checkpoint) -> None:
    """Make the named checkpoint this folder's newest. What came after it is set aside."""
    assert config.resume
    checkpoints, step, best = folder / layout.CHECKPOINTS, named.info.step, named.manifest["state"]["best_step"]
    prepare_remote(config, checkpoints, set_aside_after=step)
    for source in (named.path.with_name(store.checkpoint_name(best or step)), named.path):
        target = checkpoints / store.checkpoint_name(step if source is named.path else best or step)
        if source.exists() and not target.exists():
            with own_files.scratch_folder(target) as partial:
                shutil.copytree(source, partial, dirs_exist_ok=True)
                own_files.claim(folder, [target])
                own_files.put_in_place(partial, target)
            if note_path(source).is_file():
                write_note(target, note_path(source).read_bytes())
    later = [path.name for path in store.list_checkpoints(checkpoints) if store.step_of(path.name) > step]
    outcome = [*layout.OUTCOME, *exported_files(folder)]
    kept = own_files.set_aside(
        folder, [*(f"{layout.CHECKPOINTS}/{name}" for name in reversed(later)), *outcome], f"after-step-{step}"
    )
    update_record(folder, has_had_checkpoint=True)
    keep_notice(folder, step, f"resuming from {config.resume}.")  # for the report: the terminal has said so
    if kept:
        add_notice(folder, step, f"what came after step {step} is in {kept}.")
