"""The order of samples, computed from a key and never stored. Stored runs depend on it: it must never change."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from accel_train.base.seeding import derive_key

Indices = NDArray[np.int64]

BLOCK = 2**14  # offsets that are computed at once, so that small batches share NumPy's cost per call
FEISTEL_ROUNDS = 6


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: a bijection in which each input bit flips half of the output bits."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permute(offsets: Indices, length: int, key: int) -> Indices:
    """Where the permutation of `range(length)` with this key sends `offsets`."""
    if length <= BLOCK:
        # A Feistel network over few bits has a visible bias, and sorting this few random numbers is cheap.
        ranks = _scramble(_scramble(np.arange(length, dtype=np.uint64)) + np.uint64(key))
        return np.argsort(ranks)[offsets]
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask = np.uint64(2 ** int(half) - 1)
    round_keys = [np.uint64(derive_key(key, number)) for number in range(FEISTEL_ROUNDS)]
    result = offsets.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):  # the network permutes up to 4 × length values: walk on until each lands in range
        left, right = result[pending] >> half, result[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_scramble(right + round_key) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= length]
    return result.astype(np.int64)


@lru_cache(maxsize=8)
def _block(number: int, length: int, key: int) -> Indices:
    return permute(np.arange(number * BLOCK, min(length, (number + 1) * BLOCK)), length, key)


def permuted_range(start: int, stop: int, length: int, key: int) -> Indices:
    """`permute(arange(start, stop), ...)`, through a small cache."""
    blocks = range(start // BLOCK, (stop - 1) // BLOCK + 1)
    if len(blocks) == 1:
        return _block(blocks[0], length, key)[start % BLOCK : stop - blocks[0] * BLOCK]
    return np.concatenate([_block(n, length, key)[max(0, start - n * BLOCK) : stop - n * BLOCK] for n in blocks])
