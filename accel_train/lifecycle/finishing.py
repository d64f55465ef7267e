"""The end of a launch: after a stop, how to resume; after the last step, the exports and the results."""

import logging
import signal
from contextlib import nullcontext

from torch import nn

from accel_train.base import launcher
from accel_train.base.errors import Interrupted
from accel_train.context import Run
from accel_train.evaluation.evaluator import ModelEvaluator
from accel_train.lifecycle.task_exports import collect_exports, with_whole_model
from accel_train.model.ema import Ema
from accel_train.model.evaluation_weights import evaluation_weights
from accel_train.model.exporting import export_weights
from accel_train.reporting import results as results_files
from accel_train.reporting.reporter import Reporter
from accel_train.storage import layout
from accel_train.storage.run_folder import update_record
from accel_train.task import defines

log = logging.getLogger(__name__)


def announce_stop(run: Run) -> None:
    """Say where the run has stopped and how to resume it. After a signal, this raises `Interrupted`."""
    kept = "nothing is saved (--checkpoint.never)" if run.config.checkpoint.never else f"saved in {run.folder}"
    notes = " without --fresh" if run.config.fresh else ""
    message = f"at step {run.state.logged_step}; {kept}. To resume, run the same command{notes} (--out {run.top})."
    if number := run.ending.signal:
        cause = (
            "The launcher is gone" if number == signal.SIGHUP and launcher.is_gone() else signal.Signals(number).name
        )
        raise Interrupted(number, f"{cause}: stopped {message}")
    if run.config._is_trial:
        return
    if run.config._mailbox:
        run.config._mailbox.stopped.add(run.top)
    log.info(f"Stopped {message}")


def export_model(run: Run, model: nn.Module, ema: Ema) -> None:
    """Write model.safetensors, with the EMA's weights if there is one. Collective.

    From here on a signal ends the launch at once: the last checkpoint is whole, so a resume only repeats the end.
    """
    run.signals.has_work_to_save = False
    if run.signals.received:
        raise Interrupted(run.signals.received)
    with evaluation_weights(run, ema):
        export_weights(run, model, run.folder / layout.MODEL)


def export_task_files(run: Run, model: nn.Module, evaluator: ModelEvaluator, reporter: Reporter) -> None:
    """Call the task's `export_files`, with the best weights if those are tracked. Collective."""
    if not defines(run.task, "export_files"):
        return

    def export(whole: nn.Module) -> None:
        reporter.log_media("final", collect_exports(run, run.task.export_files, whole))

    weights = run.folder / (layout.MODEL if run.state.best_step is None else layout.BEST_MODEL)
    with nullcontext() if run.built.sharded_root else evaluator.final_weights():
        with_whole_model(run, model, weights, export)


def write_results(run: Run, reporter: Reporter) -> None:
    """Write results.json, results.csv and report.html, and mark the run as finished. Collective."""
    run.peers.on_main(lambda: _write_results(run, reporter))
    run.ending.complete()
    if run.config._mailbox:
        run.config._mailbox.stopped.discard(run.top)


def _write_results(run: Run, reporter: Reporter) -> None:
    state, step = run.state, run.state.logged_step
    # A metric that was last logged earlier, like a loss term that has ended, is in metrics.jsonl under its own step.
    results = {"step": step} | {
        name: value for name, value in state.metrics.items() if state.metric_steps.get(name, step) == step
    }
    if state.best_step is not None:
        results["best_step"] = state.best_step
    reporter.conclude(results)
    results_files.write_results(run.folder, results, run.data.val | run.data.test, with_report=run.phase is None)
    update_record(
        run.folder,
        finished=True,
        identity=run.identity,
        first_step=state.first_step,
        last_step=step,
        history=reporter.history.mark(),
        seen_terms=state.seen_terms,
        stopped_early_at=step if state.stopped_early else None,
    )
    if run.phase is None and not run.config._is_trial:
        log.info(results_files.closing_summary(run.folder, results))
