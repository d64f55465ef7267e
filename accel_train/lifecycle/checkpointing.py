"""Take a snapshot between two steps, and write it while training goes on."""

import itertools
import logging
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from accel_train.base.atomic_files import partial_path, replacing, sha256, write_text
from accel_train.base.errors import UserError
from accel_train.base.host_copy import host_copy
from accel_train.base.name_globs import named_parameters
from accel_train.context import Run
from accel_train.evaluation.best_model import restore_best_file
from accel_train.evaluation.evaluator import forget_unlogged_validation
from accel_train.lifecycle import accelerator_state
from accel_train.lifecycle.process_state import load_process_state, process_state
from accel_train.model.ema import Ema
from accel_train.model.evaluation_weights import evaluation_weights
from accel_train.model.left_out import without
from accel_train.model.replicas import require_equal_replicas
from accel_train.model.snapshots import snapshot, switches
from accel_train.optim.combined import unwrapped
from accel_train.reporting.reporter import Reporter
from accel_train.runtime.collectives import is_lost_peer, is_timeout
from accel_train.runtime.prepared import Prepared, is_prepared
from accel_train.storage import checkpoints as store
from accel_train.storage import layout
from accel_train.storage.mirror import Mirror
from accel_train.storage.plain_pickles import load_pickle, write_pickle
from accel_train.storage.records import Manifest
from accel_train.storage.run_folder import update_record
from accel_train.storage.weights import WeightsInfo, model_tensors, write_tensors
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
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._abandoned, self._launch = threading.Event(), next(_launches)
        self._mirror = Mirror(run.config, self._folder, run.state.first_step) if run.peers.is_main else None

    @property
    def has_failed(self) -> bool:
        """Whether the last checkpoint or record could not be written. The next `save` or `wait` raises why."""
        return (self._failure or self._run.trace.failure) is not None

    def restore(self) -> None:
        """Bring the state, the logs and the best model back to the newest checkpoint, or to the start. Collective.

        Call it once, after all that is prepared or registered. The model's weights are loaded by `build_model`,
        since they decide its shapes.
        """
        run, checkpoint = self._run, self._run.checkpoint
        if run.trace.prepared is not None:
            raise UserError(
                "The loop calls checkpoints.restore() twice, which would take the state back and not the step."
            )
        if not is_prepared(run.accelerator, self._optimizer):
            raise UserError(
                "The loop calls checkpoints.restore() before accelerator.prepare(optimizer). Prepare first, or "
                "Accelerate neither steps the optimizer under its loss scale nor restores what belongs to it."
            )
        prepared = run.trace.prepared = Prepared(run.accelerator)
        accelerator_state.refuse_what_cannot_be_saved(run, prepared)  # now, and not at the first save
        process_state(run, self._model)
        if checkpoint:
            self._optimizer.restore(checkpoint.sharded("optimizer") or load_pickle(checkpoint.path / store.OPTIMIZER))
            accelerator_state.load_accelerator_state(run, prepared, checkpoint)
            self._ema.load(checkpoint.weights("ema"))
            self._load_process_state(load_pickle(checkpoint.path / store.PROCESSES))
        self._reporter.open()
        restore_best_file(run, self._model)
        run.cleanup.callback(self._close)
        run.cleanup.push(self._save_after_error)
        if self._mirror and checkpoint:
            self._mirror.catch_up()

    def _load_process_state(self, processes: list[dict[str, Any]]) -> None:
        own, peers = load_process_state(self._run, self._model, processes), self._run.peers
        windows = [own] if len(processes) == peers.count else processes if peers.is_main else []
        self._reporter.load_state_dict(own, [process["window"] for process in windows])

    def save(self) -> None:
        """Start to write a checkpoint of this step, unless it has one. Collective.

        It first waits for the previous checkpoint, and raises that one's failure.
        """
        run, state, prepared = self._run, self._run.state, self._run.trace.prepared
        if prepared is None:
            raise UserError("The loop calls checkpoints.save() before checkpoints.restore().")
        self._wait()
        self._reporter.terms.pool()
        if not (run.config.checkpoint.never or state.step == self._saved_step):
            self._start(prepared)
        if any(run.peers.gather(run.trace.failure)):
            self.wait()

    def _start(self, prepared: Prepared) -> None:
        run, state = self._run, self._run.state
        if run.trace.finite_step == state.step:
            raise UserError(
                "The loop calls checkpoints.save() within a step, so a resume would take that step twice. "
                "Call it after run.state.step has risen, or ask for it with step.request_save()."
            )
        prepared.refuse_latecomers()
        require_equal_replicas(run, self._model)
        if run.peers.is_main and not (run.folder / layout.LOCK).exists():
            run.trace.failure = UserError(
                f"The run folder {run.folder} was moved or deleted while the run trained. Step {state.logged_step} is "
                "saved in a new folder of that name, and the same command resumes from there."
            )
        self._saved_step = state.step
        path = self._folder / store.checkpoint_name(state.logged_step)
        try:
            accelerator_state.save_accelerator_state(run, prepared, partial_path(path))
        except OSError as error:
            self._fail(path, error)
        # Also the point after which the main process may count on the others' files of `save_state`.
        run.peers.wait()
        own = process_state(run, self._model) | self._reporter.state_dict()
        failures, processes = zip(*run.peers.gather((self._failure, own)), strict=True)
        if failure := next(filter(None, failures), None):
            shutil.rmtree(partial_path(path), ignore_errors=True)
            raise failure
        info = run.weights_info(self._model, run.built.left_out.checksums())
        writers, manifest = self._tensor_writers(info), None
        if run.peers.is_main:
            manifest = self._manifest(info, prepared)
            writers[store.PROCESSES] = partial(write_pickle, list(processes))
        if not threading.main_thread().is_alive():  # a generator left open: at exit, Python starts no thread
            self._write(path, writers, manifest)
        elif writers:
            self._thread = threading.Thread(target=self._write, args=(path, writers, manifest), name="checkpoint")
            self._thread.start()

    def _manifest(self, info: WeightsInfo, prepared: Prepared) -> Manifest:
        run = self._run
        return {
            "run_id": run.run_id,
            "phase": run.phase,
            "state": asdict(run.state),
            "identity": run.identity,
            "weights": asdict(info),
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
            update_record(run.folder, run_id=run.run_id, has_had_checkpoint=True)
            store.thin_out(self._folder, run.config.checkpoint, run.state.first_step)
            log.debug(f"Saved {path}")
            self._reporter.trackers.add_checkpoint(path)
            if self._mirror:
                self._mirror.catch_up()
        except Exception as error:
            self._fail(path, error)
            if manifest is not None:
                shutil.rmtree(folder, ignore_errors=True)

    def _fail(self, path: Path, error: Exception) -> None:
        self._failure = UserError(
            f"The checkpoint {path} could not be written: {getattr(error, 'strerror', None) or repr(error)}. "
            "Earlier checkpoints are whole. Free some space or mend the cause, then run the same command."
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
        if failure := self._run.peers.gather(self._run.trace.failure)[0]:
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
        if not isinstance(error, Exception) or is_lost_peer(error) or is_timeout(error):
            return
        if not run.trace.is_between_steps or run.config.checkpoint.never or state.step == self._saved_step:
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
                log.info(f"Step {state.logged_step} is saved. Mend the error below, and the same command resumes.")

    def _close(self) -> None:
        """Whatever ended the run, a checkpoint that is on its way is worth finishing."""
        if self._thread:
            self._thread.join(timeout=10 if self._run.built.sharded_root else None)
            self._abandoned.set()
            self._thread.join()
        if self._mirror:
            self._mirror.close(is_in_a_hurry=not self._run.ending.is_complete)


def _write_shard(parts: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial_file:
        write_pickle(parts, partial_file)
    parts.clear()
    write_text(store.receipt_of(path), sha256(path))
