"""Weights, turned into groups of records and the number of draws that each group gets.

An epoch has as many draws as there are records. A group is gone through whole before any of it
repeats, as often as its draws allow; `weighted_epoch` does that.

- In a mix, each source is a group.
- With a weight for each record, the weights are first rounded to whole numbers of draws, and the
  records with the same number form a group. One that is drawn four times then comes once in each
  quarter of the epoch, and the common records stay in a few dense groups, which read quickly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.loading.hashing import derive
from shardkit.loading.records import Group, compact

_GOLDEN = 0x9E3779B97F4A7C15  # steps of this size cover 64 bits more evenly than random ones


@dataclass(frozen=True)
class Shares:
    """Source `n` has the records from `bounds[n]` up to `bounds[n + 1]`, and `shares[n]`."""

    bounds: Sequence[int]
    shares: Sequence[float]

    def fractions(self) -> NDArray[np.float64]:
        """Return each source's part of an epoch. One without records has none."""
        shares = np.where(np.diff(self.bounds) > 0, self.shares, 0.0)
        return shares / (shares.sum() or 1)

    def groups(self, seed: int, epoch: int) -> list[Group]:
        # Rounded alike in every epoch, so that a source can go on where the last epoch left it.
        draws = _rounded(self.fractions(), self.bounds[-1], seed, 0).tolist()
        sources = zip(pairwise(self.bounds), draws, strict=True)
        return [Group(range(*bounds), count) for bounds, count in sources if count]


class RecordWeights:
    def __init__(self, weights: NDArray[Any], kinds: NDArray[Any]) -> None:
        """The records of one of the `kinds` get their draws to within one, taken together."""
        self._numbers = compact(np.argsort(kinds, kind="stable"))
        self._weights = (weights / weights.max())[self._numbers].astype(np.float32)

    def groups(self, seed: int, epoch: int) -> list[Group]:
        draws = np.empty(len(self._numbers), np.int64)
        draws[self._numbers] = _rounded(self._weights, len(draws), seed, epoch)
        numbers = compact(np.argsort(draws, kind="stable"))
        counts, sizes = np.unique(draws, return_counts=True)
        groups = zip(np.split(numbers, sizes.cumsum()[:-1]), counts.tolist(), strict=True)
        return [Group(members, count * len(members)) for members, count in groups if count]


def _rounded(weights: NDArray[Any], total: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Share `total` out in whole numbers, rounding other weights up in each epoch."""
    offset = ((derive(seed, "round") + epoch * _GOLDEN) % (1 << 64) >> 44) / (1 << 20)
    ends = weights.cumsum(dtype=np.float64)
    reached: NDArray[np.int64] = (ends / ends[-1] * total + offset).astype(np.int64)
    return np.diff(reached, prepend=0)
