"""Check what `build_data` gave, and name each set."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from accel_train.base.batches import map_leaves
from accel_train.base.errors import UserError
from accel_train.config.conversion import to_plain
from accel_train.config.privacy import without_known_credentials
from accel_train.task import Data, Task, defines


@dataclass(frozen=True)
class Splits:
    """Evaluation sets go by the prefix of their metrics: `val`, or `val/NAME`."""

    train: dict[str, Any]
    val: dict[str, Any]
    test: dict[str, Any]
    sample_weights: Any
    info: dict[str, Any]
    batch_sampler: Any
    predict: Any = None
    splits_itself: bool = False

    def to_predict(self, task: Task) -> dict[str, Any]:
        """Checked only now, since training does not need it."""
        if isinstance(self.predict, Mapping):
            raise UserError("Data.predict takes one dataset, not a dict. Join several in a ConcatDataset.")
        return _named_sets(task, "predict", self.predict)

    def lengths(self) -> dict[str, int | None]:
        train = {name if name == "train" else f"train/{name}": dataset for name, dataset in self.train.items()}
        return {name: length_of(dataset) for name, dataset in (train | self.val | self.test).items()}


def is_stream(dataset: Any) -> bool:
    can_be_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return isinstance(dataset, IterableDataset) or is_hugging_face_stream(dataset) or not can_be_indexed


def is_hugging_face_stream(dataset: Any) -> bool:
    return _is_hugging_face(dataset) and not hasattr(dataset, "__len__")


def _is_hugging_face(dataset: Any) -> bool:
    return type(dataset).__module__.startswith("datasets.")


def redrawn_in(dataset: Any) -> list[Any]:
    """The dataset if it has `set_epoch`, else those that have one inside wrappers like Subset and ConcatDataset."""
    if hasattr(dataset, "set_epoch"):
        return [dataset]
    inside = getattr(dataset, "__dict__", {})
    several = inside.get("datasets")
    several = several.values() if isinstance(several, dict) else several if isinstance(several, list | tuple) else ()
    found = [own for inner in (inside.get("dataset"), *several) if inner is not None for own in redrawn_in(inner)]
    return list({id(own): own for own in found}.values())


def length_of(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def check_splits(task: Task, data: Any, credentials: list[str]) -> Splits:
    if not isinstance(data, Data):
        raise UserError(f"build_data must return accel_train.Data(train=...), not {type(data).__name__}.")
    train, val, test = (_named_sets(task, split, getattr(data, split)) for split in ("train", "val", "test"))
    if not train:
        raise UserError("build_data gave no training set. Return accel_train.Data(train=a_dataset).")
    train = {name.removeprefix("train/"): dataset for name, dataset in train.items()}
    # Through JSON, so that the model sees the same values now as when it is rebuilt from a file.
    info = json.loads(json.dumps(to_plain(data.info)))
    info = map_leaves(
        lambda leaf: without_known_credentials(leaf, credentials) if isinstance(leaf, str) else leaf, info
    )
    sets = [*train.values(), *val.values(), *test.values(), *([] if data.predict is None else [data.predict])]
    if data.splits_itself and not any(map(is_stream, sets)):
        raise UserError("Data.splits_itself is for streams, and build_data gave none. Leave it out.")
    return Splits(train, val, test, data.sample_weights, info, data.batch_sampler, data.predict, data.splits_itself)


def _named_sets(task: Task, split: str, given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    sets = (
        {f"{split}/{name}": dataset for name, dataset in given.items()}
        if isinstance(given, Mapping)
        else {split: given}
    )
    for name, dataset in sets.items():
        if isinstance(dataset, DataLoader):
            raise UserError(
                f"The {name} set is a DataLoader. Give its dataset instead, and a batch sampler as "
                "Data(batch_sampler=...): the loop does the loading."
            )
        can_be_read = hasattr(dataset, "__iter__") if is_stream(dataset) else hasattr(dataset, "__len__")
        if not can_be_read or hasattr(dataset, "__next__") or isinstance(dataset, str):
            raise UserError(
                f"The {name} set is a {type(dataset).__name__}. Give an object with __len__ and __getitem__, "
                "or an IterableDataset that can be read again and again."
            )
        if length_of(dataset) == 0:
            leave_out = "" if split == "train" else ", or leave this set out"
            raise UserError(f"The {name} set is empty. Check the path and the filters in build_data{leave_out}.")
        if _is_hugging_face(dataset) and not defines(task, "collate_samples") and not _has_format(dataset):
            sets[name] = dataset.with_format("torch")  # else its rows hold Python lists, which do not stack
    return sets


def _has_format(dataset: Any) -> bool:
    return bool(dataset._formatting if is_hugging_face_stream(dataset) else dataset.format["type"])  # noqa: SLF001 (a stream has no public one)
