"""Batch samplers, and batches of the user's own classes."""

import itertools
from collections import OrderedDict, UserDict, defaultdict
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from launching import Job, assert_close, assert_same_run, checkpoints, curve, fit, results, train, weights
from tasks import Net, Points, Regression, Sampled, Stream, make_points, task_with
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, random_split

from accel_train import Data, UserError
from accel_train.base.batches import cloned, collate, some_samples, to_device

FLAGS = "--steps 12 --micro-batches 4 --task.dropout 0.2 --task.noise 0.1 --log.every 3 --eval.every-epochs 2"


def sampling(sampler, **methods):
    return task_with(build_data=lambda _: Data(Points(100, 0), Points(5, 1), batch_sampler=sampler), **methods)


def watched(seen):
    return {"augment_batch": lambda _, batch, progress: seen.append((progress, batch["index"].tolist())) or batch}


def test_each_micro_batch_is_weighed_by_its_samples(out):
    lists = [[0], list(range(1, 30)), [30, 31, 32], list(range(33, 100)), [7, 7]]
    fit(sampling(lists), out, steps=5, micro_batches=2, optim={"name": "sgd", "lr": 0.1}, log={"every": 1})
    torch.manual_seed(0)
    model, (x, y, _), endless, losses = Net(), make_points(100, 0), itertools.cycle(lists), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        indices = next(endless) + next(endless)
        optimizer.zero_grad()
        (loss := (model(x[indices]) - y[indices]).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert_close(out, model.state_dict())
    for key in ("train/loss", "train/mse"):
        assert list(curve(out, key).values()) == pytest.approx(losses, rel=1e-5)


def test_killed_run_ends_on_the_same_weights_with_any_workers_and_processes(out, other, tmp_path):
    flags, whole = f"{FLAGS} --checkpoint.every 5 --media.train-every 4", tmp_path / "whole"
    Job("Sampled", out, f"{flags} --workers 2", env={"FAULT": "step 9 SIGKILL"}).fail()
    assert_same_run(train("Sampled", out, f"{flags} --workers 1"), train("Sampled", whole, flags))
    train("Sampled", other, flags, stop_at=4)
    Job("Sampled", other, f"{flags.replace('--micro-batches 4', '')} --workers 2", processes=2).succeed()
    assert_close(other, whole)
    assert results(other) == pytest.approx(results(whole), rel=1e-4)


def test_epochs_of_unequal_lengths_count_as_epochs(out):
    seen = []
    fit(task_with(Sampled, **watched(seen)), out, epochs=4, eval={"every_epochs": 1}, checkpoint={"every_epochs": 2})
    epochs = [[indices for _, indices in own] for _, own in itertools.groupby(seen, lambda pair: pair[0].epoch)]
    assert [sorted(itertools.chain(*lists)) for lists in epochs] == [list(range(100))] * 4
    ends = list(itertools.accumulate(map(len, epochs)))
    assert len(set(map(len, epochs))) > 1
    assert list(curve(out, "val/mse")) == ends
    assert checkpoints(out) == ends[1::2]


def test_sampler_is_listed_once_per_epoch_after_set_epoch(out):
    calls = []

    class Watched:
        def set_epoch(self, epoch):
            calls.append(epoch)

        def __iter__(self):
            calls.append("listed")
            return iter([torch.tensor([0, 1]), (2, 3)])

    fit(sampling(Watched()), out, epochs=3)
    assert calls == [0, "listed", 1, "listed", 2, "listed"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomSampler(range(100)),
        lambda: RandomSampler(range(100), generator=torch.Generator().manual_seed(0)),
        lambda: DistributedSampler(range(100), num_replicas=1, rank=0),
    ],
    ids=["global generator", "private generator", "set_epoch"],
)
def test_torchs_samplers_reshuffle_and_resume(out, other, make):
    seen = []
    fit(sampling(BatchSampler(make(), 40, drop_last=False)), out, steps=10, stop_at=7)
    fit(sampling(BatchSampler(make(), 40, drop_last=False)), out, steps=10)
    assert_same_run(out, fit(sampling(BatchSampler(make(), 40, drop_last=False), **watched(seen)), other, steps=10))
    assert [len(indices) for _, indices in seen[:4]] == [40, 40, 20, 40]
    assert seen[0][1] != seen[3][1]


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"batch_sampler": iter([[0]])}, {}, "iterated again"),
        ({"batch_sampler": range(4)}, {}, "BatchSampler"),
        ({"batch_sampler": []}, {}, "no batch"),
        ({"batch_sampler": [[0], []]}, {}, "an empty batch"),
        ({"batch_sampler": [[0]], "sample_weights": [1] * 9}, {}, "Data.sample_weights"),
        ({"batch_sampler": [[0]], "train": Stream(range(9))}, {}, "a stream"),
        ({"batch_sampler": [[0]]}, {"data.subset": 3}, "--data.subset"),
        ({}, {"micro_batches": 5}, "--batch-size 32 = --micro-batches 5"),
    ],
)
def test_what_cannot_work_is_refused(out, data, settings, message):
    with pytest.raises(UserError, match=message):
        fit(task_with(build_data=lambda _: Data(**{"train": Points(9, 0)} | data)), out, steps=1, **settings)


