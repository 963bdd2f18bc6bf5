"""How many shards, and which image goes where. Pure, and free of any library's random stream."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

DEFAULT_SHARD_BYTES = 128_000_000
_LARGEST_DEFAULT = 1_000_000_000
_SHARDS_WANTED = 9_999

_TOLERANCE = 1e-4  # a tenth of the promise, which leaves room for what weights only estimate
_MAX_ROUNDS = 2_000
_PATIENCE = 24

Numbers = NDArray[np.int64]


def shard_count(split: str, total_bytes: int, records: int, options: Mapping[str, Any]) -> int:
    """Return the count nearest to what the options ask for, and never above `records`."""
    wanted = options.get("num_shards")
    if isinstance(wanted, Mapping):
        wanted = wanted.get(split)
    multiple = options.get("multiple_of", 1)
    if wanted is None:
        wanted = total_bytes / options.get("shard_size", DEFAULT_SHARD_BYTES)
        if "shard_size" not in options:
            cap = max(_SHARDS_WANTED // multiple, 1) * multiple
            wanted = max(min(wanted, cap), total_bytes / _LARGEST_DEFAULT)
    count = max(1, round(wanted / multiple)) * multiple
    return int(count if count <= records else records // multiple * multiple or records)


def deal(weights: Numbers, shards: int) -> NDArray[np.int32]:
    """Return a shard for each item of a shuffled sequence.

    Counts differ by at most one, and total weights by as little as swaps can make them.
    """
    starts = np.arange(shards + 1) * len(weights) // shards
    items = np.arange(len(weights), dtype=np.int32)
    weights = weights.copy()
    held = [weights[start:stop] for start, stop in pairwise(starts)]
    totals = np.add.reduceat(weights, starts[:-1])
    slack = _TOLERANCE * totals.mean()
    idle = 0
    for _ in range(_MAX_ROUNDS):
        if np.ptp(totals) <= slack or idle == _PATIENCE:
            break
        before = np.ptp(totals)
        for heavy, light in _pairs(totals, slack, idle):
            if swap := _best_swap(held[heavy], held[light], int(totals[heavy] - totals[light])):
                one, other = starts[heavy] + swap[0], starts[light] + swap[1]
                totals[heavy] -= weights[one] - weights[other]
                totals[light] += weights[one] - weights[other]
                weights[one], weights[other] = weights[other], weights[one]
                items[one], items[other] = items[other], items[one]
        idle = idle + 1 if np.ptp(totals) >= before else 0
    shard = np.empty(len(weights), np.int32)
    shard[items] = np.repeat(np.arange(shards, dtype=np.int32), np.diff(starts))
    return shard


def _pairs(totals: Numbers, slack: float, idle: int) -> list[tuple[int, int]]:
    """Pair the heaviest with the lightest, and so on inwards. Idle rounds try other partners."""
    order = np.argsort(totals, kind="stable")
    half = len(order) // 2
    heavy, light = order[::-1][:half], order[:half]
    if idle % 3 == 1:
        light = np.roll(light, -idle)
    elif idle % 3 == 2:  # the middle, which an odd count leaves out, takes part too
        heavy, light = order[idle % 2 :][1::2], order[idle % 2 :][:-1:2]
    apart = totals[heavy] - totals[light] > slack / 2
    return list(zip(heavy[apart].tolist(), light[apart].tolist(), strict=True))


def _best_swap(heavy: Numbers, light: Numbers, gap: int) -> tuple[int, int] | None:
    """Return the two items whose exchange comes nearest to closing `gap`, if any narrows it."""
    largest, smallest = int(heavy.argmax()), int(light.argmin())
    if 0 < 2 * (heavy[largest] - light[smallest]) <= gap:
        return largest, smallest
    givers, takers = np.sort(heavy), np.sort(light)
    above = takers.searchsorted(givers - gap // 2)
    nearest = takers[np.clip([above - 1, above], 0, len(takers) - 1)]
    left = np.abs(gap - 2 * (givers - nearest))
    side, best = divmod(int(left.argmin()), len(givers))
    if left[side, best] >= gap:
        return None
    return int((heavy == givers[best]).argmax()), int((light == nearest[side, best]).argmax())
