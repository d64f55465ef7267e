"""The end of a launch: after a stop, how to resume; after the last step, the exports and the results."""

import copy
import logging
import os
import shlex
import signal
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

from accel_train.base import launcher
from accel_train.base.errors import Interrupted, UserError
from accel_train.base.files import unused_path
from accel_train.base.refused_pairs import RefusedPair
from accel_train.context import Run
from accel_train.diagnostics.term_names import refuse_unused_weights
from accel_train.evaluation.evaluator import ModelEvaluator
from accel_train.evaluation.inference import inference
from accel_train.media import Media
from accel_train.model.ema import Ema, evaluation_weights
from accel_train.model.exporting import export_weights, load_model
from accel_train.reporting import results as results_files
from accel_train.reporting.reporter import Reporter
from accel_train.storage import layout, own_files
from accel_train.storage.run_folder import read_record, update_record
from accel_train.task import defines

log = logging.getLogger(__name__)


def announce_stop(run: Run) -> None:
    """Say where the run has stopped and how to resume it. After a signal, this raises `Interrupted`."""
    if run.ending.signal:
        raise interruption(run)
    if run.is_trial:
        return
    run.feedback.stopped.add(run.top)
    log.info(f"Stopped {_place_of_stop(run)}")


def interruption(run: Run) -> Interrupted:
    number = run.ending.signal
    cause = "The launcher is gone" if number == signal.SIGHUP and launcher.is_gone() else signal.Signals(number).name
    return Interrupted(number, f"{cause}: stopped {_place_of_stop(run)}")


def _place_of_stop(run: Run) -> str:
    kept = "nothing is saved (--checkpoint.never)" if run.config.checkpoint.never else f"saved in {run.folder}"
    notes = " without --fresh" if run.config.fresh else ""
    out = shlex.quote(str(run.top))
    return f"at step {run.state.logged_step}; {kept}. To resume, run the same command{notes} (--out {out})."


def export_model(run: Run, model: nn.Module, ema: Ema) -> None:
    """Write model.safetensors, with the EMA's weights if there is one. Collective.

    From here on a signal ends the launch at once: the last checkpoint is whole, so a resume only repeats the end.
    """
    run.signals.has_work_to_save = False
    if run.signals.received:
        raise Interrupted(run.signals.received)
    refuse_unused_weights(run)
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
    run.feedback.stopped.discard(run.top)


def _write_results(run: Run, reporter: Reporter) -> None:
    state, step = run.state, run.state.logged_step
    # A metric that was last logged earlier, like a loss term that has ended, is in metrics.jsonl under its own step.
    results = {"step": step} | {
        name: value for name, value in state.metrics.items() if state.metric_steps.get(name, step) == step
    }
    results = results_files.without_many_rates(results)
    if state.best_step is not None:
        results["best_step"] = state.best_step
    reporter.conclude(results)
    results_files.write_results(run.folder, results, run.data.val | run.data.test, with_report=run.phase is None)
    identity = run.identity.copy()
    del identity["hidden"]
    update_record(
        run.folder,
        finished=True,
        identity=identity,
        first_step=state.first_step,
        last_step=step,
        history=reporter.history.mark(),
        seen_terms=state.seen_terms,
        stopped_early_at=step if state.stopped_early else None,
    )
    if run.phase is None and not run.is_trial:
        log.info(results_files.closing_summary(run.folder, results))


def with_whole_model(run: Run, model: nn.Module, weights: Path, use: Callable[[nn.Module], None]) -> None:
    """Collective; the main process calls `use`. A sharded model fits no device, so it is loaded from `weights`."""
    if run.built.sharded_root is None:
        with inference(run, model):
            run.peers.on_main(lambda: use(model))
    else:
        with torch.no_grad():
            run.peers.on_main(lambda: use(_loaded_apart(run, model, weights)))


def _loaded_apart(run: Run, sharded: nn.Module, weights: Path) -> nn.Module:
    whole = load_model(weights, copy.copy(run.task))
    if not set(whole.parameters()).isdisjoint(sharded.parameters()):
        raise RefusedPair("sharded export", f"the weights are saved in {weights}")
    return whole


def collect_exports(
    run: Run, method: Callable[[nn.Module, Path], Mapping[str, Media] | None], model: nn.Module
) -> Mapping[str, Media]:
    run.seed("export")
    with own_files.scratch_folder(run.folder / "exports") as scratch:
        media = method(model, scratch)
        for path in sorted(scratch.iterdir()):
            if path.name in (*layout.OWN_NAMES, layout.LOCK, layout.SET_ASIDE):
                raise UserError(
                    f"{method.__name__} wrote {path.name}, a name that the run itself uses. Choose another."
                )
            move_export(path, run.folder)
    return media or {}


def move_export(source: Path, folder: Path) -> None:
    """It replaces the files of this run's earlier export, and never one of the user's."""
    exports, name = read_record(folder).get("exports", []), source.name
    if name not in exports and os.path.lexists(folder / name):
        name = f"exported-{name}"
        name = name if name in exports else unused_path(folder / name).name
        log.warning(f"{folder / source.name} is not this run's, so the export goes to {folder / name}.")
    update_record(folder, exports=sorted({*exports, name}))
    own_files.remove(folder, own_files.recorded_in(folder, [name]))
    own_files.move_in(folder, source, folder / name)
