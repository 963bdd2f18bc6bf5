"""The rows of many shards' indexes as one table, a row per record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import accumulate

import numpy as np
import pyarrow as pa

from shardkit.format.manifest import Manifest
from shardkit.progress import Progress
from shardkit.reading.shards import Shards
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead


def every_shard(manifest: Manifest) -> dict[str, Sequence[int]]:
    return {split: range(len(shards)) for split, shards in manifest.splits.items()}


def read_index_rows(
    store: Store,
    manifest: Manifest,
    chosen: Mapping[str, Sequence[int]],
    columns: Sequence[str],
    display: Progress,
) -> pa.Table:
    """Return `columns` of the chosen shards' indexes, and two more.

    `split` is a position in the manifest's splits, and `position` the record's place in that split.
    """
    places = []
    for code, (split, entries) in enumerate(manifest.splits.items()):
        shards = Shards(store, manifest, split)
        starts = [0, *accumulate(entry.records for entry in entries)]
        places += [(shards, code, number, starts[number]) for number in chosen.get(split, ())]

    def read(place: tuple[Shards, int, int, int]) -> pa.Table:
        shards, code, number, start = place
        index = shards.table(number, columns)
        values = {name: _as_large_text(index[name]) for name in columns}
        split = np.full(len(index), code, np.int32)
        return pa.table({**values, "split": split, "position": start + np.arange(len(index))})

    display.stage("Reading indexes", len(places), "shards")
    tables = []
    with closing(map_ahead(read, places, threads=32 if store.remote else 4)) as indexes:
        for table in indexes:
            tables.append(table)
            display.advance(1)
    return pa.concat_tables(tables)


def _as_large_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow's ordinary string type holds only 2 GB a column, and the keys may be more."""
    return column.cast(pa.large_string()) if column.type == pa.string() else column
