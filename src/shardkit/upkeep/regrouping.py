"""Bringing together the rows that share a value, when there are more rows than memory holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa

from shardkit.commit.work_files import unique
from shardkit.sources import columns
from shardkit.stages.shelf import Section, Shelf
from shardkit.storage.threads import bundles

PART_ROWS = 4_000_000  # at a few hundred bytes each

Regroup = Callable[[Iterable[pa.Table], str], Iterator[pa.Table]]
"""Yields the same rows, such that those with one value in a column are all in one table.

Without nulls in the column, table n of any call has the same values.
"""


@contextmanager
def regrouping(rows: int) -> Iterator[Regroup]:
    """Give a `Regroup` for this many rows. Past one part, it needs the temporary folder."""
    if rows <= PART_ROWS:
        yield in_memory
        return
    shelf = Shelf.on_this_machine(unique())
    try:
        yield partial(_through_files, shelf, -(-rows // PART_ROWS))
    finally:
        shelf.clear()


def in_memory(tables: Iterable[pa.Table], column: str) -> Iterator[pa.Table]:
    yield pa.concat_tables(tables)


def _through_files(
    shelf: Shelf, parts: int, tables: Iterable[pa.Table], column: str
) -> Iterator[pa.Table]:
    piles: list[list[Section]] = []
    for bundle in bundles(tables, len, PART_ROWS // 4, PART_ROWS):
        rows = pa.concat_tables(bundle).combine_chunks()
        if rows[column].null_count:  # these share nothing
            yield rows.filter(rows[column].is_null())
            rows = rows.filter(rows[column].is_valid())
        part = (columns.hashes(rows[column], 0) % np.uint64(parts)).astype(np.uint16)
        ends = np.bincount(part, minlength=parts).cumsum()[:-1]
        piles.append(shelf.put(map(rows.take, np.split(np.argsort(part, kind="stable"), ends))))
    yield from map(shelf.joined, zip(*piles, strict=True))
    shelf.remove(pile[0] for pile in piles)
