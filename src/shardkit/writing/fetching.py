"""The bytes of planned images, from files or from another dataset's shards."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from shardkit.sources.dataset import fetch_records
from shardkit.storage import Access, Unavailable, open_store


def fetch_rows(
    root: str, access: Access, batches: Iterable[pa.Table]
) -> Generator[bytes | Unavailable]:
    """Yield the image of each row, in order. Rows have the columns of a key table, or a subset."""
    remaining = iter(batches)
    if (first := next(remaining, None)) is None:
        return
    store, tables = open_store(root, access), chain([first], remaining)
    if "offset" in first.column_names and first["offset"].null_count == 0:
        yield from fetch_records(store, _rows(tables, "path", "offset", "size", "version"))
    else:
        yield from store.fetch(_rows(tables, "key", "size", "version"))


def _rows(tables: Iterable[pa.Table], *names: str) -> Iterator[Any]:
    for table in tables:
        yield from zip(*(table[name].to_numpy().tolist() for name in names), strict=True)
