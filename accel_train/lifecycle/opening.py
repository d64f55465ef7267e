"""Open a run: from the task and its config to data, a locked folder and the point to start from."""

import dataclasses
import inspect
import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from accel_train.base.errors import UserError
from accel_train.config.layers import describe
from accel_train.config.schema import Config
from accel_train.context import Run, RunState
from accel_train.evaluation.best_model import adapt_to_launch
from accel_train.lifecycle import compatibility
from accel_train.lifecycle.assembling import assemble, warn_of_launchers_accumulation
from accel_train.lifecycle.launching import launch
from accel_train.lifecycle.loop_source import LoopSource, loop_source
from accel_train.lifecycle.resuming import begin, find_origin
from accel_train.lifecycle.sizing import with_micro_batch_size_that_fits
from accel_train.runtime.resource_errors import explained
from accel_train.storage import layout
from accel_train.storage.checkpoints import Checkpoint, checksums_of_shards
from accel_train.storage.run_folder import read_record, update_record
from accel_train.task import Task

log = logging.getLogger(__name__)


def open_run(task: Task, config: Config) -> AbstractContextManager[Run]:
    """Open the `Run` as a context: start the Accelerator, lock the folder, build the data, find the checkpoint.

    The function that calls this is recorded as the run's loop. Collective.
    """
    if config.phases or config.eval_only or (config.dry_run and not config._is_trial):
        raise UserError("Phases, eval_only and dry_run need accel_train.run(task, config), which calls the loop.")
    frame = inspect.currentframe()
    assert frame and frame.f_back
    return _opened(task, config, loop_source(frame.f_back))


@contextmanager
def _opened(task: Task, config: Config, loop: LoopSource) -> Iterator[Run]:
    run = None
    try:
        with launch(task, config) as launched, explained(launched.config) as faults:
            config, folder, peers = launched.config, launched.folder, launched.peers
            launched.lock_folder()
            own = checksums_of_shards(folder / layout.CHECKPOINTS, peers.rank, peers.count)
            checksums = {path: checksum for part in peers.gather(own) for path, checksum in part.items()}
            origin = peers.on_main(lambda: find_origin(config, folder, describe(task, config), checksums))
            if origin.identity:  # before the data is read, which may take long
                differences = compatibility.changed_settings(
                    origin.identity["settings"], describe(task, config), config
                )
                compatibility.refuse_or_accept(differences, folder, config.accept_changes)
            draft = assemble(task, launched, origin.identity)
            if config.micro_batch_size == "auto":
                draft = with_micro_batch_size_that_fits(draft, origin)
            warn_of_launchers_accumulation(draft)
            faults.micro_batch_size = None if draft.loader.lists else draft.loader.split.micro_batch_size
            identity = draft.identity | {"loop": loop.identity}
            found, run_id = peers.on_main(lambda: begin(config, folder, origin, identity))
            run = dataclasses.replace(
                draft, identity=identity, run_id=run_id, is_finished=found.is_finished, names_in_loop=loop.names
            )
            if not run.is_finished:
                _require_shared_folder(run)
                if config.micro_batch_size == "auto":  # for a launch that is killed before its first checkpoint
                    peers.on_main(lambda: update_record(folder, micro_batch_size=identity["micro_batch_size"]))
                launched.turns.logs.write_to(run.top / layout.LOGS)
                if found.checkpoint:
                    run = dataclasses.replace(
                        run, checkpoint=found.checkpoint, state=_resumed_state(run, found.checkpoint)
                    )
                    log.info(f"Resuming from {found.checkpoint.path}")
            elif run.phase is None:
                log.info(f"{folder} holds a finished run. Make it longer to resume it, or add --fresh to start over.")
            yield run
    except BaseException as error:
        if run and run.ending.is_closed and config._mailbox and not isinstance(error, GeneratorExit):
            config._mailbox.unheard_error = error
        raise


def _require_shared_folder(run: Run) -> None:
    for _ in range(100):  # a network file system may show a new file late
        if all(run.peers.gather(read_record(run.folder).get("run_id") == run.run_id)):
            return
        time.sleep(0.3)
    raise UserError(f"Not every process sees {run.folder}. On several machines, put --out on a shared file system.")


def _resumed_state(run: Run, checkpoint: Checkpoint) -> RunState:
    state, before = RunState(**checkpoint.manifest["state"]), checkpoint.manifest["identity"]
    # If a signal cut the deciding validation short, only the record knows of the early stop.
    has_stopped_here = state.stopped_early or read_record(run.folder).get("stopped_early_at") == state.logged_step
    was, now = before["settings"]["eval"], run.identity["settings"]["eval"]
    adapt_to_launch(
        state,
        is_reopened=has_stopped_here and compatibility.is_longer(before, run.identity),
        has_other_metric=any(was.get(key, now[key]) != now[key] for key in ("best", "direction", "weights")),
    )
    return state
