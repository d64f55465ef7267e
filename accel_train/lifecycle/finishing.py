"""The end of a launch: after a stop, how to go on; after the last step, the test, the exports and the results."""

import logging
import os
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from accel_train.base.atomic_files import scratch_folder, unused_path
from accel_train.base.errors import Interrupted, UserError
from accel_train.context import Run
from accel_train.evaluation.evaluator import Evaluator, inference
from accel_train.lifecycle.checkpointing import Checkpoints
from accel_train.media import Media
from accel_train.model.ema import Ema
from accel_train.model.exporting import export_weights
from accel_train.reporting.reporter import Reporter
from accel_train.reporting.results import closing_summary, write_results
from accel_train.storage.run_folder import OWN_NAMES, read_record, update_record
from accel_train.task import defines

log = logging.getLogger(__name__)

unfinished: set[Path] = set()
"""The runs that this process stopped on request: the command then must not exit with 0."""


def finish(
    run: Run, model: nn.Module, ema: Ema, evaluator: Evaluator, checkpoints: Checkpoints, reporter: Reporter
) -> None:
    """Collective. The last checkpoint is whole before anything else, so a kill from here on only repeats this."""
    checkpoints.save()
    checkpoints.wait()
    if not run.is_stopping:
        evaluator.test()
    if run.is_stopping:
        _stop(run)
        return
    run.signals.has_work_to_save = False
    if run.signals.received:
        raise Interrupted(run.signals.received)
    with ema.applied():
        export_weights(run, model, run.folder / "model.safetensors")
    if defines(run.task, "export_files"):
        with evaluator.chosen_weights(), inference(run, model):
            run.peers.on_main(lambda: reporter.log_media("final", _export_files(run, model)))
    run.peers.on_main(lambda: _write_results(run, reporter))
    run.is_finished = True
    unfinished.discard(run.top)


def _stop(run: Run) -> None:
    kept = "nothing is saved (--checkpoint.never)" if run.config.checkpoint.never else f"saved in {run.folder}"
    notes = " without --fresh" * run.config.fresh
    message = f"at step {run.state.logged_step}; {kept}. To go on, run the same command{notes} (--out {run.top})."
    if run.stop_signal:
        cause = "The launcher is gone" if run.stop_signal == signal.SIGHUP else signal.Signals(run.stop_signal).name
        raise Interrupted(run.stop_signal, f"{cause}: stopped {message}")
    unfinished.add(run.top)
    if not run.config.dry_run:
        log.info(f"Stopped {message}")


def _export_files(run: Run, model: nn.Module) -> Mapping[str, Media]:
    run.seed("export")
    with scratch_folder(run.folder / "exports") as scratch:
        media = run.task.export_files(model, scratch)
        for path in sorted(scratch.iterdir()):
            if path.name in OWN_NAMES:
                raise UserError(f"export_files wrote {path.name}, a name that the run itself uses. Choose another.")
            move_export(path, run.folder)
    return media or {}


def move_export(source: Path, folder: Path) -> None:
    """It replaces an earlier export of this run, and never a file of the user's."""
    exports, target = read_record(folder).get("exports", []), folder / source.name
    if source.name not in exports and os.path.lexists(target):
        target = unused_path(target.with_name(f"exported-{source.name}"))
        log.warning(f"{folder / source.name} is not this run's, so the export goes to {target}.")
    update_record(folder, exports=sorted({*exports, target.name}))
    if target.is_dir():
        shutil.rmtree(target)
    source.replace(target)


def _write_results(run: Run, reporter: Reporter) -> None:
    state = run.state
    results = {"step": state.logged_step} | state.figures
    if state.best_step is not None:
        results["best_step"] = state.best_step
    reporter.conclude(results)
    write_results(run.folder, results, run.data.val | run.data.test, with_report=run.phase is None)
    ending = {"first_step": state.first_step, "last_step": state.logged_step, "history": reporter.history.mark()}
    ending |= {"seen_terms": state.seen_terms, "stopped_early_at": state.logged_step if state.stopped_early else None}
    update_record(run.folder, finished=True, identity=run.identity, **ending)
    if run.phase is None and not run.config.dry_run:
        log.info(closing_summary(run.folder, results))
