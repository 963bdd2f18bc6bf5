"""Where some of a shard's records lie, from a small part of its index.

A rank that needs a few hundred tiny records should not fetch an index of megabytes. It fetches the
footer, and two columns of the row groups that it needs. No checksum covers those parts, so they
are trusted only to say where to read: each frame found there has its own checksum, and tells its
own key and label.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardkit.errors import NotFound
from shardkit.format import layout
from shardkit.format.index import SCHEMA, max_index_bytes, open_parquet
from shardkit.reading.shards import Shards

_COLUMNS = ["offset", "length"]  # side by side in each row group


def read_offsets(
    shards: Shards, shard: int, rows: NDArray[np.int64]
) -> dict[str, NDArray[np.int64]] | None:
    """Return the `offset` and `length` of rising rows, or None if the index seems damaged."""
    try:
        found = _read(shards, shard, rows)
    except (NotFound, pa.ArrowException, OSError, ValueError, IndexError):
        return None
    size = shards.entries[shard].data.bytes
    starts, ends = found["offset"], found["offset"] + found["length"]
    bounds = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [size]])

    return found if np.all(np.diff(bounds) >= 0) else None


def _read(shards: Shards, shard: int, rows: NDArray[np.int64]) -> dict[str, Any]:
    entry = shards.entries[shard]
    size = min(entry.index.bytes, max_index_bytes(entry.records))
    read = shards.store.range_reader(layout.index_name(shards.split, shard))
    sparse = pa.allocate_buffer(size)  # the file, with only the fetched parts filled in
    view = memoryview(sparse).cast("B")

    def fetch(start: int, stop: int) -> None:
        if not 0 <= start < stop <= size:
            raise ValueError("a part lies outside the file")
        view[start:stop] = read(start, stop - start)

    guess = min(size, 3000 + entry.records // 4)  # a row group of 4,096 adds about 900 bytes
    fetch(size - guess, size)
    if (footer := int.from_bytes(view[-8:-4], "little") + 8) > guess:
        fetch(size - footer, size - guess)
    metadata = pq.read_metadata(pa.BufferReader(sparse[size - footer :]))
    counts = np.array([metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)])
    if counts.sum() != entry.records:
        raise ValueError("it has another number of rows")
    ends = counts.cumsum()
    groups = ends.searchsorted(rows, "right")
    file, parts = open_parquet(pa.BufferReader(sparse), metadata=metadata), []
    for group in np.unique(groups).tolist():
        first, last = (metadata.row_group(group).column(SCHEMA.names.index(n)) for n in _COLUMNS)
        fetch(first.data_page_offset, last.data_page_offset + last.total_compressed_size)
        table = file.read_row_group(group, _COLUMNS, use_threads=False)
        parts.append(table.take(rows[groups == group] - (ends[group] - counts[group])))
    found = pa.concat_tables(parts)
    return {name: found.column(n).to_numpy().astype(np.int64) for n, name in enumerate(_COLUMNS)}
