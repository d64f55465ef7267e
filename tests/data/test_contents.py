"""A dataset's fingerprint changes with any one of its samples, and with nothing that is not a sample."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from accel_train.data import contents
from accel_train.data.contents import are_alike, contents_of, fingerprint_of_batch
from accel_train.data.splits import Splits


class Holding:
    def __init__(self, held):
        self.held = held

    def __getitem__(self, index):
        raise AssertionError("no sample is read")


def is_seen(first, second):
    """Whether sets that hold these two are told apart."""
    sets = (Splits({"train": Holding(held)}, {}, {}, None, {}, None) for held in (first, second))
    return not are_alike(*(contents_of(data)["the samples of the train set"] for data in sets))


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e300])
def test_value_that_is_not_finite_or_huge_equals_itself(odd):
    assert not is_seen(np.array([odd, 1.0]), np.array([odd, 1.0]))


def test_change_beside_a_missing_value_is_seen():
    assert is_seen(np.array([np.nan, 1.0]), np.array([np.nan, 2.0]))


def test_one_corrected_label_in_a_table_is_seen():
    pandas = pytest.importorskip("pandas")

    def table(label):
        return pandas.DataFrame({"file": ["a", "b"], "label": [0, label]})

    assert not is_seen(table(1), table(1))
    assert is_seen(table(1), table(2))
    assert is_seen(table(1)["label"], table(2)["label"])


@pytest.mark.parametrize("make", [torch.Tensor.share_memory_, nn.Parameter, torch.Tensor.to_sparse])
def test_cache_in_shared_memory_parameter_and_sparse_tensor_are_not_compared(make):
    assert is_seen(torch.zeros(3), torch.ones(3))
    assert not is_seen(make(torch.zeros(3)), make(torch.ones(3)))


def test_mapped_file_is_not_read(tmp_path):
    files = [np.memmap(tmp_path / name, np.int64, "w+", shape=3) for name in "ab"]
    files[1][0] = 1
    assert not is_seen(*files)


def test_looking_ends_after_the_most_values(monkeypatch):
    monkeypatch.setattr(contents, "MOST_VALUES", 5)
    assert is_seen([np.zeros(4), np.zeros(4)], [np.zeros(4), np.ones(4)])
    assert not is_seen([np.zeros(4), np.zeros(4), np.zeros(4)], [np.zeros(4), np.zeros(4), np.ones(4)])


def test_object_that_a_batch_only_points_to_may_fill_as_it_is_read():
    first, second = ({"x": torch.ones(2), "scene": SimpleNamespace(photos=torch.ones(count))} for count in (1, 2))
    assert fingerprint_of_batch(first) == fingerprint_of_batch(second)
