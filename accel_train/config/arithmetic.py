"""The arithmetic of a run: how a batch is split, and how epochs become steps."""

import math
from dataclasses import dataclass
from fractions import Fraction

from accel_train.base.errors import UserError
from accel_train.config.schema import DEFAULT_STEPS, Config


@dataclass(frozen=True)
class BatchSplit:
    batch_size: int
    micro_batch_size: int
    processes: int

    @property
    def accumulation(self) -> int:
        """Micro-batches per process and step."""
        return self.batch_size // (self.micro_batch_size * self.processes)

    def micro_batches_of(self, rank: int) -> range:
        """Which micro-batches of the global batch a process takes."""
        return range(rank * self.accumulation, (rank + 1) * self.accumulation)

    def first_position(self, step: int, micro_index: int) -> int:
        """Where a micro-batch begins in the endless stream of samples."""
        return step * self.batch_size + micro_index * self.micro_batch_size


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def split_batch(
    batch_size: int, micro_batch_size: int | None, processes: int, earlier: int | None = None
) -> BatchSplit:
    """`earlier` is the micro-batch size of the run so far, which is kept where it still divides."""
    if micro_batch_size is None and earlier and batch_size % (earlier * processes) == 0:
        micro_batch_size = earlier
    unit = processes * (micro_batch_size or 1)
    if batch_size % unit == 0:
        return BatchSplit(batch_size, micro_batch_size or batch_size // processes, processes)

    below = batch_size // unit * unit
    fix = "--batch-size " + " or ".join(str(size) for size in (below, below + unit) if size)
    if micro_batch_size and batch_size % processes == 0:
        near = sorted(divisors(batch_size // processes), key=lambda size: abs(size - micro_batch_size))[:3]
        fix += ", or --micro-batch-size " + " or ".join(map(str, sorted(near)))
    each = f"? micro-batches × {micro_batch_size}" if micro_batch_size else "? samples"
    raise UserError(
        f"The batch cannot be split: --batch-size {batch_size} = {processes} "
        f"process{'es' * (processes > 1)} × {each}. Use {fix}."
    )


def samples_in(epochs: float, epoch_length: int | None, flag: str) -> Fraction:
    if epoch_length is None:
        raise UserError(f"{flag} needs the length of the data, and this stream has no __len__. Count in steps.")
    return Fraction(str(epochs)) * epoch_length  # 0.1 epochs of 320 samples are 32, not 32.000000000000004


def total_steps(config: Config, epoch_length: int | None) -> int | None:
    """None for a run that is measured in minutes."""
    if config.minutes is not None:
        return None
    if config.epochs is not None:
        return math.ceil(samples_in(config.epochs, epoch_length, "--epochs") / config.batch_size)
    return config.steps or DEFAULT_STEPS


def steps_between(
    group: str, every: int | None, every_epochs: float | None, batch_size: int, epoch_length: int | None
) -> Fraction | int | None:
    if every_epochs is None:
        return every
    return samples_in(every_epochs, epoch_length, f"--{group}.every-epochs") / batch_size


def is_due(step: int, interval: Fraction | int | None) -> bool:
    """Whether the step that brought the count to `step` completed another interval."""
    return interval is not None and step // interval > (step - 1) // interval
