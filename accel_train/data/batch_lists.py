"""A batch sampler as an endless, numbered sequence of micro-batches."""

import bisect
import itertools
import logging
import re
from fractions import Fraction
from typing import Any

from torch.utils.data import BatchSampler

from accel_train.base.errors import UserError
from accel_train.base.seeding import derive_key, generators_kept, seed_generators

log = logging.getLogger(__name__)
QUICK_EPOCHS = 5
MAX_LISTS_PER_EPOCH = 5_000_000
MAX_KEPT_INDICES = 2_000_000


class BatchLists:
    """Lists the sampler's epochs in order, each under its own key. They may differ in length."""

    def __init__(self, sampler: Any, key: int) -> None:
        if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
            raise UserError(
                f"Data.batch_sampler is a {type(sampler).__name__}. Give an object that yields lists of indices "
                "and can be iterated again in each epoch, like torch's BatchSampler."
            )
        self._sampler, self._key = sampler, key
        is_torchs = type(sampler).__iter__ is BatchSampler.__iter__
        is_torchs = is_torchs and type(sampler.sampler).__module__.startswith(("torch.", "builtins"))
        self._has_equal_epochs = is_torchs and getattr(sampler.sampler, "generator", None) is None
        """They then need no listing to be counted. A generator of its own must go through every epoch."""
        self._starts = [0]
        """The position of each epoch's first list, as far as known."""
        self._outlines: dict[int, int] = {}
        self._kept: dict[int, tuple[list[list[Any]], int]] = {}

    def at(self, position: int) -> tuple[int, list[Any]]:
        """The epoch and the indices of a micro-batch."""
        epoch = self.epoch_of(position)
        return epoch, self.of_epoch(epoch)[position - self._starts[epoch]]

    def epoch_of(self, position: int) -> int:
        while self._starts[-1] < position:
            self._count_next_epoch()
        return bisect.bisect_right(self._starts, position) - 1

    def epochs_before(self, position: int) -> Fraction:
        epoch = self.epoch_of(position)
        done = position - self._starts[epoch]
        return epoch + (Fraction(done, self._starts[epoch + 1] - self._starts[epoch]) if done else Fraction(0))

    def lists_in(self, epochs: Fraction) -> Fraction:
        whole, rest = divmod(epochs, 1)
        if whole - len(self._starts) > QUICK_EPOCHS and not self._has_equal_epochs:
            log.info(f"Listing {whole:,} epochs of the batch sampler, to count their steps. --steps needs no listing.")
        while len(self._starts) <= whole + (rest > 0):
            self._count_next_epoch()
        return self._starts[whole] + (rest * (self._starts[whole + 1] - self._starts[whole]) if rest else Fraction(0))

    def _count_next_epoch(self) -> None:
        length = len(self._sampler) if self._has_equal_epochs else len(self.of_epoch(len(self._starts) - 1))
        self._starts.append(self._starts[-1] + max(1, length))

    def of_epoch(self, epoch: int) -> list[list[Any]]:
        if epoch not in self._kept:
            while len(self._kept) > 1 and sum(size for _, size in self._kept.values()) > MAX_KEPT_INDICES:
                del self._kept[next(iter(self._kept))]
            with generators_kept():  # an epoch may be listed in mid-step
                lists = self._list(epoch)
            outline = as_text((len(lists), lists[0], lists[-1]))
            if self._outlines.setdefault(epoch, hash(outline)) != hash(outline):
                raise UserError(
                    f"Data.batch_sampler gave other batches when epoch {epoch} was listed again. "
                    "Let it draw from the global generators, or seed its own in set_epoch."
                )
            # Many tiny epochs count as large ones, so that the sum above stays short.
            self._kept[epoch] = lists, max(MAX_KEPT_INDICES // 1000, sum(map(len, lists)))
        return self._kept[epoch][0]

    def _list(self, epoch: int) -> list[list[Any]]:
        seed_generators(derive_key(self._key, epoch))
        # torch's BatchSampler has no set_epoch, though the sampler inside it may.
        owners = (self._sampler, getattr(self._sampler, "sampler", None))
        if (owner := next((owner for owner in owners if hasattr(owner, "set_epoch")), None)) is not None:
            owner.set_epoch(epoch)
        lists = [_as_list(indices) for indices in itertools.islice(self._sampler, MAX_LISTS_PER_EPOCH + 1)]
        if not lists or not all(lists):
            raise UserError(f"Data.batch_sampler gave {'an empty' if lists else 'no'} batch in epoch {epoch}.")
        if len(lists) > MAX_LISTS_PER_EPOCH:
            raise UserError(
                f"Data.batch_sampler gave over {MAX_LISTS_PER_EPOCH:,} batches in one epoch, which is the limit. "
                "If it is endless, let it end: the run starts it again for each epoch."
            )
        return lists


def _as_list(indices: Any) -> list[Any]:
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    if not hasattr(listed, "__iter__") or isinstance(listed, str):
        raise UserError(
            f"Data.batch_sampler gave {indices!r:.60}, and must give lists of indices. "
            "Wrap a sampler of single indices in torch.utils.data.BatchSampler."
        )
    return list(listed)  # a copy, since a sampler may fill the same list again


def as_text(indices: Any) -> str:
    """To compare them by. An object's address differs each time, and says nothing."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(indices))
