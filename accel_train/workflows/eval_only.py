"""--eval-only: the figures of stored weights. Nothing that training reads is written."""

import dataclasses
import logging
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_train.base.atomic_files import file_name, write_text
from accel_train.base.errors import Interrupted, UserError, shortlist
from accel_train.base.host_copy import host_copy
from accel_train.config.layers import read_config_file, to_yaml
from accel_train.config.schema import Config
from accel_train.context import Run
from accel_train.data.eval_loader import EvalBatch
from accel_train.evaluation.evaluator import draw_set, inference
from accel_train.evaluation.measuring import (
    Measured,
    batches_of,
    call_on,
    measure,
    model_figures,
    per_sample,
    term_figures,
)
from accel_train.lifecycle.opening import assemble, launch, lock_folder, output_folder
from accel_train.lifecycle.resuming import Origin
from accel_train.model.building import build_model
from accel_train.reporting.media_files import write_media
from accel_train.reporting.results import closing_summary, write_csv, write_results
from accel_train.runtime.resource_errors import explained
from accel_train.storage import weight_sources
from accel_train.storage.run_folder import RESULTS, read_record, update_record
from accel_train.storage.weights import load_tensors, model_tensors, read_weights, write_tensors
from accel_train.task import Progress, Task, defines
from accel_train.workflows.phase_plan import plan_phases

log = logging.getLogger(__name__)

EVAL_FOLDER = "eval"


def _holds_run(folder: Path) -> bool:
    record = read_record(folder)
    return bool(record) and not record.get("is_evaluation") and (folder / "config.yaml").exists()


def weights_to_evaluate(out: Path, init_from: Path | None) -> Path:
    """The run in `out` outranks the weights that it started from."""
    if _holds_run(out):
        started_from = read_config_file(out / "config.yaml").get("init_from")
        if init_from is None or (started_from and Path(started_from).resolve() == init_from.resolve()):
            return out
    if init_from is None:
        raise UserError(f"--eval-only needs weights, and {out} holds no run. Give a run as --out, or --init-from PATH.")
    return init_from.expanduser()


def evaluate_only(task: Task, config: Config) -> None:
    out = output_folder(task, config)
    holds_run, source = _holds_run(out), weights_to_evaluate(out, config.init_from)
    if config.eval.save_outputs and not defines(task, "predict_outputs"):
        raise UserError("--eval.save-outputs writes what the task's predict_outputs gives. Add that method.")
    info = weight_sources.read_info(source)
    progress = Progress(**info.progress) if info.progress else Progress(0, 0.0)
    if config.phases:
        phases = plan_phases(task, config)
        phase = next((phase for phase in phases if phase.name == progress.phase), phases[-1])
        task, config = phase.task, phase.config
    config = dataclasses.replace(config, out=out / EVAL_FOLDER if holds_run else out, init_from=source)

    with launch(task, config) as launched, explained(launched.config):
        lock_folder(launched)
        run = assemble(task, launched, Origin())
        if not (run.data.val or run.data.test):
            raise UserError("--eval-only needs a validation or test set, and build_data gave none.")
        model = build_model(run)
        run.peers.on_main(lambda: _begin(run))
        launched.logs.write_to(run.folder / "logs")
        results: dict[str, Any] = {"step": info.step}
        with inference(run, model):
            results |= model_figures(run, model)
            for name, dataset in run.data.val.items():
                results |= _evaluate(run, model, name, dataset, config.eval.samples, progress)
                if run.peers.is_main and config.media.samples and defines(task, "visualize"):
                    draw_set(run, model, name, dataset, partial(_write_media, run, info.step))
        if run.data.test and (best := source / "best.safetensors").is_file():  # as the run itself tests
            tensors, best_info = read_weights(best)
            load_tensors(model, tensors, model_tensors(model))
            results["best_step"] = best_info.step
        with inference(run, model):
            for name, dataset in run.data.test.items():
                results |= _evaluate(run, model, name, dataset, None, progress)
        run.peers.on_main(lambda: write_results(run.folder, results, run.data.val | run.data.test))
        log.info(closing_summary(run.folder, results))


def _begin(run: Run) -> None:
    record = read_record(run.folder)
    if record and not record.get("is_evaluation"):
        raise UserError(f"{run.folder} holds a training run. Choose another --out for the evaluation.")
    if not record and (taken := [name for name in ("samples", "outputs") if (run.folder / name).exists()]):
        raise UserError(f"The evaluation would overwrite {shortlist(taken)} in {run.folder}. Choose another --out.")
    update_record(run.folder, is_evaluation=True)
    for name in RESULTS:  # of an earlier evaluation
        (run.folder / name).unlink(missing_ok=True)
    for name in ("samples", "outputs", "media"):
        shutil.rmtree(run.folder / name, ignore_errors=True)
    write_text(run.folder / "config.yaml", to_yaml(run.identity["settings"]))


def _write_media(run: Run, step: int, prefix: str, media: Mapping[str, Any], suffix: str) -> None:
    for name, item in media.items():
        write_media(run.folder / "media", f"{prefix}/{name}{suffix}", step, item, run.config.media)


def _evaluate(
    run: Run, model: nn.Module, name: str, dataset: Any, limit: int | None, progress: Progress
) -> dict[str, float]:
    config, stem = run.config.eval, file_name(name.replace("/", "-"))
    # Loss terms are means over a batch, so only a batch of one gives a sample's own.
    size = 1 if config.save_metrics and not defines(run.task, "metrics") else None
    save = partial(_save_outputs, run, model, name, run.folder / "outputs" / stem) if config.save_outputs else None
    measured = measure(run, model, batches_of(run, name, dataset, limit, size), progress, save)
    if measured is None:
        raise Interrupted(run.stop_signal)
    if config.save_metrics:
        run.peers.on_main(lambda: _save_metrics(run, measured, progress, run.folder / "samples" / f"{stem}.csv"))
    return measured.figures


def _save_metrics(run: Run, measured: Measured, progress: Progress, path: Path) -> None:
    rows = []
    for indices, values in measured.rows:
        if not defines(run.task, "metrics"):
            values = {name: [value] for name, value in term_figures(run, [values], progress).items()}
        for position, index in enumerate(indices):
            own = {name: column[position] for name, column in values.items()}
            rows.append({"index": index} | {k: v.tolist() if isinstance(v, Tensor) else v for k, v in own.items()})
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, ([row.get(name) for name in header] for row in rows))


def _save_outputs(run: Run, model: nn.Module, name: str, folder: Path, batch: EvalBatch) -> None:
    with run.accelerator.autocast():
        outputs = per_sample(
            "predict_outputs", call_on(run, name, batch, partial(run.task.predict_outputs, model)), len(batch.indices)
        )
    if other := [key for key, column in outputs.items() if not isinstance(column[0], Tensor)]:
        raise UserError(f"predict_outputs must give tensors, and {shortlist(other)} is none. Put names in metrics.")
    folder.mkdir(parents=True, exist_ok=True)
    for position, index in enumerate(batch.indices):
        tensors = {key: host_copy(column[position]) for key, column in outputs.items()}
        write_tensors(tensors, folder / f"{index:06d}.safetensors")
