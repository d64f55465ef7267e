"""Undo a step whose loss or gradient is NaN or infinite."""

import logging
import shlex

from torch import nn

from accel_train.base.errors import UserError, shortlist
from accel_train.context import Run, RunState
from accel_train.data.train_loader import MicroBatch
from accel_train.model.buffer_rollback import BufferRollback
from accel_train.optim.combined import prepared_optimizer
from accel_train.training.step_result import Outcome

log = logging.getLogger(__name__)

MOST_CAUSES = 2


def skips_in_a_row(state: RunState) -> int:
    """Up to the step that was last counted."""
    return state.skipped_in_a_row if state.last_skipped_step == state.step else 0


def how_to_replay(run: Run, step: int) -> str:
    """A line for the end of a warning."""
    command = shlex.join(["accel-train", "replay", str(run.top), "--step", str(step)])
    return "" if run.is_trial else f"\n  To examine it: {command}"


class NonFiniteGuard:
    """Undoes a step that is not finite, names its samples, and ends a run that has too many in a row."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._rollback = run, BufferRollback(run.task, model)

    def begin(self) -> None:
        """Remember the model's buffers and the task's state, before the step's forward passes."""
        self._rollback.take()

    def skip(self, outcome: Outcome) -> None:
        """Do what is due in place of the optimizer's step. Collective if the step is not finite."""
        if optimizer := prepared_optimizer(self._run):
            optimizer.options.note_use()  # a rate that the loop changes after this is for the next steps
        if not outcome.is_finite:
            self._undo(outcome)
        if (scaler := self._run.accelerator.scaler) is not None:
            scaler.update(None if outcome.with_gradient else scaler.get_scale())  # as the optimizer's step would have

    def _undo(self, outcome: Outcome) -> None:
        run, state, scaler = self._run, self._run.state, self._run.accelerator.scaler
        self._rollback.restore()
        state.skipped_steps += 1
        state.skipped_in_a_row, state.last_skipped_step = skips_in_a_row(state), state.step + 1
        own = [f"{what} on {name_samples([micro])}" for what, micro in outcome.culprits]
        everyone = run.peers.gather((own, [micro._replace(batch=None) for micro in outcome.micro_batches]))
        causes = [cause for found, _ in everyone for cause in found]
        if not causes and scaler is not None and (scale := scaler.get_scale() * run.peers.count) > 1:
            log.debug(f"Step {state.logged_step + 1} overflowed at the loss scale {scale:g}; halving it.")
            return
        if not causes:
            samples = name_samples([micro for _, micro_batches in everyone for micro in micro_batches])
            causes = [
                f"the gradient is not finite (NaN or inf), though its terms ({shortlist(outcome.sums)}) are, "
                f"on {samples}"
            ]
        more = f"; and {len(causes) - MOST_CAUSES} more" if len(causes) > MOST_CAUSES else ""
        step = state.logged_step + 1
        log.warning(f"Skipped step {step}: {'; '.join(causes[:MOST_CAUSES])}{more}.{how_to_replay(run, step)}")
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row >= run.config.optim.max_skips:
            raise UserError(
                f"{state.skipped_in_a_row} steps in a row had a loss or gradient that is NaN or infinite, up to step "
                f"{state.logged_step + 1}. The last good checkpoint is intact. Check the samples named above, lower "
                "--optim.lr, or raise --optim.max-skips."
            )


def name_samples(micro_batches: list[MicroBatch], limit: int = 16) -> str:
    indices: dict[str, list[int]] = {}
    for micro in micro_batches:
        for name, some in micro.samples:
            indices.setdefault(name, []).extend(some)
    return " and ".join(f"the {name} samples {shortlist(some, limit)}" for name, some in indices.items())
