"""The arithmetic of a run: how a batch is split, and how epochs and shares of the run become steps."""

import dataclasses
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from accel_train.base.errors import UserError, counted
from accel_train.config.schema import DEFAULT_STEPS, Config, Duration, Schedule

IN_EPOCHS = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:epochs?|ep)")

StepsIn = Callable[[float, str], Fraction]
"""From a number of epochs, and the flag that gave it, to steps."""


@dataclass(frozen=True)
class BatchSplit:
    """A step's batch as processes × micro-batches × samples."""

    batch_size: int
    micro_batch_size: int
    processes: int

    @property
    def accumulation(self) -> int:
        """Micro-batches per process and step."""
        return self.batch_size // (self.micro_batch_size * self.processes)

    @property
    def micro_batches(self) -> int:
        """Per step, over all processes."""
        return self.batch_size // self.micro_batch_size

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
        f"The batch cannot be split: --batch-size {batch_size} = {counted(processes, 'process')} × {each}. Use {fix}."
    )


def split_micro_batches(config: Config, processes: int, earlier: int | None) -> BatchSplit:
    """The split for a batch sampler. Its lists have their own sizes, so --batch-size stands in for theirs."""
    count = config.micro_batches or earlier or processes
    if count % processes:
        below = count // processes * processes
        fix = " or ".join(str(number) for number in (below, below + processes) if number)
        raise UserError(
            f"The step cannot be split: {count} micro-batches = {processes} processes × ?. "
            f"Use --micro-batches {fix}, or a number of processes that divides {count}."
        )
    return BatchSplit(count * config.batch_size, config.batch_size, processes)


def micro_batch_size_of(config: Config) -> int | None:
    """Without a batch sampler, --micro-batches is another way to give --micro-batch-size. None for `auto`."""
    if config.micro_batches is None:
        return config.micro_batch_size if isinstance(config.micro_batch_size, int) else None
    size, rest = divmod(config.batch_size, config.micro_batches)
    if rest or config.micro_batch_size not in (None, size):
        raise UserError(
            f"The batch cannot be split: --batch-size {config.batch_size} = --micro-batches {config.micro_batches} × "
            f"{config.micro_batch_size or '?'}. Give sizes that divide it, and only one of the two micro-batch flags."
        )
    return size


def total_steps(config: Config, steps_in: StepsIn) -> int | None:
    """None for a run that is measured in minutes."""
    if config.minutes is not None:
        return None
    if config.epochs is not None:
        return math.ceil(steps_in(config.epochs, "--epochs"))
    return config.steps or DEFAULT_STEPS


def is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def amount_of(duration: Duration, flag: str) -> float:
    """The number in a duration, whatever its unit."""
    if not isinstance(duration, str):
        return duration
    if match := IN_EPOCHS.fullmatch(duration):
        return float(match[1])
    raise UserError(
        f"{flag}: cannot read {duration!r}. Give steps (500), a share of the run (0.05) or epochs (2epochs)."
    )


def in_steps(schedule: Schedule, flag: str, total_steps: int | None, steps_in: StepsIn) -> Schedule:
    """The schedule with whole steps, rounded up. In a run of a length in minutes, shares stay shares."""

    def convert(duration: Duration) -> float:
        if isinstance(duration, str):
            return math.ceil(steps_in(amount_of(duration, flag), flag))
        if 0 < duration < 1 and total_steps is not None:
            return math.ceil(Fraction(str(duration)) * total_steps)
        return duration

    return dataclasses.replace(
        schedule,
        warmup=convert(schedule.warmup),
        delay=convert(schedule.delay),
        step_size=schedule.step_size and convert(schedule.step_size),
        # A share is compared with the run's fraction as it is.
        milestones=tuple(convert(at) if isinstance(at, str) else at for at in schedule.milestones),
    )
