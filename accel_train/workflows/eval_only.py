"""--eval-only: the metrics of stored weights. Nothing that training reads is written."""

import dataclasses
import hashlib
import json
import logging
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel_train.base.errors import Interrupted, UserError, shortlist
from accel_train.base.files import FileNames
from accel_train.base.hazards import RULES
from accel_train.base.host_copy import host_copy
from accel_train.base.name_globs import matches
from accel_train.config.conversion import flatten
from accel_train.config.layers import read_config_file, tasks_defaults
from accel_train.config.schema import Config
from accel_train.config.task_lookup import is_same_task
from accel_train.config.traits import FREE, with_trait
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
from accel_train.evaluation.predicting import outputs_of, write_outputs
from accel_train.evaluation.sample_values import per_sample
from accel_train.lifecycle.assembling import assemble
from accel_train.lifecycle.finishing import collect_exports, with_whole_model
from accel_train.lifecycle.launching import launch, output_folder
from accel_train.lifecycle.process_state import load_task_state
from accel_train.lifecycle.provenance import describe_edit
from accel_train.lifecycle.resuming import Origin
from accel_train.model.building import build_model
from accel_train.model.weight_loading import load_weights
from accel_train.reporting.media_files import write_media
from accel_train.reporting.results import closing_summary, write_csv, write_results
from accel_train.runtime.resource_errors import explained
from accel_train.storage import layout, own_files, weight_sources
from accel_train.storage.checkpoints import PROCESSES, Checkpoint
from accel_train.storage.plain_pickles import load_pickle
from accel_train.storage.run_folder import exported_files, read_record, update_record, write_settings
from accel_train.storage.weights import WeightsInfo, model_tensors, write_tensors
from accel_train.task import Progress, Task, defines
from accel_train.workflows.phase_plan import plan_phases

log = logging.getLogger(__name__)


def _holds_run(folder: Path) -> bool:
    record = read_record(folder)
    return bool(record) and not record.get("is_evaluation") and (folder / layout.CONFIG).exists()


def weights_to_evaluate(out: Path, init_from: Path | None, is_out_named: bool) -> Path:
    """A run that is named as `out` outranks the weights that it started from."""
    if _holds_run(out):
        started_from = read_config_file(out / layout.CONFIG).get("init_from")
        if init_from is None:
            return out
        if started_from and Path(started_from).resolve() == init_from.resolve():
            if not is_out_named:
                raise UserError(
                    f"--eval-only could mean {init_from}, or the run in {out}, which started from it. For the run, add "
                    f"--out {shlex.quote(str(out))}. For the weights that it started from, add a new folder as --out."
                )
            return out
    if init_from is None:
        raise UserError(f"--eval-only needs weights, and {out} holds no run. Give a run as --out, or --init-from PATH.")
    return init_from.expanduser()


def evaluate_only(task: Task, config: Config) -> None:
    out = output_folder(task, config)
    is_out_named = config.out is not None or config.init_from == tasks_defaults(task, config).init_from
    holds_run, source = _holds_run(out), weights_to_evaluate(out, config.init_from, is_out_named)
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
        run = assemble(task, launched, Origin(rules=info.rules if info.config else RULES))
        log.info(f"Evaluating {source}")
        if is_same_task(info.config.get("recipe"), type(task)) and (
            edit := describe_edit(info.code, run.identity["code"])
        ):
            log.warning(f"Since these weights were trained, {edit}. The scores are those of today's code.")
        to_predict = run.data.to_predict(task).get("predict")
        if not (run.data.val or run.data.test) and to_predict is None:
            raise UserError("--eval-only needs a validation or test set, or Data.predict, and build_data gave none.")
        if config.eval.save_metrics and scores_batch_losses(run):
            raise UserError(
                "--eval.save-metrics needs a value per sample, which batch_losses has not. Give the task `metrics`."
            )
        scored = _weights_to_score(config, source)
        model = build_model(run)
        load_stored_task_state(run, source, info.step)
        run.peers.on_main(lambda: _begin(run))
        launched.turns.logs.write_to(run.folder / layout.LOGS)
        best = source / layout.BEST_MODEL if run.data.test and (source / layout.BEST_MODEL).is_file() else None
        results: dict[str, Any] = {"step": info.step}
        for number, raw in enumerate(scored):
            if raw:
                load_weights(task, model, *raw, model_tensors(model))
            if to_predict is not None and number == 0:
                _predict(run, model, to_predict)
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


