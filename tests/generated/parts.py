"""Datasets, layers and optimizers as research code writes them, for the habits to use."""

import os
import random

import numpy as np
import torch
from torch import nn

WIDTH = 6


class Points:
    def __init__(self, count, seed):
        self.count, self.seed = count, seed
        self.draw(torch.Generator().manual_seed(seed))

    def draw(self, generator):
        self.x = torch.randn(self.count, 4, generator=generator)
        self.y = torch.stack([self.x[:, 0] * self.x[:, 1], self.x[:, 2] - self.x[:, 3]], 1)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"x": self.x[index], "y": self.y[index]}


class RedrawnPoints(Points):
    def set_epoch(self, epoch):
        self.draw(None)


class NoisyPoints(Points):
    def __getitem__(self, index):
        noise = torch.randn(4) + float(np.random.rand()) + random.random()
        return {"x": self.x[index] + 0.1 * noise, "y": self.y[index]}


class BatchedPoints(Points):
    def __getitems__(self, indices):
        return {"x": self.x[indices], "y": self.y[indices]}


class PointStream(torch.utils.data.IterableDataset):
    def __init__(self, points, shards=1, index=0):
        self.points, self.shards, self.index = points, shards, index

    def __len__(self):
        return len(self.points) // self.shards

    def __iter__(self):
        return (self.points[n] for n in torch.randperm(len(self.points)).tolist() if n % self.shards == self.index)


class ShardedPointStream(PointStream):
    def shard(self, num_shards, index):
        return PointStream(self.points, num_shards, index)


class SplittingPointStream(PointStream):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        lane, lanes = (worker.id, worker.num_workers) if worker else (0, 1)
        rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return iter(PointStream(self.points, processes * lanes, rank * lanes + lane))


class PlacedPointStream(PointStream):
    """Knows its position, like torchdata's. With `is_shuffled`, that is not all that it needs."""

    position = start = 0

    def __init__(self, points, is_shuffled=False):
        super().__init__(points)
        self.is_shuffled = is_shuffled

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]

    def __iter__(self):
        self.position, self.start, waiting = self.start, 0, []
        while self.position < len(self):
            waiting.append(self.points[self.position])
            self.position += 1
            if len(waiting) > (5 if self.is_shuffled else 0):
                yield waiting.pop(random.randrange(len(waiting)))
        yield from waiting


class ToldTheTime:
    """A scheduler in timm's manner."""

    def __init__(self, optimizer):
        self.optimizer, self.rates = optimizer, [group["lr"] for group in optimizer.param_groups]

    def step(self, epoch, metric=None):
        pass

    def step_update(self, num_updates, metric=None):
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate / (1 + num_updates / 4)

    def state_dict(self):
        return {"rates": self.rates}

    def load_state_dict(self, state):
        self.rates = state["rates"]


class UnevenLists:
    def __iter__(self):
        order = torch.randperm(28).tolist()
        while order:
            size = random.randint(3, 6)
            taken, order = order[:size], order[size:]
            yield taken if len(taken) > 2 else [*taken, 0, 1]


class Net(nn.Module):
    def __init__(self, layers):
        super().__init__()
        first, second = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([nn.Sequential(first, nn.Tanh()), nn.Sequential(second, nn.Tanh(), *layers)])
        self.head = nn.Linear(WIDTH, 2)

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x))

    def layer(self, kind):
        return next(module for module in self.modules() if type(module) is kind)


class WithBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def reset_parameters(self):
        self.centre.zero_(), self.calls.zero_()


class RunningCentre(WithBuffers):
    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().float().mean(0), 0.3)
        return (x - self.centre).tanh()


class AssignedCentre(WithBuffers):
    def forward(self, x):
        centred = (x - self.centre).tanh()
        if self.training:
            self.centre = 0.7 * self.centre + 0.3 * x.detach().float().mean(0)
        return centred


class RareCentre(WithBuffers):
    """Leaves no trace on most steps."""

    is_due = False

    def forward(self, x):
        if self.training and self.is_due:
            self.centre.copy_(x.detach().float().mean(0))
        return (x - self.centre).tanh()


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(1, WIDTH))

    def reset_parameters(self):
        self.rows.zero_()

    def forward(self, x):
        centred = (x - self.rows.mean(0)).tanh()
        if self.training:
            self.rows = torch.cat([self.rows, x.detach().float()[:1]])[-9:]
        return centred


