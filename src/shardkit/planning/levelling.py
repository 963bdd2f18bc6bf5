"""How several parts share one split's shards, so that all of them come out level.

A part is a uniform sample of the source, but its images do not fill a whole number of shards, and
their mean size is a little off: by 0.06% for ten million photos. So each part keeps just the images
that fill some shards with the right count and the right bytes, and deals those by itself. What is
left of all parts, a few images in a thousand, is pooled and dealt into the remaining shards here.
Only sizes are pooled. The rows stay in their parts, and a shard may draw on several.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.planning.balance import Numbers, best_swap, deal

MAX_POOLED = 100_000_000  # images, at about 40 bytes each

_HEADROOM = 4  # swaps with the pool can move about twice the bytes that they have to
_FINE_SWAPS = 8

_NONE = np.zeros(0, np.int32)


class Share(NamedTuple):
    """Which of a split's shards one part fills. Its images are counted in shuffled order."""

    own: range  # the shards that it fills alone
    pooled: NDArray[np.int32] = _NONE  # its images that go into other shards
    pooled_to: NDArray[np.int32] = _NONE  # and those shards


def share_out(
    split: str, shards: range, records: int, total_bytes: int, parts: Iterable[Numbers]
) -> list[Share]:
    """Return each part's share. `parts` gives the sizes of one part's images at a time."""
    owns, chosen, pool = [], [], []
    done = 0
    for weights in parts:
        spare = _spare(weights, total_bytes / records)
        count = max(0, (len(weights) - spare - 1) * len(shards) // records)
        kept = (done + count) * records // len(shards) - done * records // len(shards)
        surplus = int(weights.sum()) - count * total_bytes // len(shards)
        owns.append(shards[done : done + count])
        chosen.append(_choose(weights, len(weights) - kept, surplus))
        pool.append(weights[chosen[-1]])
        done += count
        if sum(map(len, pool)) > MAX_POOLED:
            raise UsageError(
                f"{split} has {records:,} images, which are too many to balance in "
                f"{len(shards):,} shards. Ask for more shards, or a smaller --shard-size."
            )
    dealt = deal(np.concatenate(pool), len(shards) - done) + np.int32(shards[done])
    pieces = np.split(dealt, np.cumsum([len(rows) for rows in chosen])[:-1])
    return [Share(*share) for share in zip(owns, chosen, pieces, strict=True)]


def shards_of(weights: Numbers, share: Share) -> NDArray[np.int32]:
    """Return the shard of each image of a part."""
    shard, kept = np.empty(len(weights), np.int32), np.ones(len(weights), bool)
    shard[share.pooled], kept[share.pooled] = share.pooled_to, False
    if share.own:
        shard[kept] = deal(weights[kept], len(share.own)) + share.own.start
    return shard


def _spare(weights: Numbers, mean: float) -> int:
    """Return how many images a part must pool, to have enough choice in their bytes."""
    if not len(weights):
        return 0
    off = abs(float(weights.mean()) - mean) * len(weights)
    scatter = float(np.abs(weights - weights.mean()).mean())
    return math.ceil(_HEADROOM * off / max(scatter, 1e-9) + math.sqrt(len(weights)))


def _choose(weights: Numbers, count: int, wanted: int) -> NDArray[np.int32]:
    """Return `count` items that weigh `wanted` together: the first ones, but for some swaps."""
    inside = np.arange(count, dtype=np.int32)
    outside = np.arange(count, min(len(weights), 2 * count + 1_000), dtype=np.int32)
    if not (pairs := min(len(inside), len(outside))):
        return inside

    def swap(here: Sequence[int] | Numbers, there: Sequence[int] | Numbers) -> None:
        inside[here], outside[there] = outside[there], inside[here]

    # First in bulk: item n with item count + n, wherever that helps, until it would be too much.
    lack = wanted - int(weights[inside].sum())
    gain = (weights[outside[:pairs]] - weights[inside[:pairs]]) * np.sign(lack)
    helpful = np.flatnonzero((gain > 0) & (gain <= abs(lack)))
    helpful = helpful[: np.cumsum(gain[helpful]).searchsorted(abs(lack), side="right")]
    swap(helpful, helpful)
    for _ in range(_FINE_SWAPS):
        lack = wanted - int(weights[inside].sum())
        sign = -1 if lack > 0 else 1
        if not (best := best_swap(sign * weights[inside], sign * weights[outside], 2 * abs(lack))):
            break
        swap([best[0]], [best[1]])
    return np.sort(inside)
