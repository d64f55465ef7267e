"""A batch keeps the classes of its samples wherever they can be rebuilt, and its values in any case."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch

from accel_train.base.batches import collate, pinned, to_device


class ByAttribute(dict):
    __getattr__ = dict.__getitem__


class ReadOnly(Mapping):
    def __init__(self, *, x):
        self.x = x

    def __getitem__(self, key):
        return vars(self)[key]

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return 1


class Frames(list):
    pass


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


@pytest.mark.parametrize(
    ("make", "key", "kind"),
    [
        (lambda x: ByAttribute(x=x), "x", ByAttribute),
        (lambda x: ReadOnly(x=x), "x", dict),
        (lambda x: Frames([x]), 0, Frames),
        (lambda x: Pair(0, x), 1, tuple),
    ],
)
def test_container_keeps_its_class_or_becomes_the_plain_one(make, key, kind):
    samples = [make(3), make(5)]
    batch = collate(samples)
    assert type(batch) is kind
    assert batch[key].tolist() == [3, 5]
    assert [sample[key] for sample in samples] == [3, 5]


def test_array_of_numbers_reaches_the_device_as_a_tensor_and_one_of_names_stays():
    numbers, names = np.arange(3)[::-1], np.array(["a", "b"])
    moved = to_device([numbers, names], torch.device("cpu"))
    assert torch.equal(moved[0], torch.tensor([2, 1, 0]))
    assert moved[1] is names


@pytest.mark.parametrize("tensor", [torch.eye(2).to_sparse(), torch.empty(2, device="meta")], ids=["sparse", "meta"])
def test_tensor_that_cannot_be_pinned_stays_as_it_is(tensor):
    assert pinned({"x": tensor})["x"] is tensor
