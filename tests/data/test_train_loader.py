import itertools
from collections import Counter, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import Job, assert_close, assert_same_run, curve, fit, results, train
from torch import nn
from torch.utils.data import TensorDataset

from accel_train import Data, Task, UserError
from accel_train.base.batches import collate, concatenate, to_device
from accel_train.config.arithmetic import split_batch
from accel_train.config.schema import DataConfig
from accel_train.data.permutation import BLOCK, permute, permuted_range
from accel_train.data.sampling import Sampler

keys = st.integers(0, 2**63 - 1)


def stream(sampler, position, count):
    return [(draw.source.name, index) for draw in sampler.draws(position, count) for index in draw.indices]


def sampler_of(sets, weights=None, key=0, **config):
    return Sampler({name: range(length) for name, length in sets.items()}, weights, DataConfig(**config), 0, key)


@given(st.one_of(st.integers(1, 300), st.integers(BLOCK - 2, 5 * BLOCK)), keys)
def test_order_is_a_permutation_for_any_length(length, key):
    assert np.array_equal(np.sort(permuted_range(0, length, length, key)), np.arange(length))


@given(st.integers(10**6, 10**12), keys)
def test_huge_order_has_no_repeats_and_needs_no_table(length, key):
    indices = permute(np.arange(length - 2000, length), length, key)
    assert len(set(indices.tolist())) == 2000
    assert indices.min() >= 0
    assert indices.max() < length


@given(st.sampled_from([2000, BLOCK + 1, 2**16, 70_001]), keys)
def test_order_has_no_visible_structure(length, key):
    first, second = (permuted_range(0, length, length, k) for k in (key, key ^ 1))
    pairs = [(first, np.arange(length)), (first[1:], first[:-1]), (first, second), (first % 2, np.arange(length) % 2)]
    assert all(abs(np.corrcoef(*pair)[0, 1]) < 5 / length**0.5 for pair in pairs)
    cells = np.histogram2d(first[1:], first[:-1], bins=8)[0]
    assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 130  # chi-squared, about 49 on average
    assert len(set((np.diff(first) % length).tolist())) > 0.55 * length  # 63% for a true shuffle; 1 for a stride


def test_every_order_of_a_tiny_set_is_equally_likely():
    sampler = sampler_of({"train": 4})
    orders = Counter(tuple(stream(sampler, 4 * epoch, 4)) for epoch in range(4800))
    assert len(orders) == 24
    assert min(orders.values()) > 140
    assert max(orders.values()) < 260


@given(st.integers(1, 50), st.integers(1, 4), st.integers(1, 4), st.integers(1, 7), st.integers(0, 10**6))
def test_any_split_reads_the_same_global_batch(length, processes, accumulation, micro, step):
    batch, sampler = processes * accumulation * micro, sampler_of({"train": length})
    split = split_batch(batch, micro, processes)
    numbers = [number for rank in range(processes) for number in split.micro_batches_of(rank)]
    parts = [stream(sampler, split.first_position(step, number), micro) for number in numbers]
    assert list(itertools.chain(*parts)) == stream(sampler, step * batch, batch)
    assert sorted(index for _, index in stream(sampler, step * length, length)) == list(range(length))


@given(st.integers(1, 200), st.none() | st.integers(1, 40), st.integers(1, 8))
def test_batch_is_split_exactly_or_refused_with_sizes_that_work(batch, micro, processes):
    try:
        split = split_batch(batch, micro, processes)
    except UserError as error:
        assert batch % (processes * (micro or 1))
        batches, _, micros = str(error).split("Use --batch-size ")[1].rstrip(".").partition(", or --micro-batch-size ")
        assert all(split_batch(int(size), micro, processes) for size in batches.split(" or "))
        assert all(split_batch(batch, int(size), processes) for size in micros.split(" or ") if size)
    else:
        assert split.accumulation * split.micro_batch_size * processes == batch


def test_mixture_follows_its_weights_and_goes_through_each_set():
    sampler = sampler_of({"small": 10, "large": 90, "off": 7}, weights=None, key=1)
    assert len(set(stream(sampler, 0, 107))) == 107
    sampler = Sampler(
        {"small": range(10), "large": range(90), "off": range(7)},
        None,
        DataConfig(weights={"small": 3, "off": 0}),
        0,
        1,
    )
    drawn = Counter(stream(sampler, 0, 1800))
    assert {drawn["small", n] for n in range(10)} == {135}
    assert {drawn["large", n] for n in range(90)} == {5}


def test_sample_weights_balance_classes():
    labels = np.array([0] * 90 + [1] * 10)
    sampler = sampler_of({"train": 100}, weights=1 / np.bincount(labels)[labels])
    drawn = [index for _, index in stream(sampler, 0, 5000)]
    assert labels[drawn].mean() == pytest.approx(0.5, abs=0.01)
    assert len(set(drawn)) == 100


def test_subset_is_fixed_and_spread_over_the_set():
    chosen = [{index for _, index in stream(sampler_of({"train": 1000}, key=key, subset=20), 0, 200)} for key in (1, 2)]
    assert chosen[0] == chosen[1]
    assert len(chosen[0]) == 20
    assert max(chosen[0]) > 500


@dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str
    extra: dict


