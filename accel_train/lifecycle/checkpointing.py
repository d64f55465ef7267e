"""Take a snapshot between two steps, and write it while training goes on."""

import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from accel_train.base.errors import StateLost, UserError
from accel_train.base.files import partial_path, sha256, unused_path
from accel_train.base.host_copy import host_copy
from accel_train.base.name_globs import named_parameters
from accel_train.context import Run, Stage
from accel_train.evaluation.best_model import restore_best_file
from accel_train.evaluation.evaluator import forget_unlogged_validation
from accel_train.lifecycle import accelerator_state
from accel_train.lifecycle.note_taking import Notes
from accel_train.lifecycle.process_state import load_process_state, process_state
from accel_train.lifecycle.stepping import Stepper
from accel_train.model.ema import Ema, evaluation_weights
from accel_train.model.left_out import without
from accel_train.model.replicas import require_equal_replicas
from accel_train.model.snapshots import snapshot, switches
from accel_train.optim.combined import unwrapped
from accel_train.reporting.reporter import Reporter
from accel_train.runtime.collectives import is_lost_peer, is_timeout
from accel_train.runtime.prepared import Prepared, is_prepared
from accel_train.storage import checkpoints as store
from accel_train.storage import layout, own_files
from accel_train.storage.folder_lock import taken_folder
from accel_train.storage.mirror import Mirror
from accel_train.storage.plain_pickles import load_pickle, write_pickle
from accel_train.storage.records import Manifest
from accel_train.storage.run_folder import update_record
from accel_train.storage.thinning import Thinning
from accel_train.storage.weights import FROM_IDENTITY, WeightsInfo, model_tensors, write_tensors
from accel_train.training.guard import skips_in_a_row

log = logging.getLogger(__name__)

SECONDS_TO_FAIL_TOGETHER = 3.0
_launches = itertools.count()
Writers = dict[str, Callable[[Path], None]]


