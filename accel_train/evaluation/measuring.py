"""The metrics of one evaluation set, with each sample counted once."""

import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from accel_train.base.errors import ONCE, UserError, shortlist
from accel_train.base.fingerprints import fingerprints
from accel_train.base.hazards import Hazard, refuse
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.config.arithmetic import micro_batch_size_of
from accel_train.context import Run
from accel_train.data.eval_loader import EvalBatch, EvalBatches
from accel_train.data.splits import is_stream
from accel_train.diagnostics.term_names import refuse_misspelt_counts
from accel_train.evaluation.inference import KeptParameters, call_on, independently
from accel_train.evaluation.sample_values import as_numbers, join_batches, per_sample
from accel_train.model.buffer_rollback import BufferRollback
from accel_train.reporting.window import Window, name_terms
from accel_train.runtime.resource_errors import is_out_of_memory, out_of_memory
from accel_train.task import Progress, defines, method_of
from accel_train.training.batch_losses import check_embeddings, form_of, require_joinable
from accel_train.training.forward_pass import check_terms, loss_terms
from accel_train.training.weighing import loss_weights, take_counts

log = logging.getLogger(__name__)


class Row(NamedTuple):
    """What came of one batch."""

    number: int
    indices: list[int]
    values: dict[str, Any]
    """From `metrics`, one per sample; else each loss term's mean and count."""


@dataclass(frozen=True)
class Measured:
    metrics: dict[str, float]
    rows: list[Row]
    """In the set's order."""


def scores_batch_losses(run: Run) -> bool:
    return defines(run.task, "batch_losses") and not defines(run.task, "metrics")


def batches_of(run: Run, name: str, dataset: Any, limit: int | None, batch_size: int | None = None) -> EvalBatches:
    config, group_size = run.config, 1
    run.loader.rewind_held_out()
    batch_size = batch_size or config.eval.batch_size
    splits_itself = run.data.splits_itself and is_stream(dataset)
    if scores_batch_losses(run) and name != "predict":
        # Such a loss depends on its batch, which must not follow from the number of processes.
        whole, asked = batch_size or config.batch_size, None if run.loader.lists else micro_batch_size_of(config)
        batch_size = asked if asked and whole % asked == 0 and not splits_itself else whole
        group_size = whole // batch_size
    batch_size = batch_size or run.loader.split.micro_batch_size
    return EvalBatches(run.task, name, dataset, batch_size, limit, config.seed, run.device, group_size, splits_itself)


def own_batches(run: Run, batches: EvalBatches, rank: int, processes: int) -> Generator[EvalBatch, None, None]:
    """A stream that splits itself may ask torch.distributed for its rank, so it is never read `alone`."""
    with closing(run.eval_workers.load(batches, rank, processes, lambda: run.signals.received)) as loaded:
        while True:
            with run.peers.together() if batches.splits_itself else nullcontext():
                batch = next(loaded, None)
            if batch is None:
                return
            yield batch


def measure(
    run: Run,
    model: nn.Module,
    batches: EvalBatches,
    progress: Progress,
    also: Callable[[EvalBatch], None] | None = None,
) -> Measured | None:
    """Collective, at its ends only. None if a signal cut it short. `also` is called for each batch, on one process."""
    peers = run.peers

    def evaluate(loaded: Iterable[EvalBatch], is_own: bool) -> list[Row]:
        with independently(run), run.turns.watchdog.evaluating(batches.name) as next_batch:
            rows = []
            for row in _rows(run, model, batches, loaded, progress, also if is_own else None):
                rows.append(row)
                next_batch()
            return rows

    rank, count, first = peers.rank, peers.count, []
    may_take_all = count > 1 and not batches.splits_itself
    if may_take_all and defines(run.task, "metrics") and defines(run.task, "summarize"):
        # `metrics` may add to an object that `summarize` reads, as with torchmetrics. Each then needs every batch.
        before = fingerprints(task=run.task, model=model)
        with closing(run.eval_workers.load_here(batches)) as loaded:
            first = evaluate(itertools.islice(loaded, 1), peers.is_main)
        changed = {
            path for path, value in fingerprints(task=run.task, model=model).items() if before.get(path) != value
        }
        if changed := set().union(*peers.gather(changed)):
            rank, count = 0, 1
            _say_that_each_evaluates_all("metrics", changed)
    is_own = count == peers.count or peers.is_main

    def evaluate_rest() -> list[Row]:
        with closing(own_batches(run, batches, rank, count)) as loaded:
            return evaluate((batch for batch in loaded if batch.number >= len(first)), is_own)

    if count == 1 or not may_take_all:
        rest = evaluate_rest()
    else:
        buffers, parameters = BufferRollback(run.task, model), KeptParameters(model)
        buffers.take()
        rest = evaluate_rest()
        # What one batch leaves for the next would depend on the number of processes, so it is done again as on one.
        if changed := set().union(*peers.gather(buffers.changed() + parameters.changed())):
            _say_that_each_evaluates_all("Evaluation", changed)
            buffers.restore()
            parameters.restore()
            rank, count, is_own = 0, 1, peers.is_main
            rest = evaluate_rest()

    own = (first if peers.is_main else []) + (rest if is_own else [])
    # A tensor takes thirty times as long to pickle as an array.
    everyone = peers.gather(
        (run.signals.received, _converted(own, torch.Tensor, _as_array) if peers.count > 1 else own)
    )
    if signal := max(received for received, _ in everyone):
        run.ending.stop(signal)
        return None
    rows = sorted((row for _, own in everyone for row in own), key=lambda row: row.number)
    rows = _converted(rows, np.ndarray, torch.from_numpy) if peers.count > 1 else rows
    if not rows:
        raise UserError(f"The {batches.name} set is empty. Check the path and the filters in build_data.")
    values = [row.values for row in rows]
    metrics = (
        _summarized(run, batches.name, values) if defines(run.task, "metrics") else term_metrics(run, values, progress)
    )
    return Measured({f"{batches.name}/{key}": value for key, value in metrics.items()}, rows)