def test_nested_samples_collate_join_and_move():
    Pair = namedtuple("Pair", "array number")
    samples = [Sample(torch.full((2,), n), f"s{n}", {"pair": Pair(np.ones(3) * n, n), "none": None}) for n in range(3)]
    for batch in (collate(samples), concatenate([collate(samples[:1]), collate(samples[1:])])):
        assert batch.x.tolist() == [[0, 0], [1, 1], [2, 2]]
        assert batch.name == ["s0", "s1", "s2"]
        assert batch.extra["pair"].array.shape == (3, 3)
        assert batch.extra["pair"].number.tolist() == [0, 1, 2]
        moved = to_device(batch, torch.device("meta"))
        assert moved.x.is_meta
        assert moved.extra["pair"].array.is_meta
        assert moved.name == batch.name


def test_samples_of_different_shapes_are_named():
    with pytest.raises(UserError, match=r"sample\['x'\] has the shapes \(1,\) and \(2,\).*collate_samples"):
        collate([{"x": torch.ones(1)}, {"x": torch.ones(2)}])


@dataclass
class Recorder(Task):
    """Trains a scalar on any data, and keeps the batches that it saw."""

    def __init__(self, data):
        self._data, self.seen = data, []

    def build_data(self):
        return self._data

    def build_model(self):
        return nn.Linear(1, 1)

    def losses(self, model, batch, progress):
        x = batch["x"] if isinstance(batch, dict) else batch[0] if isinstance(batch, tuple) else batch
        if model.training:
            self.seen.append(x)
        return {"loss": model(x.float().reshape(-1, 1)).square().mean()}


class Redrawn:
    def __init__(self):
        self.values = torch.zeros(5)

    def __len__(self):
        return 5

    def set_epoch(self, epoch):
        self.values.copy_(epoch + torch.rand(5))

    def __getitem__(self, index):
        return self.values[index]


def test_data_is_redrawn_every_few_epochs_also_within_a_batch(out, other):
    task, settings = Recorder(Data(Redrawn())), {"steps": 10, "batch_size": 3, "data": {"redraw_every": 2}}
    fit(task, out, **settings)
    values = torch.cat(task.seen)
    assert values.floor().tolist() == [0] * 10 + [2] * 10 + [4] * 10
    assert len(values.unique()) == 15
    fit(Recorder(Data(Redrawn())), other, stop_at=5, workers=2, **settings)
    assert_same_run(fit(Recorder(Data(Redrawn())), other, **settings), out)


def test_batches_fetched_at_once_may_change_shape(out):
    class Clips:
        def __len__(self):
            return 7

        def __getitems__(self, indices):
            return {"x": torch.ones(len(indices), int(torch.randint(1, 9, ())))}

    task = Recorder(Data({"a": Clips(), "b": Clips()}))
    fit(task, out, steps=12, batch_size=4)
    assert {len(x) for x in task.seen} == {4}
    assert len({x.shape[1] for x in task.seen}) > 3


def test_large_sums_in_a_dataset_round_alike_with_and_without_workers(out, other):
    class Sums:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(300_001).sum() / 1e5

    torch.set_num_threads(2)
    try:
        tasks = [Recorder(Data(Sums())) for _ in range(2)]
        fit(tasks[0], out, steps=8, batch_size=4), fit(tasks[1], other, steps=8, batch_size=4, workers=1)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert torch.equal(torch.cat(tasks[0].seen), torch.cat(tasks[1].seen))


def test_tensor_dataset_and_its_random_split(out):
    task = Recorder(Data(*torch.utils.data.random_split(TensorDataset(torch.arange(10), torch.ones(10)), [8, 2])))
    fit(task, out, epochs=1, batch_size=4)
    assert sorted(torch.cat(task.seen).tolist()) == sorted(task._data.train.indices)
    assert set(results(out)) >= {"train/loss", "val/loss"}
    assert "train/loss_term" not in results(out)


@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets(out, streaming):
    table = pytest.importorskip("datasets").Dataset.from_dict({"x": [[n, n] for n in range(16)]})
    data = table.to_iterable_dataset(num_shards=4) if streaming else table
    task = Recorder(Data(data, data))
    fit(task, out, steps=4, batch_size=4, workers=2)
    assert sorted(torch.cat(task.seen).tolist()) == [[n, n] for n in range(16)]


def test_stream_that_splits_itself_over_workers_loses_no_sample(out):
    class Textbook(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return iter(range(10) if worker is None else range(worker.id, 10, worker.num_workers))

    task = Recorder(Data(Textbook()))
    fit(task, out, steps=5, batch_size=4, workers=2)
    assert torch.cat(task.seen).tolist() == list(range(10)) * 2
    with pytest.raises(UserError, match="no __len__"):
        fit(task, out / "epochs", epochs=1)


STREAMED = "--steps 20 --batch-size 12 --micro-batch-size 3 --task.noise 0.1 --task.train-size 47 --eval.batch-size 5"


def test_stream_gives_one_result_on_any_processes_and_workers_and_across_a_stop(out, other):
    Job("Streamed", out, f"{STREAMED} --workers 2", processes=2, env={"FAULT": "step 8 SIGTERM"}).fail()
    train("Streamed", out, STREAMED)
    assert_close(out, train("Streamed", other, STREAMED))
    assert curve(out, "val/index") == {20: 18}


def test_stream_with_uneven_shards_resumes_exactly_and_never_hangs(out, other):
    flags = f"{STREAMED} --task.sharded --workers 2"
    train("Streamed", out, flags, stop_at=7)
    assert_same_run(train("Streamed", out, flags), train("Streamed", other, flags))
    assert "split differently" in Job("Streamed", out, f"{flags} --steps 40", processes=2).fail().output
    Job("Streamed", out, f"{flags} --steps 40 --accept-changes", processes=2).succeed()
    assert results(out)["val/index"] == 18