class Checkpoints:
    """Saves and restores the run, in folders that are written whole or not at all, and checksummed.

    `Accelerator.save_state` writes whatever the loop has prepared or registered. The model, its optimizer and the EMA
    are large, so they are only copied to the host, and a thread writes them into the same layout.
    """

    def __init__(self, run: Run, model: nn.Module, optimizers: Any, ema: Ema, reporter: Reporter) -> None:
        self._run, self._model, self._ema, self._reporter = run, model, ema, reporter
        self._optimizer = unwrapped(optimizers)
        self._folder = run.folder / layout.CHECKPOINTS
        self._saved_step = run.state.step
        self._prepared: Prepared | None = None
        self._newest: tuple[Path, str] | None = None
        """The path and id of this launch's latest checkpoint."""
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._abandoned, self._launch = threading.Event(), next(_launches)
        self._mirror = Mirror(run.config, self._folder) if run.peers.is_main and run.config.checkpoint.remote else None
        self._thinning = Thinning(run.config.checkpoint)

    @property
    def has_failed(self) -> bool:
        """Whether the last checkpoint or record could not be written. The next `save` or `wait` raises why."""
        return (self._failure or self._run.ending.failure) is not None

    def restore(self) -> None:
        """Bring the state, the logs and the best model back to the newest checkpoint, or to the start. Collective.

        Call it once, after all that is prepared or registered. The model's weights are loaded by `build_model`,
        since they decide its shapes.
        """
        run, checkpoint = self._run, self._run.checkpoint
        if self._prepared is not None:
            raise UserError(
                "The loop calls checkpoints.restore() twice, which would take the state back and not the step."
            )
        if not is_prepared(run.accelerator, self._optimizer):
            raise UserError(
                "The loop calls checkpoints.restore() before accelerator.prepare(optimizer). Prepare first, or "
                "Accelerate neither steps the optimizer under its loss scale nor restores what belongs to it."
            )
        prepared = self._prepared = Prepared(run.accelerator)
        accelerator_state.refuse_what_cannot_be_saved(run, prepared)  # now, and not at the first save
        process_state(run, self._model)
        if checkpoint:
            self._optimizer.restore(checkpoint.sharded("optimizer") or load_pickle(checkpoint.path / store.OPTIMIZER))
            accelerator_state.load_accelerator_state(run, prepared, checkpoint)
            self._ema.load(checkpoint.weights("ema"))
            self._load_process_state(load_pickle(checkpoint.path / store.PROCESSES))
        self._notes = Notes(run, self._model, self._ema, self._reporter, self._mirror)
        run.cycle.stepper = Stepper(run, prepared, self._notes, self._save_for_signal)
        if not run.resumption.edits:
            run.writes.release()
        self._reporter.open()
        run.writes.do(partial(restore_best_file, run, self._model))
        run.cleanup.callback(self._close)
        run.cleanup.push(self._save_after_error)
        if checkpoint:
            run.writes.do(self._mirror_soon)

    def _mirror_soon(self) -> None:
        if self._mirror:
            self._mirror.catch_up()

    def _load_process_state(self, processes: list[dict[str, Any]]) -> None:
        own, peers = load_process_state(self._run, self._model, processes), self._run.peers
        windows = [own] if len(processes) == peers.count else processes if peers.is_main else []
        self._reporter.load_state_dict(own, [process["window"] for process in windows])

    def save(self) -> None:
        """Start to write a checkpoint of this step, unless it has one. Collective.

        It first waits for the previous checkpoint, and raises that one's failure.
        """
        run, state, prepared = self._run, self._run.state, self._prepared
        if prepared is None:
            raise UserError("The loop calls checkpoints.save() before checkpoints.restore().")
        if run.is_trained or run.is_stopping:
            self._notes.conclude()
        self._wait()
        self._reporter.terms.pool()
        if not (run.config.checkpoint.never or state.step == self._saved_step):
            self._start(prepared)
        if any(run.peers.gather(run.ending.failure)):
            self.wait()

    def _start(self, prepared: Prepared) -> None:
        run, state = self._run, self._run.state
        if run.cycle.stage is Stage.HAS_GRADIENTS and run.cycle.step == state.step:
            raise UserError(
                "The loop calls checkpoints.save() within a step, so a resume would take that step twice. "
                "Call it after run.state.step has risen, or ask for it with step.request_save()."
            )
        prepared.refuse_late_additions()
        prepared.refuse_changed_constants()
        require_equal_replicas(run, self._model)
        self._notes.conclude()
        self._saved_step = state.step
        path, checkpoint_id = self._newest = run.peers.on_main(lambda: (self._place_to_save(), uuid.uuid4().hex[:12]))
        self._notes.open(path, checkpoint_id)
        try:
            accelerator_state.save_accelerator_state(run, prepared, path)
        except OSError as error:
            self._fail(path, error)
        # Also the point after which the main process may count on the others' files of `save_state`.
        run.peers.wait()
        own = process_state(run, self._model) | self._reporter.state_dict()
        failures, processes = zip(*run.peers.gather((self._failure, own)), strict=True)
        if failure := next(filter(None, failures), None):
            own_files.discard_scratch(path)
            raise failure
        info = run.weights_info(self._model, run.built.left_out.checksums())
        writers, manifest = self._tensor_writers(info), None
        if run.peers.is_main:
            manifest = self._manifest(info, prepared) | {"id": checkpoint_id}
            writers[store.PROCESSES] = partial(write_pickle, list(processes))
        if not threading.main_thread().is_alive():  # a generator left open: at exit, Python starts no thread
            self._write(path, writers, manifest)
        elif writers:
            self._thread = threading.Thread(target=self._write, args=(path, writers, manifest), name="checkpoint")
            self._thread.start()

    def _save_for_signal(self) -> bool:
        """Returns whether this launch has written the checkpoint, and so can note the step after it."""
        self.save()
        self.wait()
        if self._newest:
            self._notes.open(*self._newest, is_last=True)
        return self._newest is not None

    def _place_to_save(self) -> Path:
        """The checkpoint's path. A run that has lost its folder saves where it harms no other, and then ends."""
        run, name = self._run, store.checkpoint_name(self._run.state.logged_step)
        moved = f"The run folder {run.folder} was moved or deleted while the run trained"
        if taken := taken_folder(self._folder):
            path = unused_path(taken.with_name(f"{taken.name}-stopped")) / layout.CHECKPOINTS / name
            run.ending.failure = UserError(
                f"{moved}, and another run has that name now. Step {run.state.logged_step} is saved in {path}. "
                "Give that as --resume, and the run's own folder or a new one as --out."
            )
            return path
        if not (run.folder / layout.LOCK).exists():
            run.ending.failure = UserError(
                f"{moved}. Step {run.state.logged_step} is saved in a new folder of that name, and the same command "
                "resumes from there."
            )
        return self._folder / name

    def _manifest(self, info: WeightsInfo, prepared: Prepared) -> Manifest:
        run = self._run
        return {
            "run_id": run.run_id,
            "phase": run.phase,
            "state": asdict(run.state),
            "identity": run.identity,
            "weights": {key: value for key, value in asdict(info).items() if key not in FROM_IDENTITY},
            "history": self._reporter.history.mark(),
            "shards": run.peers.count if run.built.sharded_root else 0,
            "prepared": prepared.class_names(),
            **switches(run, self._model),  # type: ignore[typeddict-item]
        }

    def _tensor_writers(self, info: WeightsInfo) -> Writers:
        run = self._run
        is_sharded = run.built.sharded_root is not None
        if not (is_sharded or run.peers.is_main):
            return {}

        def copies(tensors: dict[str, Any]) -> dict[str, Any]:
            return snapshot(tensors, "The model") if is_sharded else {n: host_copy(t) for n, t in tensors.items()}

        parts = {"model": copies(without(model_tensors(self._model), info.left_out)), "ema": copies(self._ema.averages)}
        if self._optimizer.has_modes:  # for whoever loads this checkpoint as a model
            with evaluation_weights(run, ema=None):
                parameters = named_parameters(self._model)
                parts["evaluated"] = copies({name: parameters[name] for name in sorted(run.built.ever_trainable)})
        optimizer = snapshot(self._optimizer.state_dict(), "The optimizer's state_dict()")
        if is_sharded:
            return {
                store.shard_name(run.peers.rank, run.peers.count): partial(
                    _write_shard, parts | {"optimizer": optimizer}
                )
            }
        writers: Writers = {store.OPTIMIZER: partial(write_pickle, optimizer)}
        for part, tensors in parts.items():
            if tensors or part == "model":
                writers[f"{part}.safetensors"] = partial(write_tensors, tensors, info=info)
        return writers

    def _write(self, path: Path, writers: Writers, manifest: Manifest | None) -> None:
        run, folder = self._run, partial_path(path)
        try:
            for name in list(writers):
                folder.mkdir(parents=True, exist_ok=True)
                writers.pop(name)(folder / name)  # popped, to free each copy once it is on the disk
            if manifest is None:
                return
            known = self._reporter.history.store(manifest["history"], folder)
            self._await_shards(folder, manifest["shards"])
            store.commit(path, manifest, known)
            self._reporter.history.previous = path
            update_record(path.parents[1], run_id=run.run_id, has_had_checkpoint=True)
            self._thinning.thin_out(path.parent, run.run_id)
            log.debug(f"Saved {path}")
            self._reporter.trackers.add_checkpoint(path)
            self._mirror_soon()
        except Exception as error:
            self._fail(path, error)
            if manifest is not None and not taken_folder(path):
                own_files.discard_scratch(path)

    def _fail(self, path: Path, error: Exception) -> None:
        self._failure = UserError(
            f"The checkpoint {path} could not be written: {getattr(error, 'strerror', None) or repr(error)}. "
            "Earlier checkpoints are whole. Free some space or fix the cause, then run the same command."
        )

    def _await_shards(self, folder: Path, count: int) -> None:
        """By looking at the disk: a collective in this thread could cross one of the loop's."""
        deadline = time.monotonic() + 60 * self._run.config.distributed.timeout_minutes
        receipts = [store.receipt_of(folder / store.shard_name(rank, count)) for rank in range(count)]
        while not all(receipt.exists() and not partial_path(receipt).exists() for receipt in receipts):
            if self._abandoned.wait(0.02) or time.monotonic() > deadline:
                raise TimeoutError("another process did not write its shard")

    def wait(self) -> None:
        """Wait until the last checkpoint is whole, and raise its failure. Collective."""
        self._wait()
        if failure := next(filter(None, self._run.peers.gather(self._run.ending.failure)), None):
            raise failure

    def _wait(self) -> None:
        peers = self._run.peers
        if self._thread and not peers.is_main:
            self._thread.join()
        peers.wait()
        failures = peers.gather(self._failure)  # first the others': the main process may be waiting for their shards
        if any(failures):
            self._abandoned.set()
        if self._thread:
            self._thread.join()
        self._thread = None
        peers.wait()
        for failure in (*failures, *peers.gather(self._failure)):
            if failure:
                raise failure

    def _save_after_error(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An error between two steps, as in evaluation or pictures, leaves good steps behind. It is raised after."""
        run, state = self._run, self._run.state
        if not isinstance(error, Exception) or isinstance(error, StateLost) or is_lost_peer(error) or is_timeout(error):
            return
        if run.cycle.stage is not Stage.BETWEEN_STEPS or run.config.checkpoint.never or state.step == self._saved_step:
            return
        with suppress(Exception):  # the first error is the one to tell
            if (
                run.peers.do_all_arrive(f"failed/{self._launch}", SECONDS_TO_FAIL_TOGETHER)
                and skips_in_a_row(state) < 2
            ):
                forget_unlogged_validation(state)
                self.save()
                self.wait()
                run.ending.is_saved_after_error = True
                log.info(
                    f"Step {state.logged_step} is saved. Fix the error below, and the same command resumes; after a "
                    "change of the task or its settings, with --accept-changes."
                )

    def _close(self) -> None:
        """Whatever ended the run, a checkpoint that is on its way is worth finishing."""
        if self._thread:
            self._thread.join(timeout=10 if self._run.built.sharded_root else None)
            self._abandoned.set()
            self._thread.join()
        if self._mirror and not self._run.writes.is_held:
            self._mirror.close(has_results=self._run.ending.is_complete)
            if self._run.phase is None:  # the next phase trains on, and all are uploaded again after the last
                self._mirror.require_results()


def _write_shard(parts: dict[str, Any], path: Path) -> None:
    with own_files.creating(path) as partial_file:
        write_pickle(parts, partial_file)
    parts.clear()
    with own_files.creating(store.receipt_of(path)) as receipt:
        receipt.write_text(sha256(path))
