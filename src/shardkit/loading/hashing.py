"""Seeded orders from integer hashing.

A saved loader state stands for an order, so these results must never change. No library's random
stream promises that.
"""

from __future__ import annotations

import numpy as np
import xxhash
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

_ROUNDS = 8


def derive(*parts: int | str) -> int:
    """Return a 64-bit key that depends on every part."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def scramble(values: Numbers, key: int) -> NDArray[np.uint64]:
    """Hash each value with SplitMix64. Distinct values give distinct results."""
    bits: NDArray[np.uint64] = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(
        key
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def fractions(values: Numbers, key: int) -> NDArray[np.float64]:
    """Return a number in [0, 1) for each value."""
    return (scramble(values, key) >> np.uint64(11)) / float(1 << 53)


def permutation(count: int, key: int) -> Numbers:
    return scramble(np.arange(count), key).argsort()


def permute(values: Numbers, count: int, key: int) -> Numbers:
    """Look `values` up in a permutation of range(count) that is never built.

    A Feistel network permutes the next power of four, and repeats on what lands beyond `count`.
    """
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    keys = [derive(key, turn) for turn in range(_ROUNDS)]
    result, outside = values.copy(), np.arange(len(values))
    while len(outside):
        left, right = np.divmod(result[outside], 1 << half)
        for round_key in keys:
            noise = scramble(right, round_key) >> np.uint64(64 - half)
            left, right = right, left ^ noise.astype(np.int64)
        result[outside] = left << half | right
        outside = outside[result[outside] >= count]
    return result
