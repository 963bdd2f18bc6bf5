"""The shuffle and the balance: how many shards a split gets, and which image goes into which.

Images are ordered by a seeded hash of their keys, and cut into shards of equal count. Swaps between
heavy and light shards then level the bytes. No library's random stream is used, so the same keys,
sizes and options give the same shards in every release.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format import annotation_columns, example, frames
from shardkit.format.keys import META_PREFIX
from shardkit.format.layout import FIVE_DIGIT_SHARDS, MAX_SHARDS
from shardkit.format.manifest import Manifest
from shardkit.format.meta_sizes import meta_sizes
from shardkit.planning.candidates import Candidates
from shardkit.text import some

DEFAULT_SHARD_BYTES = 128_000_000
_LARGEST_DEFAULT = 1_000_000_000  # unless a split would then need six digits
_SHARDS_WANTED = 9_999  # the default size grows to keep a split within this
_BYTES_PER_RESIZED_PIXEL = 0.45  # photos at quality 95

_TOLERANCE = 1e-4  # we promise 0.1%; the rest is room for error in the estimated sizes
_MAX_ROUNDS = 2_000
_PATIENCE = 24  # rounds of swaps without a gain, before giving up

Numbers = NDArray[np.int64]


def shard_numbers(
    totals: Mapping[str, tuple[int, int]],
    splits: Sequence[str],
    options: Mapping[str, Any],
    base: Manifest | None,
    warnings: list[str],
) -> dict[str, range]:
    """Return the new shards, numbered on from `base`'s, for each split's records and bytes."""
    wanted = options.get("num_shards")
    if isinstance(wanted, Mapping) and not base and (unknown := set(wanted) - set(splits)):
        raise UsageError(
            f"--num-shards names {some(sorted(unknown))}, but the splits are {some(splits, 9)}."
        )
    numbers = {}
    for split, (records, total_bytes) in totals.items():
        first = len(base.splits.get(split, ())) if base else 0
        count = shard_count(split, total_bytes, records, options)
        if first + count > MAX_SHARDS:
            raise UsageError(
                f"{split} would have {first + count:,} shards, and the limit is {MAX_SHARDS:,}. "
                "Use a larger --shard-size."
            )
        if first <= FIVE_DIGIT_SHARDS < first + count:
            warnings.append(
                f"{split} gets more than {FIVE_DIGIT_SHARDS:,} shards, so TensorFlow Datasets "
                "cannot read it. A larger --shard-size avoids that."
            )
        if count % options.get("multiple_of", 1):
            warnings.append(
                f"{split} has too few records for --multiple-of: it gets {count:,} shards."
            )
        numbers[split] = range(first, first + count)
    return numbers


def shuffled(digests: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Return the stored order of rows that are sorted by key, from the keys' seeded hashes."""
    order = np.argsort(digests)
    ordered = digests[order]
    if (ordered[1:] == ordered[:-1]).any():  # only then is the slower, stable sort needed
        order = np.argsort(digests, kind="stable")
    return order.astype(np.int32)


def record_sizes(
    found: Candidates, classes: Sequence[str], label: NDArray[np.int32], resize: int | None
) -> Numbers:
    """Estimate each record's bytes. For an image that is stored as it is, to within a few."""
    table = found.table
    weights = np.array(table["size"].to_numpy(), np.int64)
    if resize:
        np.minimum(weights, round(resize * resize * 4 / 3 * _BYTES_PER_RESIZED_PIXEL), out=weights)
    # The numbers in a record take more bytes as they grow, so guess them from a typical image.
    typical = int(np.median(weights[:: len(weights) // 1000 + 1]).clip(0)) if len(weights) else 0
    side = 300 if typical > 10_000 else 100
    labels = [*enumerate(classes), (-1, "")]
    tails = [len(example.tail_of(b"", side, side, 3, number, name)) for number, name in labels]
    wrapping = np.array(tails) + len(example.head_of(typical, tails[0]))
    weights += wrapping.astype(np.int32)[label]
    weights += pc.binary_length(table["key"]).to_numpy()
    weights += frames.HEADER_BYTES + frames.FOOTER_BYTES
    if found.meta:
        weights += meta_sizes(table, found.meta)
    for name in annotation_columns.attachments(found.meta):
        sizes = pc.struct_field(table[META_PREFIX + name], "size")
        weights += pc.add(sizes, example.attachment_wrapping(name)).fill_null(0).to_numpy()
    return weights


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
            wanted = min(wanted, FIVE_DIGIT_SHARDS // multiple * multiple)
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
            if swap := best_swap(held[heavy], held[light], int(totals[heavy] - totals[light])):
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


def best_swap(heavy: Numbers, light: Numbers, gap: int) -> tuple[int, int] | None:
    """Return the two items whose exchange comes nearest to closing `gap`, if any narrows it."""
    largest, smallest = int(heavy.argmax()), int(light.argmin())
    if 0 < 2 * (heavy[largest] - light[smallest]) <= gap:
        return largest, smallest
    givers, takers = np.sort(heavy), np.sort(light)
    above = takers.searchsorted(givers - gap // 2)
    nearest = takers.take(np.array([above - 1, above]), mode="clip")
    left = np.abs(gap - 2 * (givers - nearest))
    side, best = divmod(int(left.argmin()), len(givers))
    if left[side, best] >= gap:
        return None
    return int((heavy == givers[best]).argmax()), int((light == nearest[side, best]).argmax())
