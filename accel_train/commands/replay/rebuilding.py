"""Train a run again, in a scratch folder, from its newest checkpoint before a step."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from accel_train.base.errors import UserError
from accel_train.base.hazards import FIRST_RULES
from accel_train.config.layers import config_class, overlay, read_config_file
from accel_train.config.schema import Config, Phase, called
from accel_train.config.stored_settings import build_stored_task
from accel_train.config.task_lookup import RECIPES, copied_loop, find_task
from accel_train.config.trial_settings import TRAINING_ONLY, as_trial
from accel_train.loop import train
from accel_train.reporting.history import read_records
from accel_train.storage import checkpoints as store
from accel_train.storage import layout
from accel_train.storage.notes import note_path
from accel_train.storage.run_folder import read_hidden_fields, read_record, update_record
from accel_train.task import Task

COMPARED = ("train/loss", "train/grad_norm")
ROUNDING = 1e-3
QUIET: dict[str, Any] = TRAINING_ONLY | {
    "checkpoint": {"every": None, "keep": 10**6, "keep_every": None},
    "log.level": "warning",
    "optim.max_skips": 10**9,
    "distributed.backend": None,
    "accept_changes": True,
}


@dataclass(frozen=True)
class Start:
    task: Task
    config: Config
    step: int
    """As the logs count it."""
    processes: int
    threads: int


def find_start(top: Path, step: int, reference: str | None, scratch: Path) -> Start:
    """Set `scratch` up as a run folder that resumes from the checkpoint before `step`."""
    record = read_record(top)
    if not record.get("launches"):
        raise UserError(f"{top} is not the folder of a run that has trained. Name the folder that --out was.")
    if step < 1:
        raise UserError(f"--step counts from 1, as the logs do, so {step} is none.")
    launch = next((each for each in reversed(record["launches"]) if each["step"] < step), record["launches"][0])
    folder, phase = _phase_of(top, step, scratch)
    first_step = phase.first_step if phase else 0
    if launch.get("total_steps") and step > first_step + launch["total_steps"]:
        raise UserError(f"{top} ends at step {first_step + launch['total_steps']}, so it has no step {step}.")

    checkpoints = [p for p in store.list_checkpoints(folder / layout.CHECKPOINTS) if store.step_of(p.name) < step]
    newest = next((path for path in reversed(checkpoints) if not store.find_damage(path)), None)
    usable = checkpoints[: checkpoints.index(newest) + 1] if newest else []
    for path in usable:  # earlier ones may hold the best model
        (scratch / layout.CHECKPOINTS).mkdir(exist_ok=True)
        (scratch / layout.CHECKPOINTS / path.name).symlink_to(path.resolve())
        note_path(scratch / layout.CHECKPOINTS / path.name).symlink_to(note_path(path).resolve())

    settings = read_config_file(folder / layout.CONFIG)
    cls = find_task(reference or _task_of(top, settings.pop("recipe"), launch.get("working_folder")))
    settings.pop("recipe", None)
    rules = launch.get("rules", FIRST_RULES)
    task = build_stored_task(cls, settings.pop("task", None) or {}, read_hidden_fields(folder), rules == FIRST_RULES)
    if not newest:
        update_record(scratch, rules=rules)
    config = as_trial(overlay(config_class(copied_loop(cls))(), settings), scratch, QUIET)
    if first_step and config.init_from:  # the phase before, wherever the run lies now
        config = dataclasses.replace(config, init_from=top.joinpath(layout.PHASES, *config.init_from.parts[-2:]))
    if not config.eval.best:  # else a schedule may follow it
        config = overlay(config, {"eval": {"every": None}})
    if launch.get("total_steps"):  # the run may have been made longer since
        config = overlay(config, {"steps": launch["total_steps"]})
    count = launch.get("micro_batches") or config.micro_batches
    if count or not isinstance(config.micro_batch_size, int):
        config = dataclasses.replace(config, micro_batches=count or launch["processes"], micro_batch_size=None)
    start = store.step_of(newest.name) if newest else first_step
    threads = min(launch["threads"], os.cpu_count() or 1) if launch["device"] == "cpu" else torch.get_num_threads()
    return Start(task, called(config, phase=phase), start, launch["processes"], threads)


def _phase_of(top: Path, step: int, scratch: Path) -> tuple[Path, Phase | None]:
    record, first_step = read_record(top), 0
    for name in record.get("phases", []):
        own = read_record(top / layout.PHASES / name)
        if own and step <= (own["last_step"] if own.get("finished") else step):
            phase = Phase(name, scratch, record["run_id"], first_step, None, [], True, {}, name != record["phases"][0])
            return top / layout.PHASES / name, phase
        first_step = own.get("last_step", first_step)
    if record.get("phases"):
        raise UserError(f"{top} has come as far as step {first_step}, so it has no step {step}.")
    return top, None


def _task_of(top: Path, reference: str, working_folder: str | None) -> str:
    if reference in RECIPES:
        return reference
    file, _, name = reference.rpartition(":")
    found = next((p for p in (Path(file), Path(working_folder or ".") / file) if file and p.is_file()), None)
    if found is None:
        raise UserError(f"The run's task, {reference}, is not there. Run this where you trained, or give --task.")
    if found.resolve().is_relative_to(top.resolve()):
        raise UserError(f"The task file {found} lies in the run folder. If you trust it, add --task {found}:{name}.")
    return f"{found}:{name}"


def run_until(start: Start, last_step: int) -> None:
    """Leaves a checkpoint of that step in the scratch folder."""
    if last_step > start.step:
        for step in (copied_loop(type(start.task)) or train)(start.task, start.config):
            if step.step == last_step:
                step.request_stop()


def compare_with_log(original: Path, replayed: Path, first: int, last: int) -> str:
    def logged(folder: Path) -> dict[tuple[int, str], float]:
        records = read_records(folder / layout.HISTORY) if (folder / layout.HISTORY).exists() else ()
        on_the_way = (record for record in records if first < record["step"] <= last)
        return {(record["step"], key): record[key] for record in on_the_way for key in COMPARED if record.get(key)}

    theirs, ours = logged(original), logged(replayed)
    shared = sorted(theirs.keys() & ours.keys())
    if not shared:
        return "Nothing was logged on the way, so the replay cannot be checked against the run."
    for step, key in shared:
        if not math.isclose(theirs[step, key], ours[step, key], rel_tol=ROUNDING):
            return (
                f"It does not reproduce the logged values: at step {step}, {key} was {theirs[step, key]:.6g} and is "
                f"now {ours[step, key]:.6g}. What follows may not be what the run saw. Causes: changed code or data, "
                "state that differs by process, a length in minutes, or rounding that has grown."
            )
    how = "exactly" if all(theirs[key] == ours[key] for key in shared) else "up to rounding"
    return f"It reproduced all {len(shared)} logged values on the way, {how}."