def load_stored_task_state(run: Run, source: Path, step: int) -> None:
    """Losses and metrics may read it. Only a checkpoint has it."""
    if not defines(run.task, "load_state_dict"):
        return
    found = weight_sources.locate(source)
    checkpoint = found if isinstance(found, Checkpoint) else weight_sources.checkpoint_beside(found, step)
    if checkpoint and is_same_task(checkpoint.info.config.get("recipe"), type(run.task)):
        load_task_state(run, load_pickle(checkpoint.path / PROCESSES)[0])
    else:
        log.info("No checkpoint of these weights is at hand, so the task's own state is as at the start of a run.")


def _weights_to_score(config: Config, source: Path) -> list[tuple[dict[str, Any], WeightsInfo] | None]:
    """None for those that `build_model` has loaded, and then any raw ones."""
    if config.eval.weights == "average":
        return [None]
    if not weight_sources.read_info(source).config:  # another trainer's, where --eval.weights has chosen already
        return [None, weight_sources.read_any(source)] if config.eval.weights == "both" else [None]
    if config.ema_decay is None:
        return [None]
    found = weight_sources.locate(source)
    checkpoint = found if isinstance(found, Checkpoint) else weight_sources.newest_checkpoint(source)
    if checkpoint is None:
        raise UserError(
            f"--eval.weights {config.eval.weights} needs the raw weights, which only a checkpoint holds, and {source} "
            "has none. Give a run folder or a checkpoint, or add --eval.weights average."
        )
    raw = checkpoint.evaluation_weights(with_ema=False), checkpoint.info
    return [raw] if config.eval.weights == "raw" else [None, raw]


def _predict(run: Run, model: nn.Module, dataset: Any) -> None:
    outputs, target = outputs_of(run, model, dataset), run.folder / layout.PREDICTIONS

    def write() -> None:
        with own_files.scratch_folder(run.folder / "exports") as scratch:
            write_outputs(outputs, scratch)
            own_files.set_aside(run.folder, own_files.recorded_in(run.folder, [layout.PREDICTIONS]), "predictions")
            own_files.move_in(run.folder, scratch, target)

    run.peers.on_main(write)
    log.info(f"Wrote the predictions to {target}")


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
    """An earlier evaluation's files stay if it scored just the same. Otherwise they would pass for this one's."""
    folder, record = run.folder, read_record(run.folder)
    if record and not record.get("is_evaluation"):
        raise UserError(f"{folder} holds a training run. Choose another --out for the evaluation.")
    if not record and (taken := [name for name in (layout.SAMPLES, layout.OUTPUTS) if (folder / name).exists()]):
        raise UserError(f"The evaluation would overwrite {shortlist(taken)} in {folder}. Choose another --out.")
    evaluated = _checksum_of_evaluation(run)
    if record and record.get("evaluated") != evaluated:
        earlier = [*sorted(own_files.recorded(folder) - {layout.RECORD}), *exported_files(folder)]
        if kept := own_files.set_aside(folder, earlier, "evaluation"):
            log.info(f"The earlier evaluation is set aside in {kept}")
    update_record(folder, is_evaluation=True, evaluated=evaluated)
    own_files.remove(folder, layout.SUMMARIES)
    write_settings(folder, run.identity["settings"], None)