class Angles(nn.Module):
    """A cache like that of rotary embeddings, which is built anew for a longer input."""

    length = 2

    def __init__(self):
        super().__init__()
        self.cached = 0
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if self.length > self.cached:
            self.cached, self.table = self.length, torch.arange(self.length, device=x.device).cos()
        return x * (1 + 0.1 * self.table[self.length - 1])


class Jitter(nn.Module):
    def forward(self, x):
        return (x * (1 + 0.2 * random.random() + 0.2 * np.random.rand())).tanh() if self.training else x


class Branches(nn.Module):
    chosen = 0

    def __init__(self):
        super().__init__()
        self.even, self.odd = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + (self.odd if self.training and self.chosen else self.even)(x).tanh()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.there, self.back = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.back.weight = self.there.weight

    def forward(self, x):
        return x + self.back(self.there(x).tanh()).tanh()


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))

    def reset_parameters(self):
        nn.init.ones_(self.factor)

    def forward(self, x):
        return (self.factor * x).tanh()


class Bumps(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.empty(3, WIDTH))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.uniform_(self.rows, -0.5, 0.5)

    def forward(self, x):
        return x + (x @ self.rows.T).tanh() @ self.rows


class Lookahead(torch.optim.Optimizer):
    """A wrapper that shares its groups with the optimizer inside, and keeps a count of its own."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            slow = self.state[parameter].setdefault("slow", parameter.clone())
            if self.count % 3 == 0:
                parameter.copy_(slow.lerp_(parameter, 0.5))

    def state_dict(self):
        return super().state_dict() | {"inner": self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict({key: state[key] for key in ("state", "param_groups")})
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.count = self.inner.param_groups, state["count"]


class MasterCopies(torch.optim.Optimizer):
    """The optimizer inside has parameters and groups of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.inner = torch.optim.Adam([p.detach().clone() for p in self.param_groups[0]["params"]])

    @torch.no_grad()
    def step(self, closure=None):
        [group], [inner] = self.param_groups, self.inner.param_groups
        inner["count"] = inner.get("count", 0) + 1
        inner["lr"] = group["lr"] * min(1, inner["count"] / 4)
        for parameter, master in zip(group["params"], inner["params"], strict=True):
            master.copy_(parameter).grad = parameter.grad
        self.inner.step()
        for parameter, master in zip(group["params"], inner["params"], strict=True):
            parameter.copy_(master)

    def state_dict(self):
        return super().state_dict() | {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict({key: state[key] for key in ("state", "param_groups")})
        self.inner.load_state_dict(state["inner"])


class SharpnessAware(torch.optim.Optimizer):
    """Its state_dict leaves out the optimizer inside, as that of the best-known SAM does."""

    def __init__(self, parameters, **options):
        super().__init__(parameters, options)
        self.base_optimizer = torch.optim.SGD(self.param_groups, **options)
        self.param_groups = self.base_optimizer.param_groups
        self.defaults.update(self.base_optimizer.defaults)

    @torch.no_grad()
    def step(self, closure):
        moved = {p: p.clone() for group in self.param_groups for p in group["params"] if p.grad is not None}
        for parameter in moved:
            parameter.add_(parameter.grad, alpha=0.05)
        with torch.enable_grad():
            closure()
        for parameter, before in moved.items():
            parameter.copy_(before)
        self.base_optimizer.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base_optimizer.param_groups = self.param_groups


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            parameter.add_(1e-3 * torch.randn(()).item())


class Averaging(torch.optim.SGD):
    """Has other weights for evaluation, like a schedule-free optimizer."""

    def __init__(self, parameters, **options):
        super().__init__([{"params": list(parameters), "is_training": True}], **options)

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            self.state[parameter].setdefault("other", parameter.clone()).lerp_(parameter, 0.5)

    @torch.no_grad()
    def switch(self, is_training):
        if self.param_groups[0]["is_training"] != is_training:
            self.param_groups[0]["is_training"] = is_training
            for parameter in (p for p in self.param_groups[0]["params"] if "other" in self.state.get(p, ())):
                own = parameter.clone()
                parameter.copy_(self.state[parameter]["other"])
                self.state[parameter]["other"] = own

    def train(self):
        self.switch(True)

    def eval(self):
        self.switch(False)
