"""Reading the key tables: whole, a row group at a time, or to find one key."""

from __future__ import annotations

import shlex
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from google_crc32c import value as crc32c
from xxhash import xxh3_64_intdigest

from shardkit.errors import DamagedDataset, NotFound
from shardkit.format.index import open_parquet
from shardkit.format.keys import EXCLUDED, part_of
from shardkit.format.manifest import Commit, KeyTable
from shardkit.reading.cache import Cache
from shardkit.reading.manifests import checksum_of
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")

_CACHE_BYTES = 128 << 20
_REQUESTS_AT_ONCE = 128


def check_key_tables(store: Store, commits: Iterable[Commit]) -> None:
    """Check every byte before building on the tables: a page's checksum cannot tell whose it is."""
    for commit in commits:
        for name, table in commit.key_tables.items():
            check_key_table(store, name, table)


def check_key_table(store: Store, name: str, table: KeyTable) -> None:
    with _naming_damage(store, name):
        if checksum_of(store, name, table.whole.bytes + 1) != table.whole:
            raise ValueError("it does not match its checksum")


def commit_keys(
    store: Store, commit: Commit, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """Yield the row groups of one part after another. Only each part is in key order."""
    for name, table in commit.key_tables.items():
        yield from key_batches(store, name, table, columns)


def stored_exclusions(store: Store, commits: Sequence[Commit]) -> set[tuple[str, str]]:
    """Return the (split, key) of all that --exclude has named, here or in a repacked dataset."""
    commits = [c for c in commits if "exclude" in c.options or c.kind == "dataset"]
    check_key_tables(store, commits)
    return {
        (row["split"], row["key"])
        for commit in commits
        for rows in commit_keys(store, commit, ["key", "split", "reason"])
        for row in rows.filter(pc.equal(rows["reason"], EXCLUDED)).to_pylist()
    }


def key_batches(
    store: Store, name: str, table: KeyTable, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """Yield a key table in order, one row group at a time."""
    with _opened(store, name, _footer(store, name, table)) as file:
        for group in range(file.num_row_groups):
            yield _row_group(file, group, columns)


def left_out_rows(store: Store, name: str, table: KeyTable) -> Iterator[pa.Table]:
    """Yield, in order, the key, split, reason and detail of the rows that have no shard.

    The file is closed between row groups, so that hundreds can be read side by side.
    """
    footer = _footer(store, name, table)
    for group in range(footer.num_row_groups):
        with _opened(store, name, footer) as file:
            wanted = _row_group(file, group, ["reason"])["reason"].is_valid()
            if not pc.any(wanted).as_py():
                continue
            rows = _row_group(file, group, ["key", "split", "reason", "detail"]).filter(wanted)
        yield rows


@contextmanager
def _naming_damage(store: Store, name: str) -> Iterator[None]:
    try:
        yield
    except (NotFound, pa.ArrowException, OSError, ValueError) as error:
        fault = "missing" if isinstance(error, NotFound) else "damaged"
        raise DamagedDataset(
            f"{name} is {fault}. Run `shardkit repair {shlex.quote(store.url)}`."
        ) from error


def _footer(store: Store, name: str, table: KeyTable) -> pq.FileMetaData:
    """Check it before Arrow sees it. A damaged one can hide keys, or abort the process."""
    with _naming_damage(store, name):
        size = table.footer.bytes
        data = store.range_reader(name)(table.whole.bytes - size, size + 1)
        if (len(data), crc32c(data)) != table.footer:
            raise ValueError("its footer does not match its checksum")
        return pq.read_metadata(pa.BufferReader(data))


@contextmanager
def _opened(store: Store, name: str, footer: pq.FileMetaData) -> Iterator[pq.ParquetFile]:
    with _naming_damage(store, name), store.open(name) as file:
        yield open_parquet(file, metadata=footer, page_checksum_verification=True)


def _row_group(file: pq.ParquetFile, group: int, columns: Sequence[str] | None) -> pa.Table:
    rows = file.read_row_group(group, columns, use_threads=False)
    if len(rows) != file.metadata.row_group(group).num_rows:  # no checksum covers a page's header
        raise ValueError("a row group has lost rows")
    return rows


class KeyFinder:
    """Finds a key's shard from the row groups' bounds, so a lookup reads one group a commit."""

    def __init__(self, store: Store, commits: Iterable[Commit], split: str) -> None:
        self._store, self._split = store, split
        self._commits = [(c, list(c.key_tables)) for c in commits if c.shards.get(split)]
        self._tables = {n: table for c, _ in self._commits for n, table in c.key_tables.items()}
        self._footers: dict[str, tuple[Any, list[str], list[str]]] = {}
        self._groups: Cache[tuple[str, int], tuple[Any, Any]] = Cache(_CACHE_BYTES)

    def shard_of(self, key: str) -> int | None:
        names = [parts[_part_with(key, commit)] for commit, parts in self._commits]
        self._each(self._footer, [name for name in names if name not in self._footers])
        missing = []
        for name in names:
            _, firsts, lasts = self._footers[name]
            for group in range(bisect_left(lasts, key), bisect_right(firsts, key)):
                if (cached := self._groups.get((name, group))) is None:
                    missing.append((name, group))
                elif (shard := _search(*cached, key)) is not None:
                    return shard
        found = self._each(lambda place: _search(*self._group(*place), key), missing)
        return next((shard for shard in found if shard is not None), None)

    def _each(self, read: Callable[[T], R], items: list[T]) -> list[R]:
        """After a hundred appends, one request after another would take many seconds."""
        if self._store.remote and len(items) > 1:
            return list(map_ahead(read, items, threads=_REQUESTS_AT_ONCE))
        return [read(item) for item in items]

    def _footer(self, name: str) -> None:
        with _opened(self._store, name, _footer(self._store, name, self._tables[name])) as file:
            bounds = [_bounds(file, group) for group in range(file.num_row_groups)]
            firsts, lasts = [first for first, _ in bounds], [last for _, last in bounds]
            self._footers[name] = file.metadata, firsts, lasts

    def _group(self, name: str, group: int) -> tuple[Any, Any]:
        with _opened(self._store, name, self._footers[name][0]) as file:
            rows = _row_group(file, group, ["key", "split", "shard"])
        rows = rows.filter(pc.and_(pc.equal(rows["split"], self._split), rows["shard"].is_valid()))
        columns = rows["key"].combine_chunks(), rows["shard"].combine_chunks()
        return self._groups.add((name, group), columns, rows.nbytes)


def _part_with(key: str, commit: Commit) -> int:
    if len(commit.keys) == 1:
        return 0
    digest = xxh3_64_intdigest(key.encode(errors="replace"), commit.options["seed"])
    return int(part_of(digest, len(commit.keys)))


def _search(keys: pa.Array, shards: pa.Array, key: str) -> int | None:
    row = bisect_left(keys, key, key=pa.LargeStringScalar.as_py)
    return int(shards[row].as_py()) if row < len(keys) and keys[row].as_py() == key else None


def _bounds(file: pq.ParquetFile, group: int) -> tuple[str, str]:
    statistics = file.metadata.row_group(group).column(0).statistics
    if statistics is not None and statistics.has_min_max:
        return statistics.min, statistics.max
    keys = _row_group(file, group, ["key"])["key"]  # Parquet keeps no bounds for very long keys
    return keys[0].as_py(), keys[-1].as_py()
