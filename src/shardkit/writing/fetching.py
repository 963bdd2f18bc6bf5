"""The bytes of planned images, fetched by where they lie and whatever the kind of source.

A row says where in four columns, which `sources/base.py` defines: `path`, `offset`, `size` and
`version`. An image is either a whole file or a range of one. One that lies in an archive or the
like has the columns of `sources/containers/members.py` instead.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from itertools import chain, groupby, tee
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import DamagedDataset, NotFound
from shardkit.sources.containers.fetching import fetch_members
from shardkit.sources.containers.members import content_version
from shardkit.sources.containers.names import inside_archive
from shardkit.storage import Access, Store, Unavailable, open_store, unescape_name

_READ_AHEAD = 16 << 20


def fetch_rows(
    root: str, access: Access, batches: Iterable[pa.Table]
) -> Generator[bytes | Unavailable]:
    """Yield the image of each row, in order, reading ahead.

    A whole file that is gone or has changed is `Unavailable`, and costs only that image. A bad
    range is an error, since the file that holds it is damaged and has many more.
    """
    rest = iter(batches)
    if (first := next(rest, None)) is None:
        return
    store, batches = open_store(root, access), chain([first], rest)
    if "holder" in first.column_names:
        yield from fetch_members(access, batches)
        return
    stretches = chain.from_iterable(map(_stretches, batches))
    for whole, tables in groupby(stretches, lambda rows: rows["offset"].null_count > 0):
        if whole:
            yield from store.fetch(_tuples(tables, "path", "size", "version"))
        else:
            yield from _ranges(store, _tuples(tables, "path", "offset", "size", "version"))


def is_reachable(root: str, access: Access) -> bool:
    """Tell a source that has lost some files from one that is not mounted."""
    return bool(open_store(root, access).children("", 1) or inside_archive(root, access))


def _stretches(batch: pa.Table) -> Iterator[pa.Table]:
    """Fill in the four columns, and cut the batch where it changes between files and ranges."""
    key, present = batch["key"], batch.column_names
    path = pc.coalesce(batch["path"].cast(key.type), key) if "path" in present else key
    offset = batch["offset"] if "offset" in present else pa.nulls(len(batch), pa.int64())
    rows = pa.table(
        {"path": path, "offset": offset, "size": batch["size"], "version": batch["version"]}
    )
    start = 0
    for end in pc.run_end_encode(rows["offset"].combine_chunks().is_null()).run_ends.to_pylist():
        yield rows[start:end]
        start = end


def _tuples(tables: Iterable[pa.Table], *names: str) -> Iterator[Any]:
    for table in tables:
        yield from zip(*(table[name].to_numpy().tolist() for name in names), strict=True)


def _ranges(store: Store, rows: Iterable[tuple[str, int, int, int]]) -> Generator[bytes]:
    asked, expected = tee(rows)
    ranges = ((_file_name(path), offset, size) for path, offset, size, _ in asked)
    advice = f"If {store.url} is a dataset, run `shardkit verify` and `shardkit repair` on it."
    try:
        with closing(store.read_ranges(ranges, ahead=_READ_AHEAD)) as images:
            for image, (path, offset, size, version) in zip(images, expected, strict=True):
                if len(image) != size or version not in (0, content_version(image)):
                    raise DamagedDataset(f"{path} is damaged at byte {offset:,}. {advice}")
                yield image
    except NotFound as error:
        raise DamagedDataset(f"{error} {advice}") from error


@lru_cache(maxsize=4096)
def _file_name(path: str) -> str:
    return os.fsdecode(unescape_name(path))