def _checksum_of_evaluation(run: Run) -> str:
    identity: dict[str, Any] = dict(run.identity)
    free = with_trait(run.config, FREE)
    settings = {
        path: value
        for path, value in flatten(identity["settings"]).items()
        if not any(matches(path, each) for each in free)
    }
    parts = [
        settings,
        identity["start"]["fingerprint"],
        *(identity[key] for key in ("data", "prints", "contents", "code")),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _write_media(run: Run, folders: FileNames, step: int, prefix: str, media: Mapping[str, Any], suffix: str) -> None:
    for name, item in media.items():
        write_media(run.folder, folders, f"{prefix}/{name}{suffix}", step, item, run.config.media)


def _evaluate(
    run: Run, model: nn.Module, name: str, dataset: Any, limit: int | None, progress: Progress, writes_files: bool
) -> dict[str, float]:
    names = FileNames(separator="-")
    stems = {each: names.of(each) for each in run.data.val | run.data.test}
    config, stem = run.config.eval, stems[name]
    # Loss terms are means over a batch, so only a batch of one gives a sample's own.
    size = 1 if config.save_metrics and not defines(run.task, "metrics") else None
    saves_outputs = config.save_outputs and writes_files
    with ExitStack() as stack:
        save = None
        if saves_outputs:  # every process writes, and the main one puts the whole set in place
            scratch = run.peers.on_main(lambda: stack.enter_context(own_files.scratch_folder(run.folder / "exports")))
            save = partial(_save_outputs, run, model, name, scratch)
        try:
            measured = measure(run, model, batches_of(run, name, dataset, limit, size), progress, save)
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            if not saves_outputs:
                raise
            raise UserError(
                f"The {name} set cannot be scored ({error!r}). If it has no labels, give it as Data(predict=...)."
            ) from error
        if measured is None:
            raise Interrupted(run.ending.signal)
        if saves_outputs:
            run.peers.on_main(lambda: _put_outputs_in_place(run.folder, scratch, run.folder / layout.OUTPUTS / stem))
    if config.save_metrics and writes_files:
        run.peers.on_main(lambda: _save_metrics(run, measured, progress, run.folder / layout.SAMPLES / f"{stem}.csv"))
    return measured.metrics


def _put_outputs_in_place(folder: Path, scratch: Path, target: Path) -> None:
    """Earlier ones may come from another `predict_outputs`, so they are kept unless they are the very same."""
    earlier = [name for name in own_files.recorded_in(folder, [layout.OUTPUTS]) if (folder / name).parent == target]
    if not all(_has_same_tensors(folder / name, scratch / Path(name).name) for name in earlier):
        own_files.set_aside(folder, earlier, "outputs")
    own_files.move_in(folder, scratch, target)


def _has_same_tensors(first: Path, second: Path) -> bool:
    if not (first.is_file() and second.is_file()):
        return False
    return weight_sources.fingerprint(first) == weight_sources.fingerprint(second)


def _save_metrics(run: Run, measured: Measured, progress: Progress, path: Path) -> None:
    rows = []
    for _, indices, values in measured.rows:
        if any(len(column) != len(indices) for column in values.values() if defines(run.task, "metrics")):
            raise UserError("--eval.save-metrics cannot tell the samples apart, since __getitems__ passes over some.")
        if not defines(run.task, "metrics"):
            values = {name: [value] for name, value in term_metrics(run, [values], progress).items()}
        for position, index in enumerate(indices):
            own = {name: column[position] for name, column in values.items()}
            rows.append({"index": index} | {k: v.tolist() if isinstance(v, Tensor) else v for k, v in own.items()})
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, ([row.get(name) for name in header] for row in rows), run.folder)


def _save_outputs(run: Run, model: nn.Module, name: str, folder: Path, batch: EvalBatch) -> None:
    given = call_on(run, name, batch, partial(run.task.predict_outputs, model))
    outputs = per_sample("predict_outputs", given, len(batch.indices))
    if other := [key for key, column in outputs.items() if not isinstance(column[0], Tensor)]:
        raise UserError(f"predict_outputs must give tensors, and {shortlist(other)} is none. Put names in metrics.")
    for position, index in enumerate(batch.indices):
        tensors = {key: host_copy(column[position]) for key, column in outputs.items()}
        write_tensors(tensors, folder / f"{index:06d}.safetensors")
