"""Open a run: from the task and its config to data, a locked folder and the point to start from."""

import dataclasses
import inspect
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from accel_train.base.errors import Interrupted, UserError
from accel_train.config.layers import describe
from accel_train.config.schema import Config
from accel_train.context import Run, RunState
from accel_train.evaluation.best_model import adapt_to_launch
from accel_train.lifecycle import compatibility
from accel_train.lifecycle.agreement import require_same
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
    if config.phases or config.eval_only or config.view or (config.dry_run and not config._is_trial):
        raise UserError("Phases, view, eval_only and dry_run need accel_train.run(task, config), which calls the loop.")
    frame = inspect.currentframe()
    assert frame and frame.f_back
    return _opened(task, config, loop_source(frame.f_back))


@contextmanager
def _opened(task: Task, config: Config, loop: LoopSource) -> Iterator[Run]:
    run = None
    try:
        with launch(task, config) as launched, explained(launched.config) as faults:
            config, folder, peers = launched.config, launched.folder, launched.peers
            require_same({"the checksum of the loop": loop.identity["checksum"]}, peers, "Give all the same code.")
            launched.lock_folder()
            own = checksums_of_shards(folder / layout.CHECKPOINTS, peers.rank, peers.count)
            peers.wait()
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
                run.cleanup.push(partial(_leave_together, run))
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
            if config._mailbox:
                config._mailbox.run = run
                run.cleanup.callback(setattr, config._mailbox, "run", None)
            yield run
    except BaseException as error:
        if run and run.ending.is_closed and config._mailbox and not isinstance(error, GeneratorExit):
            config._mailbox.unheard_error = error
        raise


def _leave_together(run: Run, kind: object, error: BaseException | None, traceback: object) -> None:
    """A launcher ends all processes once one has left, and the first may still be uploading."""
    is_orderly = error is None or (isinstance(error, Interrupted) and run.is_stopping)
    if (is_orderly and (run.is_stopping or run.ending.is_complete)) or run.ending.is_saved_after_error:
        with suppress(RuntimeError):  # one has been killed meanwhile
            run.peers.wait()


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
