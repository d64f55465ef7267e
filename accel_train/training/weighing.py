"""How much each loss term of each micro-batch counts, so that their gradients add up to that of the whole batch."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.base.errors import UserError
from accel_train.base.refused_pairs import RefusedPair
from accel_train.context import Run
from accel_train.data.train_loader import MicroBatch
from accel_train.optim.schedules import factor
from accel_train.task import Progress, Task, defines, method_of


class Weighing(NamedTuple):
    """How much each term of one micro-batch counts."""

    weights: Mapping[str, float]
    counts: Mapping[str, float]
    mean_counts: Mapping[str, float]
    """Over all micro-batches of the global batch."""
    samples: int
    mean_samples: float
    embeddings: Any = None
    """For a task with `batch_losses`: this micro-batch's `Place` among the step's embeddings."""

    def count_of(self, term: str) -> float:
        """How many things the term's mean runs over."""
        if term in self.mean_counts and term not in self.counts:
            raise UserError(f"counts names {term!r} for some micro-batches only. Name it always, with 0 if empty.")
        return self.counts.get(term, self.samples)

    def share(self, term: str) -> float:
        """Accelerate and DDP average the micro-batches, so one with an average count has the share 1."""
        count = self.count_of(term)
        return count / self.mean_counts.get(term, self.mean_samples) if count else 0.0

    def scale(self, term: str) -> float:
        """The factor on the term in this micro-batch's objective."""
        is_even = not self.mean_counts and self.samples == self.mean_samples
        return (1.0 if is_even else self.share(term)) * self.weights.get(term, 1.0)


def loss_weights(run: Run, progress: Progress) -> dict[str, float]:
    weights = dict(run.config.loss_weights)
    for term, schedule in run.loss_schedules.items():
        weights[term] = weights.get(term, 1.0) * factor(schedule, progress, run.state)
    return weights


def take_counts(task: Task, batch: Any) -> dict[str, float]:
    given = method_of(task, "counts")(batch)
    if not isinstance(given, Mapping):
        raise UserError(f"counts must return {{term: number}}, not {type(given).__name__}.")
    for term, count in given.items():
        if math.prod(getattr(count, "shape", ())) != 1 or not 0 <= float(count) < math.inf:
            raise UserError(f"counts gave {count} for {term!r}. Give one number, 0 or more, like mask.sum().")
    return {term: float(count) for term, count in given.items()}


def weigh_terms(run: Run, micro_batches: Sequence[MicroBatch], progress: Progress) -> list[Weighing]:
    """Return each micro-batch's `Weighing`: the loss weights, and its share of the global batch's counts.

    Collective where micro-batches may differ in their counts or sizes, since a share then depends on all the others.
    """
    weights, size = loss_weights(run, progress), run.loader.split.micro_batch_size
    if not (defines(run.task, "counts") or run.loader.lists or run.loader.may_be_short):
        return [Weighing(weights, {}, {}, size, size)] * len(micro_batches)
    own = [(take_counts(run.task, micro.batch), micro.size) for micro in micro_batches[:]]
    everyone = [pair for process in run.peers.gather(own) for pair in process]
    totals: Counter[str] = Counter()
    for counts, _ in everyone:
        totals.update(counts)
    means = {term: total / len(everyone) for term, total in totals.items()}
    mean_samples = sum(samples for _, samples in everyone) / len(everyone)
    return [Weighing(weights, counts, means, samples, mean_samples) for counts, samples in own]


def refuse_empty_micro_batch(run: Run, micro_batches: list[MicroBatch]) -> None:
    """Collective. Before the step begins, so that the steps so far can be saved."""
    if defines(run.task, "counts"):
        is_empty = not all(count for micro in micro_batches for count in take_counts(run.task, micro.batch).values())
        if run.peers.largest([float(is_empty)])[0]:
            pair = "synchronised empty" if run.built.sharded_root is None else "sharded empty"
            raise RefusedPair(pair, f"in step {run.state.logged_step + 1}")


def weighted_sum(terms: Mapping[str, Tensor], scale_of: Callable[[str], float]) -> Tensor | None:
    """In float32 at least. None if no term counts."""
    total = None
    for name, value in terms.items():
        # Left out, not multiplied by 0: the mean over an empty mask is NaN, and so is its gradient.
        if scale := scale_of(name):
            value = value if value.dtype == torch.float64 else value.float()
            weighted = value if scale == 1 else value * scale
            total = weighted if total is None else total + weighted
    return total
