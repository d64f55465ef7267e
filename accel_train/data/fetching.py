"""Read samples from a dataset, and name the one that fails."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from accel_train.base.batches import concatenate, leaves_of
from accel_train.base.errors import UserError, shortlist
from accel_train.task import Task, defines, method_of


class SampleError(Exception):
    """The dataset raised: its own exception, with the traceback, is the cause."""


def fetch(task: Task, name: str, dataset: Any, indices: list[Any]) -> Any:
    """A list of samples or, from a `__getitems__` that returns anything else, a finished batch."""
    try:
        return _read(task, dataset, indices)
    except Exception as error:
        culprits = next(([index] for index in indices if _fails(task, dataset, index)), indices)
        which = f"Sample {culprits[0]}" if len(culprits) == 1 else f"One of the samples {shortlist(culprits, 64)}"
        if isinstance(error, UserError):
            raise UserError(f"{which} of the {name} set cannot be read: {error}") from error
        raise SampleError(f"{which} of the {name} set cannot be read: {type(error).__name__}: {error}") from error


def _read(task: Task, dataset: Any, indices: list[Any]) -> Any:
    if type(dataset) is Subset:
        return _read(task, dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if type(dataset) is TensorDataset and not defines(task, "collate_samples") and type(indices[0]) is int:
        rows = torch.from_numpy(np.array(indices, np.int64))  # in a third of the time of torch.tensor
        return tuple(
            tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device)) for tensor in dataset.tensors
        )
    if hasattr(dataset, "__getitems__"):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def _fails(task: Task, dataset: Any, index: int) -> bool:
    try:
        _read(task, dataset, [index])
    except Exception:
        return True
    return False


def may_drop_samples(dataset: Any) -> bool:
    """Whether it reads whole batches in a way of its own, which may pass over a sample that cannot be read."""
    if type(dataset) is Subset:
        return may_drop_samples(dataset.dataset)
    return hasattr(dataset, "__getitems__") and not type(dataset).__module__.startswith("datasets.")


def shortfall(pieces: list[Any], asked: int) -> int | None:
    """How many samples the results of `fetch` hold, if that is clearly fewer than were asked for."""
    if all(isinstance(piece, list) for piece in pieces):
        given = sum(map(len, pieces))
        return given if given < asked else None
    # A finished batch may have any form, so only one in which no dimension can be the samples' counts as short.
    shapes = [leaf.shape for leaf in leaves_of(pieces[0]) if getattr(leaf, "ndim", 0)] if len(pieces) == 1 else []
    is_short = len({shape[0] for shape in shapes}) == 1 and shapes[0][0] < asked
    return shapes[0][0] if is_short and not all(asked in shape for shape in shapes) else None


def make_batch(task: Task, pieces: list[Any]) -> Any:
    """One batch from the results of `fetch`."""
    if len(pieces) == 1:
        return method_of(task, "collate_samples")(pieces[0]) if isinstance(pieces[0], list) else pieces[0]
    if all(isinstance(piece, list) for piece in pieces):
        return method_of(task, "collate_samples")([sample for piece in pieces for sample in piece])
    return concatenate(
        [method_of(task, "collate_samples")(piece) if isinstance(piece, list) else piece for piece in pieces]
    )
