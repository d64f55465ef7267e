"""The figures of one evaluation set, with each sample counted once."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.base.batches import to_device
from accel_train.base.errors import UserError
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.context import Run
from accel_train.data.eval_loader import EvalBatch, EvalBatches
from accel_train.model.objective import check_terms, loss_weights, take_counts
from accel_train.reporting.window import Window, name_terms
from accel_train.runtime.resource_errors import is_out_of_memory, out_of_memory
from accel_train.task import Progress, defines


@dataclass(frozen=True)
class Measured:
    figures: dict[str, float]
    rows: list[tuple[list[int], dict[str, Any]]]
    """Each batch's sample indices and values, in the set's order."""


def batches_of(run: Run, name: str, dataset: Any, limit: int | None, batch_size: int | None = None) -> EvalBatches:
    batch_size = batch_size or run.config.eval.batch_size or run.loader.split.micro_batch_size
    return EvalBatches(run.task, name, dataset, batch_size, limit, run.config.seed)


def call_on(run: Run, name: str, batch: EvalBatch, method: Callable[[Any], Any]) -> Any:
    """A method of the task, on the batch on the device: without gradients, unless it takes derivatives itself."""

    def call() -> Any:
        # The key holds no step, so that two evaluations see the same noise.
        seed_generators(derive_key(run.config.seed, "eval use", name, batch.number), run.accelerator.device)
        return method(to_device(batch.batch, run.accelerator.device))

    try:
        return call()
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():
        return call()


def measure(
    run: Run,
    model: nn.Module,
    batches: EvalBatches,
    progress: Progress,
    also: Callable[[EvalBatch], None] | None = None,
) -> Measured | None:
    """Collective, at its end only. None if a signal cut it short."""
    peers, own = run.peers, []
    with closing(batches.of_process(peers.rank, peers.count, run.config.workers)) as loaded:
        for batch in loaded:
            if run.signals.received:
                break
            try:
                own.append((batch.number, batch.indices, _values(run, model, batches.name, batch, progress)))
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise out_of_memory(error, "--eval.batch-size", batches.batch_size) from error
                raise
            if also:
                also(batch)
    everyone = peers.gather((run.signals.received, own))
    if signal := max(received for received, _ in everyone):
        run.stop_signal, run.is_stopping = signal, True
        return None
    ordered = sorted((row for _, rows in everyone for row in rows), key=lambda row: row[0])
    if not ordered:
        raise UserError(f"The {batches.name} set is empty. Check the path and the filters in build_data.")
    values = [values for _, _, values in ordered]
    seed_generators(derive_key(run.config.seed, "summarize", batches.name))
    figures = _summarized(run, values) if defines(run.task, "metrics") else term_figures(run, values, progress)
    return Measured({f"{batches.name}/{key}": value for key, value in figures.items()}, [row[1:] for row in ordered])


def _values(run: Run, model: nn.Module, name: str, batch: EvalBatch, progress: Progress) -> dict[str, Any]:
    task, size = run.task, len(batch.indices)
    if defines(task, "metrics"):
        with run.accelerator.autocast():
            return per_sample("metrics", call_on(run, name, batch, partial(task.metrics, model)), size)
    counts = take_counts(task, batch.batch)
    with run.accelerator.autocast():
        terms = check_terms(
            call_on(run, name, batch, lambda moved: task.losses(model, moved, progress)), run.accelerator.device
        )
    return {term: (value.item(), counts.get(term, size)) for term, value in terms.items()}


def per_sample(method: str, values: Any, size: int) -> dict[str, Any]:
    """Tensors on the host, or lists of other things such as names."""
    if not isinstance(values, Mapping):
        raise UserError(f"{method} must return {{name: one value per sample}}, not {type(values).__name__}.")
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
            is_alike = all(item.shape == value[0].shape for item in value)
            value = torch.stack(list(value)) if is_alike else [item.cpu() for item in value]
        elif isinstance(value, list | tuple | np.ndarray) and _are_numbers(value):
            value = torch.from_numpy(np.array(value))
        shape = tuple(value.shape) if isinstance(value, Tensor) else (len(value),) if hasattr(value, "__len__") else ()
        if shape[:1] != (size,):
            raise UserError(
                f"{method} gave {name!r} the shape {shape} for {size} samples. Give one value per sample: "
                "average over every dimension but the first."
            )
        if isinstance(value, Tensor):
            value = value.to("cpu", torch.float32 if value.dtype in (torch.bfloat16, torch.half) else None, copy=True)
        checked[name] = value if isinstance(value, Tensor) else list(value)
    return checked


def _are_numbers(values: Any) -> bool:
    try:
        return np.asarray(values).dtype.kind in "biuf"
    except ValueError:  # lists of unequal lengths
        return False


def _summarized(run: Run, batches: list[dict[str, Any]]) -> dict[str, float]:
    values: dict[str, Any] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        parts = [batch[name] for batch in batches if name in batch]
        can_join = all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts)
        values[name] = torch.cat(parts) if can_join else [item for part in parts for item in part]
    return _as_numbers("summarize", run.task.summarize(values))


def model_figures(run: Run, model: nn.Module) -> dict[str, float]:
    """Collective; only the main process does the work."""
    if not defines(run.task, "model_metrics"):
        return {}
    seed_generators(derive_key(run.config.seed, "model metrics"), run.accelerator.device)
    figures = run.peers.on_main(lambda: _as_numbers("model_metrics", run.task.model_metrics(model)))
    return {f"val/{name}": value for name, value in figures.items()}


def _as_numbers(method: str, values: Mapping[str, Any]) -> dict[str, float]:
    figures = {}
    for name, value in values.items():
        try:
            figures[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{method} must give one number for {name!r}, not {value!r:.80}.") from None
    return figures


def term_figures(run: Run, batches: list[dict[str, Any]], progress: Progress) -> dict[str, float]:
    window = Window()
    for terms in batches:
        window.merge({term: (mean * count, count) for term, (mean, count) in terms.items() if count})
    means, weights = window.means(), loss_weights(run, progress)
    objective = sum(weight * mean for term, mean in means.items() if (weight := weights.get(term, 1.0)))
    return {"loss": float(objective)} | name_terms(means, weights)
