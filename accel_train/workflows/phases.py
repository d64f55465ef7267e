"""Several runs in a row that read as one. Each phase is a call of the loop, which knows nothing more of phases."""

import dataclasses
import itertools
import json
import logging
import shutil
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path

from accel_train.base.errors import UserError, no_match
from accel_train.base.hazards import FIRST_RULES, RULES
from accel_train.config.arithmetic import micro_batch_size_of, split_batch
from accel_train.config.layers import describe, describe_with_hidden, overlay
from accel_train.config.privacy import hash_hidden
from accel_train.config.schema import Config, Phase, called
from accel_train.lifecycle import compatibility
from accel_train.lifecycle.finishing import move_export
from accel_train.lifecycle.launching import launch
from accel_train.lifecycle.provenance import compare_starts, start_of
from accel_train.lifecycle.resuming import find_origin, has_gone_back, is_kin, resumed_from
from accel_train.reporting.results import closing_summary, write_results
from accel_train.storage import layout, own_files
from accel_train.storage.checkpoints import list_checkpoints, open_checkpoint
from accel_train.storage.mirror import complete_mirror, prepare_remote
from accel_train.storage.records import RunRecord
from accel_train.storage.run_folder import (
    add_notice,
    exported_files,
    is_finished,
    read_record,
    reopen,
    start_over,
    update_record,
    write_settings,
)
from accel_train.task import Task
from accel_train.training.step_result import Step
from accel_train.workflows.phase_plan import PlannedPhase, plan_phases

log = logging.getLogger(__name__)

Loop = Callable[[Task, Config], Generator[Step, None, None]]


def _in_folder(config: Config, top: Path, name: str) -> Config:
    remote = config.checkpoint.remote and f"{config.checkpoint.remote.rstrip('/')}/{layout.PHASES}/{name}"
    return overlay(config, {"out": top / layout.PHASES / name, "checkpoint": {"remote": remote}})


def run_phases(task: Task, config: Config, loop: Loop) -> Generator[Step, None, None]:
    plan_phases(task, config)
    with launch(task, config) as launched:
        config, top, peers = launched.config, launched.folder, launched.peers
        phases = [dataclasses.replace(p, config=_in_folder(p.config, top, p.name)) for p in plan_phases(task, config)]
        for phase in phases:
            if phase.config.micro_batches is None:  # else the task may have a batch sampler, which sizes its batches
                split_batch(phase.config.batch_size, micro_batch_size_of(phase.config), peers.count)
        launched.lock_folder()
        record = peers.on_main(lambda: _begin(task, config, top, phases))
        names = [phase.name for phase in phases]
        first = names.index(record.get("first_phase") or names[0])

        can_go_on = peers.on_main(lambda: _has_steps_left(top, phases[-1]))
        ending: RunRecord = {"last_step": 0, "history": None, "seen_terms": []}
        for number, phase in list(enumerate(phases))[first:]:
            folder = top / layout.PHASES / phase.name
            later = [top / layout.PHASES / name for name in list(config.phases)[number + 1 :]]
            is_closed = peers.on_main(partial(_has_begun, later))
            alike = itertools.takewhile(lambda p: p.config.init_strict, phases[number + 1 :])
            so_far = ending["last_step"], ending["history"], ending["seen_terms"]
            is_last, later_configs = phase.name == names[-1], {p.name: p.config for p in alike}
            place = Phase(phase.name, top, record["run_id"], *so_far, is_last, later_configs, number > 0)
            own = called(phase.config, phase=place)
            if number:
                began_in = Path(record.get("forked_from", top)) if number == first else top
                earlier = began_in / layout.PHASES / names[number - 1]
                source = earlier / (layout.BEST_MODEL if phase.from_best else layout.MODEL)
                own = dataclasses.replace(own, init_from=source)
            if number == first and config.resume:
                own = dataclasses.replace(own, resume=config.resume)
            if "identity" in ending and ending["identity"].get("rules", FIRST_RULES) != RULES:
                peers.on_main(partial(update_record, folder, rules=ending["identity"].get("rules", FIRST_RULES)))
            if not (is_closed and peers.on_main(partial(_is_done, folder, phase.task, own, can_go_on))):
                with launched.turns.callers():
                    yield from loop(phase.task, own)
            ending = peers.on_main(partial(read_record, folder))
            if not ending.get("finished"):
                return
        peers.on_main(lambda: _conclude(task, config, top, top / layout.PHASES / names[-1]))
        for phase in phases[first:]:
            peers.on_main(partial(complete_mirror, phase.config, top / layout.PHASES / phase.name))


def _has_steps_left(top: Path, last: PlannedPhase) -> bool:
    folder = top / layout.PHASES / last.name
    if not is_finished(folder):
        return True
    stored = read_record(folder)["identity"]["settings"]
    return compatibility.length_of(stored) != compatibility.length_of(vars(last.config))


def _has_begun(folders: list[Path]) -> bool:
    return any(list_checkpoints(folder / layout.CHECKPOINTS) or is_finished(folder) for folder in folders)


