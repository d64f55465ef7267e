"""Note the first steps after each checkpoint, so that the launch that resumes can compare itself with them."""

import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from accel_train.base.fingerprints import sum_of_bits
from accel_train.base.name_globs import plain_name
from accel_train.base.torch_private import is_batch_norm
from accel_train.context import Run
from accel_train.data.contents import fingerprint_of_batch
from accel_train.data.train_loader import MicroBatch
from accel_train.lifecycle.resume_check import ResumeCheck
from accel_train.model.buffer_rollback import BufferRollback
from accel_train.model.ema import Ema
from accel_train.model.statistics import Statistic
from accel_train.reporting.reporter import Reporter
from accel_train.reporting.window import Window
from accel_train.runtime.shards import gathered
from accel_train.storage.folder_lock import FolderTaken
from accel_train.storage.mirror import Mirror
from accel_train.storage.notes import NOTE_FORMAT, Note, StepNote, TensorNote, write_note
from accel_train.storage.records import Fingerprint
from accel_train.storage.weights import model_tensors

log = logging.getLogger(__name__)

NOTED_STEPS, VALUES_PER_TENSOR = 2, 8
SHARE_OF_TIME, FREE_SECONDS = 0.008, 0.1
"""A checkpoint gets no note while noting has taken more than this share of the launch's training, and these seconds."""


class Notes:
    """Every method is collective."""

    def __init__(self, run: Run, model: nn.Module, ema: Ema, reporter: Reporter, mirror: Mirror | None) -> None:
        self._run, self._model, self._ema, self._reporter, self._mirror = run, model, ema, reporter, mirror
        self._check = ResumeCheck(run, model) if run.checkpoint else None
        self._open: dict[Path, Note] = {}
        self._begun: tuple[list[Fingerprint], dict[str, list[float]]] | None = None
        self._seconds, self._trained_before = 0.0, run.state.seconds

    def open(self, checkpoint: Path, checkpoint_id: str, is_last: bool = False) -> None:
        """Note the next steps for this checkpoint. The one that a launch stops with is worth any time."""
        run = self._run
        allowed = max(FREE_SECONDS, SHARE_OF_TIME * (run.state.seconds - self._trained_before))
        if is_last:
            self._open.clear()
        elif run.peers.largest([self._seconds])[0] > allowed:
            return
        self._open[checkpoint] = Note(
            format_version=NOTE_FORMAT,
            checkpoint=checkpoint_id,
            processes=run.peers.count,
            threads=torch.get_num_threads(),
            is_sharded=run.built.sharded_root is not None,
            stream_layout=run.loader.layout(),
            steps=[],
        )

    def conclude(self) -> None:
        """Before something is written that cannot wait: give the resume's verdict on the steps so far."""
        if self._check:
            self._check.conclude()

    def begin_step(self, micro_batches: list[MicroBatch]) -> None:
        """Before the task can write into the batch."""
        is_compared = self._check is not None and self._check.is_open
        if not (self._open or is_compared or self._run.is_trial):
            return
        began = time.perf_counter()
        if self._check and is_compared:
            self._check.begin()
        batches = [fingerprint_of_batch(micro.batch) for micro in micro_batches]
        weights = self._notes_of(self._tensors(are_weights=True), with_bits=False)
        self._before = BufferRollback(self._run.task, self._model)
        self._before.take()
        self._begun = batches, {name: note["values"] for name, note in weights.items()}
        self._seconds += time.perf_counter() - began

    def end_step(self) -> None:
        """After all that the loop does in a step, and before the caller's turn."""
        if self._begun is None:
            return
        run, began = self._run, time.perf_counter()
        step, self._begun = self._step_note(*self._begun), None
        if run.is_trial:
            run.feedback.steps.append(step)
        for checkpoint, note in list(self._open.items()):
            note["steps"].append(step)
            if len(note["steps"]) == NOTED_STEPS:
                del self._open[checkpoint]
            if run.peers.is_main:
                self._write(checkpoint, note)
        self._seconds += time.perf_counter() - began
        if self._check and self._check.is_open:
            self._check.compare(step)

    def _write(self, checkpoint: Path, note: Note) -> None:
        try:
            write_note(checkpoint, json.dumps(note).encode())
        except (OSError, FolderTaken) as error:  # the next checkpoint says so, and a resume that it has no note
            log.debug(f"The note of {checkpoint} could not be written: {error}")
        if self._mirror:
            self._mirror.catch_up()

    def _step_note(self, batches: list[Fingerprint], before: dict[str, list[float]]) -> StepNote:
        run, outcome = self._run, self._reporter.latest
        own = StepNote(
            step=run.state.logged_step,
            batches=batches,
            rates=self._reporter.rates(),
            terms={},
            gradient_norm=outcome.norms["grad_norm"],
            before=before,
            weights=self._notes_of(self._tensors(are_weights=True)),
            buffers=self._notes_of(self._tensors(are_weights=False)),
            ema=self._notes_of(self._ema.averages),
            is_coupled=self._is_coupled(),
        )
        notes, sums = zip(*run.peers.gather((own, outcome.sums)), strict=True)
        window = Window()
        for each in sums:
            window.merge(each)
        return notes[0] | {
            "batches": [batch for note in notes for batch in note["batches"]],
            "terms": window.means(),
            "is_coupled": any(note["is_coupled"] for note in notes),
        }

    def _tensors(self, are_weights: bool) -> dict[str, Tensor]:
        tensors = model_tensors(self._model).items()
        return {name: tensor for name, tensor in tensors if isinstance(tensor, nn.Parameter) == are_weights}

    @torch.no_grad()
    def _notes_of(self, tensors: Mapping[str, Tensor], with_bits: bool = True) -> dict[str, TensorNote]:
        """The first process's, of the whole tensors, so that they do not depend on sharding."""
        bits, values = [], []
        for tensor in tensors.values():
            whole = gathered(tensor.detach())
            if self._run.peers.is_main:
                flat = (torch.view_as_real(whole) if whole.is_complex() else whole).reshape(-1)
                values.append(
                    flat[:: max(1, len(flat) // VALUES_PER_TENSOR)][:VALUES_PER_TENSOR].to(torch.float32, copy=True)
                )
                bits += [sum_of_bits(whole).to(values[0].device)] if with_bits else []
        if not values:
            return {}
        numbers = iter(torch.cat([each.to(values[0].device) for each in values]).tolist())
        sums = torch.stack(bits).tolist() if bits else [0] * len(values)
        return {
            name: TensorNote(bits=total, values=[next(numbers) for _ in range(len(own))])
            for name, total, own in zip(tensors, sums, values, strict=True)
        }

    def _is_coupled(self) -> bool:
        """Batch norm trains on each micro-batch's own statistics, and a `Statistic` is summed over all processes."""
        rollback = self._before
        del self._before  # and its copies
        modules = self._model.named_modules()
        harmless = {
            plain_name(name) for name, m in modules if isinstance(m, Statistic) or (is_batch_norm(m) and m.training)
        }
        changed = [name for name in rollback.changed() if plain_name(name).rpartition(".")[0] not in harmless]
        return bool(changed) or rollback.has_task_changed()
