"""--eval-only: the metrics of stored weights. Nothing that training reads is written."""

import dataclasses
import logging
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_train.base.atomic_files import FileNames, write_text
from accel_train.base.errors import Interrupted, UserError, shortlist
from accel_train.base.host_copy import host_copy
from accel_train.config.layers import read_config_file, to_yaml
from accel_train.config.schema import Config
from accel_train.context import Run
from accel_train.data.eval_loader import EvalBatch
from accel_train.evaluation.best_model import load_best
from accel_train.evaluation.evaluator import visualize_set
from accel_train.evaluation.inference import call_on, inference
from accel_train.evaluation.measuring import (
    Measured,
    batches_of,
    marked_raw,
    measure,
    model_metrics,
    scores_batch_losses,
    term_metrics,
)
from accel_train.evaluation.sample_values import per_sample
from accel_train.lifecycle.assembling import assemble
from accel_train.lifecycle.launching import launch, output_folder
from accel_train.lifecycle.task_exports import collect_exports, with_whole_model
from accel_train.model.building import build_model
from accel_train.model.weight_loading import load_weights
from accel_train.reporting.media_files import write_media
from accel_train.reporting.results import closing_summary, write_csv, write_results
from accel_train.runtime.resource_errors import explained
from accel_train.storage import layout, weight_sources
from accel_train.storage.checkpoints import Checkpoint
from accel_train.storage.run_folder import read_record, update_record
from accel_train.storage.weights import model_tensors, write_tensors
from accel_train.task import Progress, Task, defines
from accel_train.workflows.phase_plan import plan_phases

log = logging.getLogger(__name__)


def _holds_run(folder: Path) -> bool:
    record = read_record(folder)
    return bool(record) and not record.get("is_evaluation") and (folder / layout.CONFIG).exists()


def weights_to_evaluate(out: Path, init_from: Path | None) -> Path:
    """The run in `out` outranks the weights that it started from."""
    if _holds_run(out):
        started_from = read_config_file(out / layout.CONFIG).get("init_from")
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
    config = dataclasses.replace(config, out=out / layout.EVALUATION if holds_run else out, init_from=source)

    if config.micro_batch_size == "auto":  # there is no training step to try
        found = read_record(out / layout.PHASES / progress.phase if progress.phase else out).get("micro_batch_size")
        config = dataclasses.replace(config, micro_batch_size=found or 1)
    with launch(task, config) as launched, explained(launched.config):
        launched.lock_folder()
        run = assemble(task, launched, earlier=None)
        if not (run.data.val or run.data.test):
            raise UserError("--eval-only needs a validation or test set, and build_data gave none.")
        if config.eval.save_metrics and scores_batch_losses(run):
            raise UserError(
                "--eval.save-metrics needs a value per sample, which batch_losses has not. Give the task `metrics`."
            )
        scored = _weights_to_score(config, source)
        model = build_model(run)
        run.peers.on_main(lambda: _begin(run))
        launched.turns.logs.write_to(run.folder / layout.LOGS)
        best = source / layout.BEST_MODEL if run.data.test and (source / layout.BEST_MODEL).is_file() else None
        results: dict[str, Any] = {"step": info.step}
        for number, raw in enumerate(scored):
            if raw:
                load_weights(task, model, raw.evaluation_weights(with_ema=False), raw.info, model_tensors(model))
            metrics = _validate(run, model, progress, info.step, writes_files=number == 0)
            metrics |= {} if best else _test(run, model, progress, writes_files=number == 0)
            results |= marked_raw(metrics, run.data.val | run.data.test) if number else metrics
        if best:  # as the run itself tests
            results["best_step"] = load_best(run, model, best)
            results |= _test(run, model, progress, writes_files=True)
        if defines(task, "export_evaluation"):
            _export(run, model, best or source, results.get("best_step", info.step))
        run.peers.on_main(lambda: write_results(run.folder, results, run.data.val | run.data.test))
        log.info(closing_summary(run.folder, results))


def _weights_to_score(config: Config, source: Path) -> list[Checkpoint | None]:
    """None for the source's own weights, and a checkpoint for the raw ones in it."""
    if config.eval.weights == "average" or config.ema_decay is None:
        return [None]
    found = weight_sources.locate(source)
    checkpoint = found if isinstance(found, Checkpoint) else weight_sources.newest_checkpoint(source)
    if checkpoint is None:
        raise UserError(
            f"--eval.weights {config.eval.weights} needs the raw weights, which only a checkpoint holds, and {source} "
            "has none. Give a run folder or a checkpoint, or add --eval.weights average."
        )
    return [checkpoint] if config.eval.weights == "raw" else [None, checkpoint]


