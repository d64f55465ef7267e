"""What the task's `predict_outputs` gives for each sample of a set: in memory, and as files."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from accel_train.base.errors import Interrupted, UserError
from accel_train.base.files import strict_json
from accel_train.config.conversion import to_plain
from accel_train.context import Run
from accel_train.data.splits import length_of
from accel_train.evaluation.inference import call_on, independently, inference
from accel_train.evaluation.measuring import batches_of, own_batches
from accel_train.evaluation.sample_values import are_numbers, join_batches, per_sample
from accel_train.storage.weights import write_tensors
from accel_train.task import defines

VALUES, TENSORS = "values.jsonl", "tensors.safetensors"


def outputs_of(run: Run, model: nn.Module, dataset: Any) -> dict[str, Any]:
    """Collective. Every process gets all, on the host and in the set's order."""
    if not defines(run.task, "predict_outputs"):
        raise UserError("To predict, the task needs a method predict_outputs(self, model, batch). Add it.")
    peers, batches, own = run.peers, batches_of(run, "predict", dataset, limit=None), {}
    is_shown = peers.is_main and run.config.log.level != "warning"
    with (
        inference(run, model),
        closing(own_batches(run, batches, peers.rank, peers.count)) as loaded,
        independently(run),
        run.turns.watchdog.evaluating("predict") as next_batch,
        tqdm(desc="predicting", total=length_of(dataset), unit=" samples", disable=not is_shown) as bar,
    ):
        for batch in loaded:
            if run.signals.received:
                break
            if batch.size < len(batch.indices):
                raise UserError("__getitems__ passes over some samples to predict, so outputs would lose their places.")
            given = call_on(run, "predict", batch, partial(run.task.predict_outputs, model))
            own[batch.number] = per_sample("predict_outputs", given, batch.size)
            bar.update(min(batch.size * peers.count, (bar.total or 2**62) - bar.n))
            next_batch()
        bar.update((bar.total or bar.n) - bar.n)
    signals, parts = zip(*peers.gather((run.signals.received, own)), strict=True)
    if any(signals):
        raise Interrupted(max(signals))
    by_number = {number: values for part in parts for number, values in part.items()}
    ordered = [by_number[number] for number in sorted(by_number)]
    if not ordered:
        raise UserError("The set to predict is empty. Check its path and its filters.")
    if other := next((values for values in ordered if values.keys() != ordered[0].keys()), None):
        raise UserError(f"predict_outputs gave {list(ordered[0])} for one batch, and {list(other)} for another.")
    return join_batches(ordered)


def write_outputs(outputs: dict[str, Any], folder: Path) -> None:
    """Numbers and texts go into a table with a row per sample, and tensors into one file."""
    columns, tensors = {}, {}
    for name, values in outputs.items():
        if isinstance(values, Tensor) and values.ndim > 1:
            tensors[name] = values.contiguous()
        elif not isinstance(values, Tensor) and all(map(_is_array, values)):
            tensors |= _ragged(name, [torch.tensor(np.asarray(value)) for value in values])
        elif any(isinstance(value, bytes) for value in values):
            raise UserError(f"predict_outputs gave {name!r} as bytes. Decode them, or give a tensor of uint8.")
        else:
            columns["index_output" if name == "index" else name] = to_plain(values)
    with (folder / VALUES).open("w") as file:
        for index in range(len(next(iter(outputs.values()), ()))):
            row = {"index": index} | {name: column[index] for name, column in columns.items()}
            file.write(json.dumps(strict_json(row)) + "\n")
    if tensors:
        write_tensors(tensors, folder / TENSORS)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | list | tuple) and are_numbers(value)


def _ragged(name: str, values: list[Tensor]) -> dict[str, Tensor]:
    # An empty one, like torch.tensor([]) for a picture without boxes, takes the others' type and columns.
    model = next((value for value in values if value.numel()), values[0])
    values = [value if value.numel() or value.ndim > 1 else model.new_empty(0, *model.shape[1:]) for value in values]
    if len({value.ndim for value in values}) > 1:
        raise UserError(f"predict_outputs gave {name!r} other numbers of dimensions for different samples.")
    extra = {}
    if len({value.shape[1:] for value in values}) > 1 or values[0].ndim == 0:
        extra = {f"{name}.shapes": torch.tensor([value.shape for value in values], dtype=torch.int64)}
        values = [value.reshape(-1) for value in values]
    offsets = torch.tensor([0, *map(len, values)]).cumsum(0)
    return {name: torch.cat(values), f"{name}.offsets": offsets} | extra
