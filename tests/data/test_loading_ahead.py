"""On a device, the next step is loaded while this one runs. Nothing but the time may show that."""

import pytest
from tasks import Points, task_with

import accel_train
from accel_train.data.fetching import SampleError
from accel_train.data.train_loader import TrainLoader


@pytest.fixture(autouse=True)
def as_on_a_device(monkeypatch):
    start = TrainLoader.start

    def start_and_load_ahead(loader, *arguments):
        start(loader, *arguments)
        loader._may_load_ahead = True

    monkeypatch.setattr(TrainLoader, "start", start_and_load_ahead)


class Watched(Points):
    epoch = reads = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def steps_on(data, out):
    task = task_with(build_data=lambda _: data)
    return accel_train.run(task, accel_train.configure(task, out=out, steps=8, batch_size=2))


def test_next_epoch_is_not_set_before_its_first_step(out):
    dataset = Watched(8, 0)
    epochs, reads = zip(
        *[(dataset.epoch, dataset.reads) for _ in steps_on(accel_train.Data(dataset), out)], strict=True
    )
    assert epochs == (0, 0, 0, 0, 1, 1, 1, 1)
    assert reads[0] == 4


def test_sample_that_cannot_be_read_costs_no_earlier_step(out):
    done = []
    with pytest.raises(SampleError, match="Sample 99 of the train set"):
        for step in steps_on(accel_train.Data(Points(8, 0), batch_sampler=[[0, 1], [2, 3], [99]]), out):
            done.append(step.step)
    assert done == [1, 2]