def _validate(run: Run, model: nn.Module, progress: Progress, step: int, writes_files: bool) -> dict[str, float]:
    with inference(run, model):
        metrics, folders = model_metrics(run, model), FileNames()
        for name, dataset in run.data.val.items():
            metrics |= _evaluate(run, model, name, dataset, run.config.eval.samples, progress, writes_files)
            if writes_files and run.config.media.samples and defines(run.task, "visualize"):
                visualize_set(run, model, name, dataset, partial(_write_media, run, folders, step))
    return metrics


def _test(run: Run, model: nn.Module, progress: Progress, writes_files: bool) -> dict[str, float]:
    metrics: dict[str, float] = {}
    with inference(run, model):
        for name, dataset in run.data.test.items():
            metrics |= _evaluate(run, model, name, dataset, None, progress, writes_files)
    return metrics


def _export(run: Run, model: nn.Module, weights: Path, step: int) -> None:
    def export(whole: nn.Module) -> None:
        _write_media(run, FileNames(), step, "final", collect_exports(run, run.task.export_evaluation, whole), "")

    with_whole_model(run, model, weights, export)


def _begin(run: Run) -> None:
    record = read_record(run.folder)
    if record and not record.get("is_evaluation"):
        raise UserError(f"{run.folder} holds a training run. Choose another --out for the evaluation.")
    if not record and (taken := [name for name in ("samples", "outputs") if (run.folder / name).exists()]):
        raise UserError(f"The evaluation would overwrite {shortlist(taken)} in {run.folder}. Choose another --out.")
    update_record(run.folder, is_evaluation=True)
    for name in layout.SUMMARIES:  # of an earlier evaluation
        (run.folder / name).unlink(missing_ok=True)
    for name in ("samples", "outputs", layout.MEDIA):
        shutil.rmtree(run.folder / name, ignore_errors=True)
    write_text(run.folder / layout.CONFIG, to_yaml(run.identity["settings"]))


def _write_media(run: Run, folders: FileNames, step: int, prefix: str, media: Mapping[str, Any], suffix: str) -> None:
    for name, item in media.items():
        tag = f"{prefix}/{name}{suffix}"
        write_media(run.folder / layout.MEDIA / folders.of(tag), tag, step, item, run.config.media)


def _evaluate(
    run: Run, model: nn.Module, name: str, dataset: Any, limit: int | None, progress: Progress, writes_files: bool
) -> dict[str, float]:
    names = FileNames(separator="-")
    stems = {each: names.of(each) for each in run.data.val | run.data.test}
    config, stem = run.config.eval, stems[name]
    # Loss terms are means over a batch, so only a batch of one gives a sample's own.
    size = 1 if config.save_metrics and not defines(run.task, "metrics") else None
    save = (
        partial(_save_outputs, run, model, name, run.folder / "outputs" / stem)
        if config.save_outputs and writes_files
        else None
    )
    measured = measure(run, model, batches_of(run, name, dataset, limit, size), progress, save)
    if measured is None:
        raise Interrupted(run.ending.signal)
    if config.save_metrics and writes_files:
        run.peers.on_main(lambda: _save_metrics(run, measured, progress, run.folder / "samples" / f"{stem}.csv"))
    return measured.metrics


def _save_metrics(run: Run, measured: Measured, progress: Progress, path: Path) -> None:
    rows = []
    for _, indices, values in measured.rows:
        if not defines(run.task, "metrics"):
            values = {name: [value] for name, value in term_metrics(run, [values], progress).items()}
        for position, index in enumerate(indices):
            own = {name: column[position] for name, column in values.items()}
            rows.append({"index": index} | {k: v.tolist() if isinstance(v, Tensor) else v for k, v in own.items()})
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, ([row.get(name) for name in header] for row in rows))


def _save_outputs(run: Run, model: nn.Module, name: str, folder: Path, batch: EvalBatch) -> None:
    given = call_on(run, name, batch, partial(run.task.predict_outputs, model))
    outputs = per_sample("predict_outputs", given, len(batch.indices))
    if other := [key for key, column in outputs.items() if not isinstance(column[0], Tensor)]:
        raise UserError(f"predict_outputs must give tensors, and {shortlist(other)} is none. Put names in metrics.")
    folder.mkdir(parents=True, exist_ok=True)
    for position, index in enumerate(batch.indices):
        tensors = {key: host_copy(column[position]) for key, column in outputs.items()}
        write_tensors(tensors, folder / f"{index:06d}.safetensors")
