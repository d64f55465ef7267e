"""Open a run: from the task and its config to data, a locked folder and the point to start from."""

import dataclasses
import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from accel_train.base.errors import Interrupted, UserError
from accel_train.base.hazards import refuse
from accel_train.config.layers import describe
from accel_train.config.schema import Config
from accel_train.config.uncalled_methods import uncalled_methods
from accel_train.context import Run, RunState
from accel_train.evaluation.best_model import adapt_to_launch
from accel_train.lifecycle import compatibility
from accel_train.lifecycle.agreement import require_same
from accel_train.lifecycle.assembling import assemble, refuse_launchers_accumulation
from accel_train.lifecycle.launching import launch
from accel_train.lifecycle.provenance import identify_loop, with_first_start
from accel_train.lifecycle.resuming import Decision, begin, decide, find_origin
from accel_train.lifecycle.sizing import with_micro_batch_size_that_fits
from accel_train.runtime.resource_errors import explained
from accel_train.storage import layout
from accel_train.storage.checkpoints import Checkpoint, checksums_of_shards
from accel_train.storage.records import LoopIdentity
from accel_train.storage.run_folder import read_record
from accel_train.task import Task

log = logging.getLogger(__name__)


def open_run(task: Task, config: Config) -> AbstractContextManager[Run]:
    """Open the `Run` as a context: start the Accelerator, lock the folder, build the data, find the checkpoint.

    The function that calls this is recorded as the run's loop. Collective.
    """
    if config.phases or config.eval_only or config.view or (config.dry_run and not config._call.is_trial):
        raise UserError("Phases, view, eval_only and dry_run need accel_train.run(task, config), which calls the loop.")
    return _opened(task, config, identify_loop(sys._getframe(1)))  # noqa: SLF001 (public despite its name)


@contextmanager
def _opened(task: Task, config: Config, loop: LoopIdentity) -> Iterator[Run]:
    run = None
    try:
        with launch(task, config) as launched, explained(launched.config) as faults:
            config, folder, peers = launched.config, launched.folder, launched.peers
            require_same({"the checksum of the loop": loop["checksum"]}, peers, "Give all the same code.")
            launched.lock_folder()
            own = checksums_of_shards(folder / layout.CHECKPOINTS, peers.rank, peers.count)
            peers.wait()
            checksums = {path: checksum for part in peers.gather(own) for path, checksum in part.items()}
            origin = peers.on_main(lambda: find_origin(config, folder, describe(task, config), checksums))
            if origin.identity:  # before the data is read, which may take long
                settings, earlier = describe(task, config), origin.identity["settings"]
                is_other_length = compatibility.length_of(settings) != compatibility.length_of(earlier)
                changes = compatibility.changed_settings(earlier, settings, config)
                compatibility.refuse_or_accept(changes, folder, config, origin.can_go_on(config, is_other_length))
            for hazard in uncalled_methods(task):
                refuse(origin.rules, hazard)
            draft = assemble(task, launched, origin)
            if config.micro_batch_size == "auto":
                draft = with_micro_batch_size_that_fits(draft, origin)
            refuse_launchers_accumulation(draft)
            faults.micro_batch_size = None if draft.loader.lists else draft.loader.split.micro_batch_size
            identity = draft.identity | {"loop": loop}
            decision = peers.on_main(lambda: decide(config, folder, origin, identity))
            run = dataclasses.replace(
                draft,
                identity=with_first_start(identity, origin.identity) if origin.identity else identity,
                run_id=decision.run_id,
                is_finished=decision.origin.is_finished,
                resumption=decision.resumption,
            )
            if not run.is_finished:
                run = _started(run, decision)
            elif run.phase is None:
                log.info(f"{folder} holds a finished run. Make it longer to resume it, or add --fresh to start over.")
            run.feedback.run = run
            run.cleanup.callback(run.let_go)
            yield run
    except BaseException as error:
        if run and run.ending.is_closed and not isinstance(error, GeneratorExit):
            run.feedback.unheard_error = error
        raise


def _started(run: Run, decision: Decision) -> Run:
    if checkpoint := decision.origin.checkpoint:
        run = dataclasses.replace(run, checkpoint=checkpoint, state=_resumed_state(run, checkpoint))
        log.info(f"Resuming from {checkpoint.path}")
        run.writes.hold()  # until the checkpoint has loaded, and any edit has proved harmless
    run.cleanup.push(partial(_leave_together, run))
    run.writes.do(lambda: run.peers.on_main(lambda: begin(run.config, run.folder, decision, run.identity)))
    run.writes.do(lambda: run.turns.logs.write_to(run.top / layout.LOGS))
    return run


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
