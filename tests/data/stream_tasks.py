"""Tasks on streams of numbered samples. They write down each number that they train on or score."""

import itertools
import os
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

import accel_train

COUNT = 48


def write_down(kind, numbers):
    if folder := os.environ.get("SEEN"):
        with Path(folder, f"{kind}-{os.getpid()}").open("a") as file:
            file.write("".join(f"{number}\n" for number in numbers))


def written_down(folder, kind):
    return sorted(int(line) for path in Path(folder).glob(f"{kind}-*") for line in path.read_text().split())


def sample(number):
    return {"number": number, "x": torch.tensor([number / COUNT, 1.0])}


class ByProcess(IterableDataset):
    def __init__(self, count):
        self.count = count

    def numbers(self):
        return range(int(os.environ.get("RANK", 0)), self.count, int(os.environ.get("WORLD_SIZE", 1)))

    def __iter__(self):
        return map(sample, self.numbers())


class ByProcessAndWorker(ByProcess):
    def numbers(self):
        worker = get_worker_info()
        return super().numbers()[worker.id :: worker.num_workers] if worker else super().numbers()


class OwnShuffle(ByProcess):
    def numbers(self):
        return random.Random(os.getpid()).sample(range(self.count), self.count)


class Unsplit(ByProcess):
    def numbers(self):
        return range(self.count)


class OneShard(ByProcess):
    def numbers(self):
        return range(0 if get_worker_info().id else self.count)


class Augmented(ByProcess):
    """The same samples for every reader, with noise that is not."""

    def __iter__(self):
        noise = random.Random(os.getpid())
        return ({"number": number, "x": torch.tensor([noise.random(), 1.0])} for number in range(self.count))


class Placed(ByProcess):
    """Its state is all that it needs."""

    position = start = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]

    def numbers(self):
        self.position, self.start = self.start, 0
        while self.position < self.count:
            write_down("read", [self.position])
            self.position += 1
            yield self.position - 1


class Buffered(Placed):
    """Its state leaves out the shuffle buffer, as that of Hugging Face's does."""

    def numbers(self):
        source = super().numbers()
        buffer = list(itertools.islice(source, 10))
        for number in source:
            yield buffer.pop(random.randrange(len(buffer)))
            buffer.append(number)
        yield from buffer


@dataclass
class Numbers(accel_train.Task):
    stream: str = "ByProcessAndWorker"
    splits_itself: bool = False

    def default_settings(self):
        return {"batch_size": 4, "eval": {"batch_size": 2}}

    def build_data(self):
        stream = globals()[self.stream]
        held_out = stream(11) if self.splits_itself else [sample(number) for number in range(3)]
        return accel_train.Data(stream(COUNT), held_out, splits_itself=self.splits_itself)

    def build_model(self):
        return nn.Linear(2, 1)

    def losses(self, model, batch, progress):
        write_down("trained", batch["number"].tolist())
        return {"mse": (model(batch["x"])[:, 0] - batch["x"][:, 0].sin()).square().mean()}

    def metrics(self, model, batch):
        write_down("scored", batch["number"].tolist())
        return {"number": batch["number"].double()}
