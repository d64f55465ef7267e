"""A resume compares its first steps with the note of the launch before, and gives its verdict in one line."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from accel_train.config.conversion import flatten
from accel_train.context import Run
from accel_train.data.contents import ON_ANOTHER, ON_THIS_PLATFORM
from accel_train.lifecycle import compatibility
from accel_train.lifecycle.comparison import EXACT, Difference, Strictness, first_difference
from accel_train.storage.notes import Note, StepNote, read_note
from accel_train.storage.run_folder import keep_notice

log = logging.getLogger(__name__)

IN_FLOAT32, IN_16_BITS = 1e-3, 3e-2
"""The share by which a loss may round differently, within two steps."""
CHANGES_ROUNDING = ("distributed.", "recompute")


class ResumeCheck:
    """Every process has the same notes, and so comes to the same verdict."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        assert run.checkpoint
        self._run, self._manifest, path = run, run.checkpoint.manifest, run.checkpoint.path
        self._note = run.peers.on_main(lambda: read_note(path, self._manifest))
        is_16_bits = run.config.precision != "no" or any(p.dtype.itemsize < 4 for p in model.parameters())
        self._rounding = IN_16_BITS if is_16_bits or run.device.type != "cpu" else IN_FLOAT32
        self._compared: list[Strictness] = []
        self.is_open = self._note is not None and not run.is_trained
        """Whether the next step is compared."""
        if not self.is_open:
            self._refuse_edits("No note of the steps after the checkpoint can show that this is harmless.")
            if not run.is_trained:
                self._say("Could not compare this resume: no launch has noted the steps after the checkpoint.")

    def compare(self, now: StepNote) -> None:
        assert self._note
        earlier = self._note["steps"][len(self._compared)]
        strictness = self._strictness(self._note)
        if strictness.update is None and not self._compared:
            self._refuse_edits("The noted steps were taken in another way, so they cannot show that this is harmless.")
        self._compared.append(strictness)
        if difference := first_difference(earlier, now, strictness):
            self.is_open = False
            self._report(difference)
        # With a length in minutes, the second step's progress depends on the clock.
        elif len(self._compared) == len(self._note["steps"]) or self._run.total_steps is None:
            self.conclude()

    def conclude(self) -> None:
        """With the steps that were compared so far."""
        if not (self.is_open and self._compared):
            return
        run, self.is_open, first = self._run, False, self._manifest["weights"]["step"] + 1
        steps = f"step {first}" if len(self._compared) == 1 else f"steps {first} and {first + 1}"
        edited = " The edit has changed none of them." if run.resumption.edits else ""
        run.writes.release()
        self._say(f"The resume reproduced {steps} of the launch before ({self._compared[-1].describe()}).{edited}")

    def _report(self, difference: Difference) -> None:
        run, resumption = self._run, self._run.resumption
        self._refuse_edits(f"That changes training: {difference}.")
        if resumption.is_changed or (resumption.is_longer and difference.kind != "batch"):
            self._say(f"Could not compare this resume, since the run was changed on purpose: {difference}.")
            return
        text = (
            f"The resume does not reproduce the launch before: {difference}. Usual causes: {difference.causes}. "
            "The run goes on, but is not the one that it would have been."
        )
        self._say(text, logging.WARNING)
        run.peers.on_main(lambda: keep_notice(run.top, self._manifest["weights"]["step"], text))

    def _say(self, verdict: str, level: int = logging.INFO) -> None:
        log.log(level, verdict)
        self._run.feedback.verdict = verdict

    def _refuse_edits(self, reason: str) -> None:
        run = self._run
        if edits := run.resumption.edits:
            compatibility.refuse_or_accept([*edits, reason], run.folder, run.config)

    def _strictness(self, note: Note) -> Strictness:
        """As strict as the promises are, and no more, so that a warning always means something."""
        run, then, now = self._run, self._manifest["identity"], self._run.identity
        is_same_platform = then.get("platform") == now["platform"]
        is_same_split = all(then.get(key) == now.get(key) for key in ("micro_batch_size", "micro_batches"))
        if not is_same_split or note["stream_layout"] != run.loader.layout():
            return Strictness(None, None, None)
        is_repeatable = is_same_platform and (run.device.type == "cpu" or run.config.deterministic)
        has_same_processes = note["processes"] == run.peers.count
        # A step inherits what the one before has made of the split, and a skipped one has undone the signs of that.
        so_far = note["steps"][: len(self._compared) + 1]
        is_coupled = run.config.distributed.sync_batch_norm or any(
            step["is_coupled"] or not math.isfinite(step["gradient_norm"]) for step in so_far
        )
        batches = ON_THIS_PLATFORM if is_same_platform else ON_ANOTHER
        if is_repeatable and has_same_processes and self._rounds_alike(note, then["settings"]):
            strictness = EXACT
        elif (is_repeatable or run.resumption.edits) and (has_same_processes or not is_coupled):
            strictness = Strictness(batches, self._rounding, self._rounding)  # an edit must prove itself anywhere
        else:
            strictness = Strictness(batches, None, None)
        if run.config.eval.best and self._manifest["state"]["validated_step"] != self._validated_step_at_start:
            # A signal had cut this validation short, so the noted step was taken without what a plateau makes of it.
            strictness = dataclasses.replace(strictness, update=None, has_rates=False)
        return strictness

    def begin(self) -> None:
        """Before each compared step."""
        if not self._compared:
            self._validated_step_at_start = self._run.state.validated_step

    def _rounds_alike(self, note: Note, settings: Mapping[str, Any]) -> bool:
        run, before, now = self._run, flatten(settings), flatten(self._run.identity["settings"])
        has_same_settings = all(before.get(key) == now[key] for key in now if key.startswith(CHANGES_ROUNDING))
        is_alike = (note["threads"], note["is_sharded"]) == (
            torch.get_num_threads(),
            run.built.sharded_root is not None,
        )
        # DDP may order its buckets anew after a launch's first step, and torch may compile other kernels.
        keeps_order = run.peers.count < 3 or run.config.distributed.find_unused_parameters
        return has_same_settings and is_alike and keeps_order and not run.config.compile
