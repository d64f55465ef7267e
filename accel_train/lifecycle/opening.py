"""Open a run: from the task and its config to data, a locked folder and the point to start from."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from accel_train.base.atomic_files import sha256
from accel_train.base.errors import UserError
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.config.arithmetic import split_batch, total_steps
from accel_train.config.layers import describe
from accel_train.config.schema import Config
from accel_train.config.task_lookup import check_task_class, task_file, task_name, warn_of_misspelt_methods
from accel_train.config.validation import validate
from accel_train.context import Run, RunState
from accel_train.data.splits import check_splits
from accel_train.data.train_loader import TrainLoader
from accel_train.lifecycle import compatibility
from accel_train.lifecycle.resuming import Origin, begin, find_origin
from accel_train.reporting.logs import Logs
from accel_train.reporting.trackers import check_trackers
from accel_train.runtime.accelerator import make_accelerator, torch_settings
from accel_train.runtime.collectives import Peers
from accel_train.runtime.resource_errors import explained
from accel_train.runtime.signals import StopSignals
from accel_train.runtime.threads import share_out_threads
from accel_train.storage.run_folder import locked, read_record
from accel_train.task import Task

log = logging.getLogger(__name__)

DRY_RUN_PREFIX = "accel-train-dry-run-"


@dataclasses.dataclass(frozen=True)
class Launch:
    """The processes, before any folder or data is touched."""

    config: Config
    """With its folder and precision filled in."""
    folder: Path
    accelerator: Accelerator
    peers: Peers
    signals: StopSignals
    logs: Logs
    cleanup: ExitStack


def output_folder(task: Task, config: Config) -> Path:
    return (config.out or Path("runs") / task_name(type(task))).expanduser()


@contextmanager
def launch(task: Task, config: Config) -> Iterator[Launch]:
    check_task_class(type(task))
    validate(config)
    check_trackers(config)
    with ExitStack() as cleanup:
        signals = StopSignals()
        cleanup.enter_context(signals.listening())
        share_out_threads()
        accelerator = make_accelerator(config)
        peers = Peers(config)
        cleanup.enter_context(torch_settings(config, accelerator.device))
        logs = cleanup.enter_context(Logs(config, peers.rank))
        now = peers.on_main(lambda: time.strftime("%Y%m%d-%H%M%S"))
        folder = Path(str(output_folder(task, config)).replace("{time}", now))
        config = dataclasses.replace(config, out=folder, precision=accelerator.mixed_precision)
        yield Launch(config, folder, accelerator, peers, signals, logs, cleanup)


def lock_folder(launched: Launch) -> None:
    launched.peers.on_main(lambda: launched.cleanup.enter_context(locked(launched.folder)))


def assemble(task: Task, launched: Launch, origin: Origin) -> Run:
    """Build the data, and work out what follows from it. Nothing is written."""
    config, accelerator, peers = launched.config, launched.accelerator, launched.peers
    earlier = origin.identity["micro_batch_size"] if origin.identity else None
    processes = 1 if config.eval_only else peers.count  # evaluation runs on any number
    split = split_batch(config.batch_size, config.micro_batch_size, processes, earlier)
    accelerator.gradient_accumulation_steps = split.accumulation
    settings = describe(task, config)  # now, before the task's methods can change its fields

    warn_of_misspelt_methods(type(task))
    seed_generators(derive_key(config.seed, "data"), accelerator.device)
    data = check_splits(task, peers.local_main_first(task.build_data))
    if any(lengths != data.lengths() for lengths in peers.gather(data.lengths())):
        raise UserError("build_data gave sets of different lengths on different processes. Give each the whole data.")
    phase = config._phase
    loader = TrainLoader(task, data, config, split, peers.rank, derive_key(config.seed, phase.name if phase else None))
    steps, file = total_steps(config, loader.epoch_length), task_file(type(task))
    identity: dict[str, Any] = {"settings": settings, "data": data.lengths(), "total_steps": steps}
    identity |= {"micro_batch_size": split.micro_batch_size, "task_file": sha256(file) if file else None}
    state = RunState(first_step=phase.first_step, seen_terms=phase.seen_terms) if phase else RunState()
    parts = (accelerator, peers, launched.signals, launched.cleanup, launched.folder)
    return Run(task, config, *parts, "", identity, data, loader, steps, state)


@contextmanager
def open_run(task: Task, config: Config) -> Iterator[Run]:
    if config.phases or config.eval_only or (config.dry_run and DRY_RUN_PREFIX not in str(config.out)):
        raise UserError("Phases, eval_only and dry_run need accel_train.run(task, config), which calls the loop.")
    with launch(task, config) as launched, explained(launched.config) as faults:
        config, folder, peers = launched.config, launched.folder, launched.peers
        lock_folder(launched)
        origin = peers.on_main(lambda: find_origin(config, folder, describe(task, config)))
        if origin.identity:  # before the data is read, which may take long
            differences = compatibility.changed_settings(origin.identity["settings"], describe(task, config))
            compatibility.refuse_or_accept(differences, folder, config.accept_changes)
        run = assemble(task, launched, origin)
        faults.micro_batch_size = run.loader.split.micro_batch_size
        found, run.run_id = peers.on_main(lambda: begin(config, folder, origin, run.identity))
        if found.is_finished:
            run.is_finished = True
            if run.phase is None:
                log.info(f"{folder} holds a finished run. Make it longer to go on, or add --fresh to start over.")
        else:
            _require_shared_folder(run)
            launched.logs.write_to(run.top / "logs")
            _adopt(run, found)
        yield run


def _require_shared_folder(run: Run) -> None:
    for _ in range(100):  # a network file system may show a new file late
        if all(run.peers.gather(read_record(run.folder).get("run_id") == run.run_id)):
            return
        time.sleep(0.3)
    raise UserError(f"Not every process sees {run.folder}. On several machines, put --out on a shared file system.")


def _adopt(run: Run, origin: Origin) -> None:
    if origin.checkpoint is None or origin.identity is None:
        return
    run.checkpoint, run.state = origin.checkpoint, RunState(**origin.checkpoint.manifest["state"])
    state, before = run.state, origin.checkpoint.manifest["identity"]
    # A signal may have cut the deciding evaluation short: then the checkpoint still owes it, and the record knows.
    has_stopped_here = state.stopped_early or read_record(run.folder).get("stopped_early_at") == state.logged_step
    if has_stopped_here and compatibility.is_longer(before, run.identity):
        state.stopped_early, state.evaluations_since_best = False, -state.owed.count("validate")
    if any(before["settings"]["eval"][key] != run.identity["settings"]["eval"][key] for key in ("best", "direction")):
        state.best_value, state.best_step, state.evaluations_since_best = None, None, 0
    log.info(f"Resuming from {origin.checkpoint.path}")
