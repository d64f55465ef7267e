"""Which samples stand at which positions of the endless training stream: subsets, sample weights and mixtures."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_train.base.errors import UserError, no_match
from accel_train.base.seeding import derive_key
from accel_train.config.schema import DataConfig
from accel_train.data.permutation import Indices, permute, permuted_range

_key_of_epoch = lru_cache(maxsize=8)(derive_key)


class Source:
    """One training set, with its subset and its weights per sample."""

    def __init__(self, name: str, dataset: Any, subset: int | None, weights: Any, subset_key: int) -> None:
        self.name, self.dataset = name, dataset
        self.length = min(len(dataset), subset or len(dataset))
        self.subset = None
        if self.length < len(dataset):
            self.subset = permute(np.arange(self.length), len(dataset), subset_key)
        self.cumulative_weights = None if weights is None else self._cumulate(weights)

    def _cumulate(self, given: Any) -> NDArray[np.float64]:
        weights = np.asarray(given.tolist() if hasattr(given, "cpu") else given, dtype=np.float64)
        if weights.shape != (len(self.dataset),):
            raise UserError(
                f"Data.sample_weights has the shape {weights.shape}: give one weight for each of the "
                f"{len(self.dataset)} samples of {self.name}."
            )
        weights = weights if self.subset is None else weights[self.subset]
        if not np.isfinite(weights).all() or weights.min() < 0 or weights.sum() == 0:
            raise UserError(f"Data.sample_weights of {self.name} must be finite, 0 or more, and not all 0.")
        cumulative = np.cumsum(weights)
        return cumulative / cumulative[-1]

    def samples_at(self, slots: Indices, pass_key: int) -> Indices:
        """One pass has `length` slots. With weights, each sample fills its share of them, rounded up or down."""
        if self.cumulative_weights is not None:
            shift = derive_key(pass_key, "shift") % 2**20 / 2**20
            slots = np.searchsorted(self.cumulative_weights, (slots + shift) / self.length, side="right")
        return slots if self.subset is None else self.subset[slots]


class Draw(NamedTuple):
    """Samples of one set in one epoch."""

    source: Source
    epoch: int
    indices: list[Any]


class Sampler:
    """An epoch is as long as all sets together. Each set fills its share of it, going through all of its samples."""

    def __init__(self, sets: Mapping[str, Any], sample_weights: Any, config: DataConfig, seed: int, key: int) -> None:
        weights = sample_weights if isinstance(sample_weights, Mapping) else {}
        if sample_weights is not None and not weights:
            if len(sets) > 1:
                raise UserError("With several training sets, give Data.sample_weights as {name: weights}.")
            weights = dict.fromkeys(sets, sample_weights)
        for what, names in (("Data.sample_weights", weights), ("--data.weights", config.weights)):
            for name in names:
                if name not in sets:
                    raise no_match(what, name, sets)
        shares = {name: config.weights.get(name, 1.0) for name in sets}
        if not any(shares.values()):
            raise UserError("--data.weights are all 0: give at least one set a weight.")
        self.key = key
        self.sources = [
            Source(name, dataset, config.subset, weights.get(name), derive_key(seed, "subset", name))
            for name, dataset in sets.items()
            if shares[name]
        ]
        self.quotas = [source.length for source in self.sources]
        if config.weights:
            per_weight = sum(self.quotas) / sum(shares.values())
            self.quotas = [max(1, round(shares[source.name] * per_weight)) for source in self.sources]
        self.epoch_length = sum(self.quotas)

    def draws(self, position: int, count: int) -> Iterator[Draw]:
        """The samples from `position` on. They run across the ends of epochs, so every batch is full."""
        while count:
            epoch, start = divmod(position, self.epoch_length)
            stop = min(self.epoch_length, start + count)
            epoch_key = _key_of_epoch(self.key, epoch)
            slots = permuted_range(start, stop, self.epoch_length, epoch_key)
            if len(self.sources) == 1:
                yield Draw(self.sources[0], epoch, self.sources[0].samples_at(slots, epoch_key).tolist())
            else:
                yield from self._mixed_draws(slots, epoch)
            position, count = position + stop - start, count - (stop - start)

    def _mixed_draws(self, slots: Indices, epoch: int) -> Iterator[Draw]:
        for source, quota in zip(self.sources, self.quotas, strict=True):
            passes, offsets = np.divmod(epoch * quota + slots[(slots >= 0) & (slots < quota)], source.length)
            for number in np.unique(passes).tolist():
                key = derive_key(self.key, source.name, number)
                own_slots = permute(offsets[passes == number], source.length, key)
                yield Draw(source, epoch, source.samples_at(own_slots, key).tolist())
            slots = slots - quota
