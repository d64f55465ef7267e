"""Take a snapshot between two steps, and write it while training goes on."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from accel_train.base.atomic_files import partial_path, replacing
from accel_train.base.errors import UserError
from accel_train.base.host_copy import host_copy
from accel_train.base.name_globs import named_parameters
from accel_train.context import Run
from accel_train.model.ema import Ema
from accel_train.model.snapshots import LeftOut, snapshot
from accel_train.optim.combined import Optimizers
from accel_train.reporting.reporter import Reporter
from accel_train.storage import checkpoints as store
from accel_train.storage.mirror import Mirror
from accel_train.storage.run_folder import update_record
from accel_train.storage.weights import model_tensors, write_tensors
from accel_train.task import defines

log = logging.getLogger(__name__)

Writers = dict[str, Callable[[Path], None]]


class Checkpoints:
    """A whole checkpoint has the layout of `Accelerator.save_state`, which itself would block and write in place."""

    def __init__(self, run: Run, model: nn.Module, optimizers: Optimizers, ema: Ema, reporter: Reporter) -> None:
        self._run, self._model, self._optimizers, self._ema, self._reporter = run, model, optimizers, ema, reporter
        self._folder = run.folder / "checkpoints"
        self._left_out = LeftOut(run, model)
        self._saved_step = run.state.step
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._abandoned = threading.Event()
        self._process_state()  # state that cannot be saved is refused now, not at the first save
        self.mirror = Mirror(run.config, self._folder, run.state.first_step) if run.peers.is_main else None
        run.cleanup.callback(self._close)
        if self.mirror and run.checkpoint:
            self.mirror.catch_up()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def restore(self) -> None:
        """All but the model's weights, which `build_model` loads first because they decide the shapes."""
        run, accelerator, checkpoint = self._run, self._run.accelerator, self._run.checkpoint
        if checkpoint is None:
            return
        if (state := checkpoint.sharded("optimizer")) is not None:
            self._optimizers.load_state_dict(state)
        else:
            scaler = accelerator.scaler
            accelerator.scaler = scaler if "scaler.pt" in checkpoint.manifest["files"] else None
            without_models = accelerator.register_load_state_pre_hook(lambda models, folder: models.clear())
            with without_models, store.refusing_code(checkpoint.path):
                # Through the host, or optimizers' step counts would land on a GPU, and be waited for at each step.
                accelerator.load_state(str(checkpoint.path), load_kwargs={"weights_only": True}, map_location="cpu")
            accelerator.scaler, accelerator.step = scaler, 0
        self._ema.load(checkpoint.weights("ema"))

        processes = store.load_safely(checkpoint.path / "processes.pt")
        is_same_count = len(processes) == run.peers.count
        own = processes[run.peers.rank if is_same_count else 0]
        if defines(run.task, "load_state_dict") and own["task"]:
            run.task.load_state_dict(snapshot(own["task"], "state"))
        run.loader.load_state_dict(own["loader"], run.state.step)
        windows = [own] if is_same_count else processes if run.peers.is_main else []
        self._reporter.load_state_dict(own, [process["window"] for process in windows])

    def _process_state(self) -> dict[str, Any]:
        run = self._run
        if defines(run.task, "state_dict") and not defines(run.task, "load_state_dict"):
            raise UserError("The task has state_dict but no load_state_dict, so a resume would lose that state.")
        task = snapshot(run.task.state_dict(), "The task's state_dict()")
        return {"task": task, "loader": run.loader.state_dict(), **self._reporter.state_dict()}

    def save(self) -> None:
        """Collective. Waits for the previous checkpoint, and raises its failure."""
        self.wait()
        self._reporter.terms.pool()
        run, state = self._run, self._run.state
        if run.config.checkpoint.never or state.step == self._saved_step:
            return
        self._saved_step = state.step
        path = self._folder / store.checkpoint_name(state.logged_step)
        left_out = self._left_out.checksums()
        processes = run.peers.gather(self._process_state())
        writers = self._tensor_writers(left_out)
        manifest = None
        if run.peers.is_main:
            trainable = {name: p.requires_grad for name, p in named_parameters(self._model).items()}
            mark = self._reporter.history.mark()
            writers["processes.pt"] = partial(store.write_pickle, processes)
            writers["metrics.jsonl"] = partial(self._reporter.history.copy_records, mark)
            manifest = {
                "run_id": run.run_id,
                "phase": run.phase,
                "state": asdict(state),
                "identity": run.identity,
                "weights": asdict(run.weights_info(self._model)),
                "history": mark,
                "left_out": left_out,
                "switched": {name: now for name, now in trainable.items() if now != run.built_trainable[name]},
                "shards": run.peers.count if run.sharded_root else 0,
            }
        if not threading.main_thread().is_alive():  # a generator left open: at exit, Python starts no thread
            self._write(path, writers, manifest)
        elif writers:
            self._thread = threading.Thread(target=self._write, args=(path, writers, manifest), name="checkpoint")
            self._thread.start()

    def _tensor_writers(self, left_out: dict[str, str]) -> Writers:
        run = self._run
        weights = {name: tensor for name, tensor in model_tensors(self._model).items() if name not in left_out}
        if run.sharded_root:
            parts = {"model": weights, "ema": self._ema.averages, "optimizer": self._optimizers.state_dict()}
            name = store.shard_name(run.peers.rank, run.peers.count)
            return {name: partial(_write_shard, snapshot(parts, "The training state"))}
        if not run.peers.is_main:
            return {}
        optimizer = snapshot(self._optimizers.state_dict(), "The optimizer's state_dict()")
        writers: Writers = {"optimizer.bin": partial(store.write_pickle, optimizer)}
        for part, tensors in (("model", weights), ("ema", self._ema.averages)):
            if tensors or part == "model":
                copies = {name: host_copy(tensor) for name, tensor in tensors.items()}
                writers[f"{part}.safetensors"] = partial(write_tensors, copies, info=run.weights_info(self._model))
        if run.accelerator.scaler is not None:
            writers["scaler.pt"] = partial(store.write_pickle, run.accelerator.scaler.state_dict())
        return writers

    def _write(self, path: Path, writers: Writers, manifest: dict[str, Any] | None) -> None:
        run, folder = self._run, partial_path(path)
        try:
            for name in list(writers):
                folder.mkdir(parents=True, exist_ok=True)
                writers.pop(name)(folder / name)  # popped, to free each copy once it is on the disk
            if manifest is None:
                return
            self._await_shards(folder, manifest["shards"])
            store.commit(path, manifest)
            update_record(run.folder, has_had_checkpoint=True)
            store.thin_out(self._folder, run.config.checkpoint, run.state.first_step)
            log.debug(f"Saved {path}")
            self._reporter.trackers.add_checkpoint(path)
            if self.mirror:
                self.mirror.catch_up()
        except Exception as error:
            self._failure = UserError(
                f"The checkpoint {path} could not be written: {getattr(error, 'strerror', None) or repr(error)}. "
                "Earlier checkpoints are whole. Free some space or mend the cause, then run the same command."
            )
            if manifest is not None:
                shutil.rmtree(folder, ignore_errors=True)

    def _await_shards(self, folder: Path, count: int) -> None:
        """By looking at the disk: a collective in this thread could cross one of the loop's."""
        deadline = time.monotonic() + 60 * self._run.config.distributed.timeout_minutes
        shards = [folder / store.shard_name(rank, count) for rank in range(count)]
        while not all(shard.exists() and not partial_path(shard).exists() for shard in shards):
            if self._abandoned.wait(0.02) or time.monotonic() > deadline:
                raise TimeoutError("another process did not write its shard")

    def wait(self) -> None:
        """Collective."""
        peers = self._run.peers
        if self._thread and not peers.is_main:
            self._thread.join()
        failures = peers.gather(self._failure)  # first the others': the main process may be waiting for their shards
        if any(failures):
            self._abandoned.set()
        if self._thread:
            self._thread.join()
        self._thread = None
        for failure in (*failures, *peers.gather(self._failure)):
            if failure:
                raise failure

    def _close(self) -> None:
        """Whatever ended the run, a checkpoint that is on its way is worth finishing."""
        if self._thread:
            self._thread.join(timeout=10 if self._run.sharded_root else None)
            self._abandoned.set()
            self._thread.join()
        if self.mirror:
            self.mirror.close(is_in_a_hurry=not self._run.is_finished)


def _write_shard(parts: dict[str, Any], path: Path) -> None:
    with replacing(path) as partial_file:
        store.write_pickle(parts, partial_file)
