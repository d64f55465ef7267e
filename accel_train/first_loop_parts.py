"""The parts under the names and members that the first released loop uses, so that copies of it keep working.

Each is a few lines over today's parts. New code has no need of them.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.evaluation.evaluator import ModelEvaluator
from accel_train.lifecycle import finishing
from accel_train.lifecycle.cadence import Cadence, Due
from accel_train.lifecycle.checkpointing import Checkpoints
from accel_train.model.ema import Ema
from accel_train.model.weighing import Weighing
from accel_train.optim import clipping
from accel_train.optim.combined import CombinedOptimizer
from accel_train.reporting.reporter import Reporter
from accel_train.task import Progress
from accel_train.training.guard import NonFiniteGuard
from accel_train.training.step_record import StepRecord
from accel_train.training.step_result import Outcome, Step

_latest_vote: WeakKeyDictionary[Reporter, Due] = WeakKeyDictionary()
"""That loop does not hand the vote to its evaluator. All that the two share is the reporter."""


class Optimizers(CombinedOptimizer):
    """The optimizer of `build_optimizer`, with its schedules and clipping as members."""

    def set_schedules(self, progress: Progress) -> None:
        """Set each rate for this step, by the flags."""
        self.options.apply(progress)

    @property
    def scheduled(self) -> dict[str, float]:
        """The rates, and the options that have a schedule, under their names in the log."""
        return self.options.standing()

    def gradient_norm(self) -> Tensor:
        """Unscale the gradients and return their total norm."""
        return clipping.gradient_norm(self._run, self)

    def clip_modules(self) -> dict[str, Tensor]:
        """Clip by --optim.clip-modules, and return each norm as it was before."""
        return clipping.clip_modules(self._run, self)


class StepGuard(NonFiniteGuard):
    """A `NonFiniteGuard` and a `StepRecord` in one."""

    def begin(self) -> None:
        """Start a step."""
        super().begin()
        self._record = StepRecord(self._run)

    def add(self, micro: MicroBatch, weighing: Weighing, terms: dict[str, Tensor]) -> None:
        """Keep the terms of one micro-batch."""
        self._record.add(micro, None, weighing, terms)

    def judge(self, objective: nn.Module, norm: Tensor, module_norms: Mapping[str, Tensor]) -> Outcome:
        """Read the step's outcome, and undo the step if it is not finite."""
        outcome = self._record.read(objective, clipping.name_norms(norm, dict(module_norms)))
        if not outcome.should_apply:
            self.skip(outcome)
        return outcome


class Ballot(Cadence):
    """A `Cadence` that passes the evaluations that are due on to `Evaluator.settle`."""

    def __init__(self, run: Run, reporter: Reporter) -> None:
        super().__init__(run, reporter)
        self._reporter = reporter

    def vote(self, step: Step, has_save_failed: bool) -> Due:
        """Return what is due after this step."""
        due = _latest_vote[self._reporter] = self.agree(step, has_save_failed)
        return due


class Evaluator(ModelEvaluator):
    """A `ModelEvaluator` that decides for itself what is due."""

    def settle(self) -> bool:
        """Validate, visualise and test as far as due, and return whether there is a new best model."""
        run, reporter, is_new_best = self._run, self._reporter, False
        due = _latest_vote.get(reporter) or Cadence(run, reporter).at_start()
        _latest_vote[reporter] = Due()
        if due.validate:
            metrics = self.validate()
            is_new_best = not due.is_extra and self.keep_if_best(metrics)
            reporter.log(metrics)
        if due.visualize or run.is_trained:
            self.visualize()
        if due.test and not run.is_trained:
            self.test()
        return is_new_best

    def test(self) -> dict[str, float]:
        """Run the test sets, and log their metrics."""
        self._reporter.log(super().test())
        return {}

    def draw_training(self, batch: Any) -> None:
        """Visualise the training batch, if that is due."""
        if _latest_vote.get(self._reporter, Due()).visualize_training:
            self.visualize_training(batch)


def finish(
    run: Run, model: nn.Module, ema: Ema, evaluator: ModelEvaluator, checkpoints: Checkpoints, reporter: Reporter
) -> None:
    """Save and then, unless the run was stopped, test, export and write the results."""
    checkpoints.save()
    checkpoints.wait()
    if not run.is_stopping:
        reporter.log(evaluator.test())
    if run.is_stopping:
        finishing.announce_stop(run)
        return
    finishing.export_model(run, model, ema)
    finishing.export_task_files(run, model, evaluator, reporter)
    finishing.write_results(run, reporter)
