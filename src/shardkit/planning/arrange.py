"""Laying a draft's images out in shards: a pure function of their keys, sizes and the options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format import example, frames
from shardkit.format.keys import META_PREFIX
from shardkit.format.layout import MAX_SHARDS
from shardkit.format.manifest import Manifest
from shardkit.planning import balance
from shardkit.planning.draft import Draft
from shardkit.sources import columns
from shardkit.text import some

_BYTES_PER_RESIZED_PIXEL = 0.45  # photos at quality 95


class Placed(NamedTuple):
    split: str
    number: int
    rows: NDArray[np.int32]  # of the draft, in stored order
    bytes: int  # estimated


def shuffled(digests: NDArray[np.uint64]) -> NDArray[np.int32]:
    """Return the stored order of rows that are sorted by key, from the keys' seeded hashes."""
    order = np.argsort(digests)
    ordered = digests[order]
    if (ordered[1:] == ordered[:-1]).any():  # only then is the slower, stable sort needed
        order = np.argsort(digests, kind="stable")
    return order.astype(np.int32)


def arrange(draft: Draft, options: Mapping[str, Any], base: Manifest | None) -> list[Placed]:
    found = draft.found
    wanted = options.get("num_shards")
    if isinstance(wanted, Mapping) and not base and (unknown := set(wanted) - set(found.splits)):
        raise UsageError(
            f"--num-shards names {some(sorted(unknown))}, but the splits are "
            f"{some(found.splits, 9)}."
        )
    order = shuffled(columns.hashes(found.table["key"], options["seed"]))
    weights = _weights(draft, options.get("resize"))
    live = np.where(found.reason < 0, found.split, -1)[order]
    placed = []
    for code, split in enumerate(found.splits):
        if len(rows := order[live == code]):
            first = len(base.splits.get(split, ())) if base else 0
            placed += _place(split, first, rows, weights, options, found.warnings)
    return placed


def _place(
    split: str,
    first: int,
    rows: NDArray[np.int32],
    weights: balance.Numbers,
    options: Mapping[str, Any],
    warnings: list[str],
) -> list[Placed]:
    count = balance.shard_count(split, int(weights[rows].sum()), len(rows), options)
    if first + count > MAX_SHARDS:
        raise UsageError(
            f"{split} would have {first + count:,} shards, and the limit is {MAX_SHARDS:,}. Use a "
            "larger --shard-size."
        )
    if count % options.get("multiple_of", 1):
        warnings.append(f"{split} has too few records for --multiple-of: it gets {count:,} shards.")
    shard = balance.deal(weights[rows], count)
    groups = np.split(rows[np.argsort(shard, kind="stable")], np.cumsum(np.bincount(shard))[:-1])
    return [Placed(split, first + n, g, int(weights[g].sum())) for n, g in enumerate(groups)]


def _weights(draft: Draft, resize: int | None) -> balance.Numbers:
    """Estimate each record's bytes. For an image that is stored as it is, to within a few."""
    table = draft.found.table
    weights = np.array(table["size"].to_numpy(), np.int64)
    if resize:
        np.minimum(weights, round(resize * resize * 4 / 3 * _BYTES_PER_RESIZED_PIXEL), out=weights)
    typical = int(np.median(weights[:: len(weights) // 1000 + 1]).clip(0)) if len(weights) else 0
    side = 300 if typical > 10_000 else 100
    labels = [*enumerate(draft.classes), (-1, "")]
    tails = [len(example.tail_of(b"", side, side, 3, label, name)) for label, name in labels]
    wrapping = np.array(tails) + len(example.head_of(typical, tails[0]))
    weights += wrapping.astype(np.int32)[draft.label]
    weights += pc.binary_length(table["key"]).to_numpy()
    weights += frames.HEADER_BYTES + frames.FOOTER_BYTES
    if draft.meta:
        names = [META_PREFIX + name for name in draft.meta]
        values = (
            len(meta)
            for rows in columns.slices(table.select(names))
            for meta in example.encode_meta_rows(rows, draft.meta)
        )
        weights += np.fromiter(values, np.int32, len(weights))
    return weights