def test_endless_sampler_is_refused(out, monkeypatch):
    monkeypatch.setattr("accel_train.data.batch_lists.MAX_LISTS_PER_EPOCH", 100)
    with pytest.raises(UserError, match="If it is endless"):
        fit(sampling(type("Endless", (), {"__iter__": lambda _: itertools.repeat([0])})()), out, steps=1)


def test_other_number_of_micro_batches_is_another_run(out, capsys):
    train("Sampled", out, f"{FLAGS} --batch-size 8", stop_at=2)
    assert "--batch-size sizes evaluation's batches only" in capsys.readouterr().err
    with pytest.raises(UserError, match="--micro-batches: 4 -> 2"):
        train("Sampled", out, f"{FLAGS} --batch-size 8 --micro-batches 2")
    assert "4 micro-batches = 3 processes" in Job("Sampled", out, f"{FLAGS} --batch-size 8", processes=3).fail().output


SPLITS_ITSELF = """
from dataclasses import dataclass
from torch.utils.data import BatchSampler, DistributedSampler
import accel_train, tasks

@dataclass
class Splits(tasks.Regression):
    def build_data(self):
        points = tasks.Points(100, 0)
        return accel_train.Data(points, batch_sampler=BatchSampler(DistributedSampler(points), 8, False))
"""


def test_sampler_that_splits_itself_by_rank_is_refused(out, tmp_path):
    (tmp_path / "splits.py").write_text(SPLITS_ITSELF)
    assert "num_replicas=1" in Job(f"{tmp_path}/splits.py", out, processes=2).fail().output


@pytest.mark.parametrize(
    "form", [lambda x, y: [{"x": a, "y": b} for a, b in zip(x, y, strict=True)], lambda x, y: {"x": x, "y": y}]
)
def test_validation_weighs_a_short_batch_by_its_samples(out, form):
    class Cut(Points):
        def __getitems__(self, indices):
            kept = [index for index in indices if index < 37]
            return form(self.x[kept], self.y[kept])

    fit(task_with(build_data=lambda _: Data(Cut(37, 0), Cut(64, 1))), out, steps=4)
    (model := Net()).load_state_dict(weights(out))
    x, y, _ = make_points(64, 1)
    assert results(out)["val/mse"] == pytest.approx((model(x) - y)[:37].square().mean().item())


class Encoding(UserDict):
    def to(self, device):
        return Encoding({key: value.to(device) for key, value in self.items()})


class Attributes(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.__dict__ = self


class Pair(tuple):
    pass


@pytest.mark.parametrize(
    "kind", [Encoding, Attributes, OwnDict, OrderedDict, MappingProxyType, lambda items: defaultdict(list, items)]
)
def test_batch_keeps_its_class_and_leaves_the_samples_alone(kind):
    samples = [kind({"ids": torch.full((2,), n), "pair": torch.zeros(1)}) for n in range(3)]
    batch = collate(samples)
    for made, rows in (
        (batch, 3),
        (cloned(batch), 3),
        (to_device(batch, torch.device("cpu")), 3),
        (some_samples(batch, slice(2), 3), 2),
    ):
        assert type(made) is type(samples[0])
        assert made["ids"].shape == (rows, 2)
        assert kind not in (Attributes, OwnDict) or made.ids is made["ids"]
    assert samples[0]["ids"].shape == (2,)
    assert batch["ids"].shape == (3, 2)
    assert type(cloned(Pair([torch.ones(1), 2]))) is Pair


@dataclass
class Split(Regression):
    def build_data(self):
        train, val = random_split(Points(100, 0), [70, 30])
        self.held_out = sorted(val.indices)
        return Data(train, val)


def test_data_seed_keeps_the_split_for_every_seed(tmp_path):
    first, second, third = Split(), Split(), Split()
    fit(first, tmp_path / "first", steps=1, seed=3)
    fit(second, tmp_path / "second", steps=1, seed=4, data={"seed": 3})
    fit(third, tmp_path / "third", steps=1, seed=4)
    assert first.held_out == second.held_out != third.held_out


def test_long_listing_is_announced_and_epochs_that_were_dropped_are_listed_again(out, monkeypatch, capsys):
    monkeypatch.setattr("accel_train.data.batch_lists.MAX_KEPT_INDICES", 1)
    listed, seen = [], []

    class OnePerEpoch:
        def set_epoch(self, epoch):
            listed.append(epoch)

        def __iter__(self):
            return iter([[listed[-1]]])

    fit(sampling(OnePerEpoch(), **watched(seen)), out, epochs=8)
    assert "Listing 8 epochs of the batch sampler" in capsys.readouterr().out
    assert listed.count(3) > 1
    assert [indices for _, indices in seen] == [[epoch] for epoch in range(8)]