def _say_that_each_evaluates_all(subject: str, changed: set[str]) -> None:
    log.info(f"{subject} changes {shortlist(sorted(changed), 3)}, so each process evaluates every sample.", extra=ONCE)


def _converted(rows: list[Row], kind: type, convert: Callable[[Any], Any]) -> list[Row]:
    return [
        Row(number, indices, {name: convert(value) if type(value) is kind else value for name, value in values.items()})
        for number, indices, values in rows
    ]


def _as_array(tensor: torch.Tensor) -> Any:
    return tensor.numpy(force=True) if tensor.layout == torch.strided else tensor


def _rows(
    run: Run,
    model: nn.Module,
    batches: EvalBatches,
    loaded: Iterable[EvalBatch],
    progress: Progress,
    also: Callable[[EvalBatch], None] | None,
) -> Iterator[Row]:
    name = batches.name
    try:
        for number, group in itertools.groupby(loaded, lambda batch: batch.number // batches.group_size):
            embeddings, samples = [], 0
            for batch in group:
                if run.signals.received:
                    return
                if batch.size == 0:
                    continue
                yield Row(batch.number, batch.indices, _values(run, model, name, batch, progress))
                if scores_batch_losses(run):
                    embedded = call_on(run, name, batch, lambda moved: run.task.embed(model, moved, progress))
                    embeddings.append(check_embeddings(embedded, batch.size))
                    samples += batch.size
                if also:
                    also(batch)
            if embeddings:
                seed_generators(derive_key(run.config.seed, "eval batch_losses", name, number), run.device)
                terms = _batch_terms(run, model, embeddings, progress)
                yield Row(batch.number, [], {term: (value.item(), samples) for term, value in terms.items()})
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise out_of_memory(error, "--eval.batch-size", batches.batch_size) from error
        raise


def _values(run: Run, model: nn.Module, name: str, batch: EvalBatch, progress: Progress) -> dict[str, Any]:
    task, size = run.task, batch.size
    if defines(task, "metrics"):
        return per_sample("metrics", call_on(run, name, batch, partial(task.metrics, model)), size)
    counts = take_counts(task, batch.batch)
    terms = call_on(run, name, batch, lambda moved: loss_terms(run, model, moved, progress))
    if run.config.eval_only and not counts.keys() <= terms.keys():  # in training, the loop has looked
        refuse_misspelt_counts(run, terms, counts)
    return {term: (value.item(), counts.get(term, size)) for term, value in terms.items()}


def _batch_terms(run: Run, model: nn.Module, embeddings: list[dict[str, Any]], progress: Progress) -> dict[str, Any]:
    require_joinable([form_of(part) for part in embeddings])
    joined = {name: torch.cat([part[name] for part in embeddings]) for name in embeddings[0]}
    with run.accelerator.autocast():
        return check_terms("batch_losses", run.task.batch_losses(model, joined, progress), run.device)


def _summarized(run: Run, name: str, batches: list[dict[str, Any]]) -> dict[str, float]:
    """Collective. Every process has every value, so a metric object's own sum over processes would count each again."""
    seed_generators(derive_key(run.config.seed, "summarize", name), run.device)
    with run.peers.failing_together(), run.peers.alone():
        own = as_numbers("summarize", method_of(run.task, "summarize")(join_batches(batches)))
    first, *others = run.peers.gather(own)
    differing = [key for key, value in first.items() if not all(_agree(value, other.get(key)) for other in others)]
    if differing:
        hazard = Hazard(
            "evaluation",
            f"summarize gives another {shortlist(differing)} on each process, so it may cover a part of the set only.",
            "Compute it from the values that summarize is given, and not from what metrics has stored.",
        )
        refuse(run.rules, hazard)
    return first


def _agree(first: float, second: float | None) -> bool:
    return second is not None and (
        math.isclose(first, second, rel_tol=1e-4) or (math.isnan(first) and math.isnan(second))
    )


def model_metrics(run: Run, model: nn.Module) -> dict[str, float]:
    """Collective; only the main process does the work."""
    if not defines(run.task, "model_metrics"):
        return {}
    seed_generators(derive_key(run.config.seed, "model metrics"), run.device)
    # Sharded blocks arrive in bf16 under that precision, and so need autocast.
    with independently(run), run.accelerator.autocast() if run.built.sharded_root else nullcontext():
        given = run.task.model_metrics(model) if run.peers.is_main else {}
    metrics = run.peers.on_main(lambda: as_numbers("model_metrics", given))
    return {f"val/{name}": value for name, value in metrics.items()}


def term_metrics(run: Run, batches: list[dict[str, Any]], progress: Progress) -> dict[str, float]:
    window = Window()
    for terms in batches:
        window.merge({term: (mean * count, count) for term, (mean, count) in terms.items() if count})
    means, weights = window.means(), loss_weights(run, progress)
    objective = sum(weight * mean for term, mean in means.items() if (weight := weights.get(term, 1.0)))
    return {"loss": float(objective)} | name_terms(means, weights)


def marked_raw(metrics: dict[str, float], sets: Iterable[str]) -> dict[str, float]:
    """`val/mse` as `val/raw/mse`: the raw weights' value, beside the EMA's."""
    prefixes = sorted({*sets, "val"}, key=len, reverse=True)
    owners = {key: next(prefix for prefix in prefixes if key.startswith(f"{prefix}/")) for key in metrics}
    return {f"{owners[key]}/raw{key.removeprefix(owners[key])}": value for key, value in metrics.items()}
