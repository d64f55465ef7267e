"""Validate, test and visualise, with the weights that each should see."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any

from torch import nn

from accel_train.base.batches import some_samples
from accel_train.config.feedback import Validation
from accel_train.context import Run, RunState
from accel_train.evaluation.best_model import BestModel, best_is_raw
from accel_train.evaluation.inference import call_on, independently, inference
from accel_train.evaluation.measuring import batches_of, marked_raw, measure, model_metrics
from accel_train.model.ema import Ema, evaluation_weights
from accel_train.model.exporting import export_weights
from accel_train.model.replicas import require_equal_replicas
from accel_train.reporting.reporter import Reporter
from accel_train.task import defines


class ModelEvaluator:
    """Validates, tests and visualises the model, and keeps the best one. Every method is collective.

    After a stop signal they do nothing and return no metrics; the launch that resumes does them instead.
    """

    def __init__(self, run: Run, model: nn.Module, ema: Ema, reporter: Reporter) -> None:
        self._run, self._model, self._ema, self._reporter = run, model, ema, reporter
        self._loss_terms: set[str] = set()
        self._is_raw = run.config.eval.weights == "raw"
        self._best = BestModel(run, model)

    def validate(self) -> dict[str, float]:
        """Return the metrics of the validation sets, like `val/loss`, for the weights of --eval.weights."""
        run = self._run

        def score() -> dict[str, float]:
            metrics = self._measure(run.data.val, run.config.eval.samples)
            self._loss_terms = set() if defines(run.task, "metrics") else set(metrics)
            return metrics | ({} if run.ending.signal else model_metrics(run, self._model))

        require_equal_replicas(run, self._model)
        metrics = self._score(score, run.data.val)
        if not run.ending.signal:
            run.state.validated_step = run.state.step
        if metrics and run.config._call.feedback:  # the same dict, which the loop may add to
            run.feedback.validations.append(Validation(run.state.logged_step, metrics))
        return metrics

    def keep_if_best(self, metrics: Mapping[str, float]) -> bool:
        """Write best.safetensors if --eval.best has improved, and return whether it has.

        If not, this counts against --eval.patience. That may end the run, and then logs the open training metrics.
        """
        run = self._run
        if run.ending.signal:
            return False
        if run.config.eval.best:
            run.writes.release()  # best.safetensors cannot wait
        is_best = self._best.consider(metrics, self._loss_terms)
        if is_best:
            with run.clock.paused(), self._weights(is_raw=best_is_raw(run.config.eval)):
                export_weights(run, self._model, self._best.path)
        if run.state.stopped_early:
            self._reporter.log_training()
        return is_best

    def test(self) -> dict[str, float]:
        """Return the metrics of the test sets: for the best weights if those are tracked, else as `validate` does."""
        run, metrics = self._run, {}
        score = partial(self._measure, run.data.test, run.config.eval.samples if run.is_trial else None)
        if run.data.test and run.state.best_step is None:
            metrics = self._score(score, run.data.test)
        elif run.data.test and not run.ending.signal:
            run.writes.release()  # which brings best.safetensors back to this step
            with run.clock.paused(), self._best.applied(), inference(run, self._model):
                metrics = score()
        if not run.ending.signal:
            run.state.tested_step = run.state.step
        return metrics

    def visualize(self) -> None:
        """Log what the task's `visualize` makes of a few validation samples, unless this step has that already."""
        run = self._run
        if run.ending.signal or run.state.visualized_step == run.state.step:
            return
        if self._can_visualize():
            with run.clock.paused(), self._weights(self._is_raw), inference(run, self._model):
                made: list[tuple[str, Any, str]] = []
                for name, dataset in run.data.val.items():
                    visualize_set(run, self._model, name, dataset, lambda *entry: made.append(entry))
                # All or none are logged: after a signal, the launch that resumes makes them all again.
                if signal := int(run.peers.largest([float(run.signals.received)])[0]):
                    run.ending.stop(signal)
                    return
                with run.peers.failing_together():
                    for entry in made:
                        self._reporter.log_media(*entry)
        run.state.visualized_step = run.state.step

    def visualize_training(self, batch: Any) -> None:
        """Log what the task's `visualize` makes of the start of a training batch, which is on the device."""
        run = self._run
        if self._can_visualize():
            with run.clock.paused(), inference(run, self._model), independently(run), run.accelerator.autocast():
                if run.peers.is_main:
                    run.seed("draw")
                    few = some_samples(
                        batch, slice(run.config.media.samples), run.loader.size_of_last(run.state.step - 1)
                    )
                    self._reporter.log_media("train", run.task.visualize(self._model, few))

    def final_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model has the best weights if those are tracked, else the exported ones."""
        return self._weights(is_raw=False) if self._run.state.best_step is None else self._best.applied()

    def _weights(self, is_raw: bool) -> AbstractContextManager[None]:
        return evaluation_weights(self._run, None if is_raw else self._ema)

    def _score(self, score: Callable[[], dict[str, float]], sets: Mapping[str, Any]) -> dict[str, float]:
        run = self._run

        def with_weights(is_raw: bool) -> dict[str, float]:
            if run.ending.signal:
                return {}
            with run.clock.paused(), self._weights(is_raw), inference(run, self._model):
                return score()

        metrics = with_weights(self._is_raw)
        if run.config.eval.weights == "both":
            metrics |= marked_raw(with_weights(is_raw=True), sets)
        return {} if run.ending.signal else metrics

    def _measure(self, sets: Mapping[str, Any], limit: int | None) -> dict[str, float]:
        run = self._run
        metrics: dict[str, float] = {}
        for name, dataset in sets.items():
            measured = measure(run, self._model, batches_of(run, name, dataset, limit), run.progress)
            if measured is None:
                return {}
            metrics |= measured.metrics
            if not defines(run.task, "metrics"):  # a term may come in evaluation only
                self._reporter.terms.pool({term for row in measured.rows for term in row.values})
        return metrics

    def _can_visualize(self) -> bool:
        return self._run.config.media.samples > 0 and defines(self._run.task, "visualize")


def forget_unlogged_validation(state: RunState) -> None:
    """After an error: if this step's metrics have not been logged, the resume must validate again."""
    if not any(name.startswith("val/") and step == state.logged_step for name, step in state.metric_steps.items()):
        state.validated_step = None


def visualize_set(run: Run, model: nn.Module, name: str, dataset: Any, write: Callable[[str, Any, str], None]) -> None:
    """Collective; only the main process does the work."""
    with (
        closing(run.eval_workers.load_here(batches_of(run, name, dataset, run.config.media.samples))) as batches,
        independently(run),
    ):
        if not run.peers.is_main:
            return
        for batch in batches:
            if run.signals.received:
                return
            media = call_on(run, name, batch, partial(run.task.visualize, model))
            write(name, media, f"/{batch.number}" if batch.number else "")