def _is_done(folder: Path, task: Task, config: Config, can_go_on: bool) -> bool:
    """A phase that a later one builds on stays as it ended."""
    if not is_finished(folder):
        return False
    identity = read_record(folder)["identity"]
    old, new = identity["settings"], describe(task, config)
    changes = compatibility.changed_settings(old, new, config)
    if "start" in identity:
        start, can_be_accepted = compare_starts(identity["start"], start_of(config), is_fork=bool(config.resume))
        changes, can_go_on = changes + ([start] if start else []), can_go_on and can_be_accepted
    compatibility.refuse_or_accept(changes, folder, config, can_go_on)
    if compatibility.length_of(old) != compatibility.length_of(new):
        add_notice(folder, 0, f"{folder} keeps its length, since a later phase builds on it.")
    return True


def _begin(task: Task, config: Config, top: Path, phases: list[PlannedPhase]) -> RunRecord:
    names, record = [phase.name for phase in phases], read_record(top)
    if config.fresh:
        find_origin(config, top, {})  # which refuses to move the weights to start from
        for phase in phases:
            prepare_remote(phase.config, top / layout.PHASES / phase.name / layout.CHECKPOINTS, set_aside_after=0)
        start_over(top)
    elif record and (list_checkpoints(top / layout.CHECKPOINTS) or "identity" in record):
        raise UserError(f"{top} holds a run without phases. Add --fresh to set it aside, or choose another --out.")
    elif begun := [name for name in record.get("phases", []) if _has_begun([top / layout.PHASES / name])]:
        order = record["phases"][: record["phases"].index(begun[-1]) + 1]
        if list(config.phases)[: len(order)] != order:
            raise UserError(
                f"{top} has been through the phases {', '.join(order)}; this launch has {', '.join(config.phases)}. "
                "Phases can only be added at the end. Add --fresh to start over, or choose another --out."
            )
    if config.resume and not has_gone_back(config, read_record(top), describe(task, config)):
        source = resumed_from(config.resume, describe(task, config))
        _go_back(config, top, phases)
        update_record(top, resumed_from=source)
    elif not (config.fresh or record) and config.checkpoint.remote:  # an empty disk takes up the mirrored run's id
        prepare_remote(phases[0].config, top / layout.PHASES / names[0] / layout.CHECKPOINTS)
        if mirrored := read_record(top / layout.PHASES / names[0]):
            update_record(top, run_id=mirrored["run_id"])
    record = update_record(top, phases=list(config.phases))
    if not _has_begun([top / layout.PHASES / name for name in names]):
        _write_settings(task, config, top)
    return record


def _write_settings(task: Task, config: Config, top: Path) -> None:
    settings, hidden = describe_with_hidden(task, config)
    write_settings(top, settings, hash_hidden(hidden))


def _go_back(config: Config, top: Path, phases: list[PlannedPhase]) -> None:
    assert config.resume
    names, checkpoint = [phase.name for phase in phases], open_checkpoint(config.resume)
    manifest = checkpoint.manifest
    if manifest["phase"] not in names:
        raise no_match(f"The phase of --resume {config.resume},", str(manifest["phase"]), names)
    if _has_begun(list(top.glob(f"{layout.PHASES}/*"))) and not is_kin(read_record(top), checkpoint):
        raise UserError(f"--out {top} holds another run than --resume {config.resume}. Choose a new --out.")
    later = phases[names.index(manifest["phase"]) + 1 :]
    for phase in later:
        prepare_remote(phase.config, top / layout.PHASES / phase.name / layout.CHECKPOINTS, set_aside_after=0)
    folders = [f"{layout.PHASES}/{phase.name}" for phase in later]
    own_files.set_aside(top, [*folders, *layout.OUTCOME, *exported_files(top)], f"after-step-{checkpoint.info.step}")
    parent = str(checkpoint.path.resolve().joinpath("../../../..").resolve())
    update_record(top, parent_id=manifest["run_id"], first_phase=manifest["phase"], finished=False, forked_from=parent)


def _conclude(task: Task, config: Config, top: Path, last: Path) -> None:
    results, record = json.loads((last / layout.RESULTS).read_bytes()), read_record(last)
    if is_finished(top) and json.loads((top / layout.RESULTS).read_bytes()) == results:
        log.info(f"{top} holds a finished run. Make it longer to resume it, or add --fresh to start over.")
        return
    reopen(top)
    for name in (layout.MODEL, layout.BEST_MODEL):
        if (last / name).exists():
            with own_files.replacing(top / name) as copy:
                shutil.copyfile(last / name, copy)
        else:
            own_files.remove(top, [name])
    with own_files.scratch_folder(top / "exports") as scratch:
        for name in filter(lambda name: (last / name).exists(), record.get("exports", [])):
            (shutil.copytree if (last / name).is_dir() else shutil.copyfile)(last / name, scratch / name)
            move_export(scratch / name, top)
    _write_settings(task, config, top)
    write_results(top, results, [name for name in record["identity"]["data"] if not name.startswith("train")])
    update_record(top, finished=True, last_step=record["last_step"])
    if not config.dry_run:
        log.info(closing_summary(top, results))
