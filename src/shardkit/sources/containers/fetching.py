"""The bytes of members, by the columns of members.py."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import NotFound, ShardkitError, StorageError
from shardkit.options import PackOptions
from shardkit.sources import columns
from shardkit.sources.containers import zips
from shardkit.sources.containers.listing import Containers, listing_of, members_of
from shardkit.sources.containers.members import Member, Reading, content_version
from shardkit.sources.containers.names import Inside
from shardkit.sources.containers.spool import Spool
from shardkit.storage import WORK, Access, Store, Unavailable, escape_name, is_remote, open_store
from shardkit.storage.local.files import OpenFile
from shardkit.storage.local.ranges import is_known_cached
from shardkit.storage.store import Range
from shardkit.storage.threads import map_ahead
from shardkit.text import format_size, some

MAX_LIST_BYTES = 2 * 10**9  # of a list inside an archive

_READ_AHEAD = 16 << 20
_REQUESTS = 64
_PROBES = 32
_GONE = Unavailable("missing", "no container holds it")


def fetch_members(access: Access, batches: Iterable[pa.Table]) -> Generator[bytes | Unavailable]:
    """Yield the image of each row, in order.

    A damaged member of a zip is `Unavailable`, and costs only that image. Any other member was
    sound when it was listed, so a difference is an error.
    """
    rest = iter(batches)
    for batch in rest:
        if "field" in batch.column_names and batch["field"].null_count < len(batch):
            with TemporaryDirectory(prefix="shardkit-") as folder:
                rows = pa.concat_tables(chain([batch], rest))
                yield from _fetch(access, _spooled(rows, Spool(folder, "spool", access)))
        else:
            yield from _fetch(access, batch)


def _spooled(rows: pa.Table, spool: Spool) -> pa.Table:
    """Read the containers again for the rows that were listed without a spool, and only those."""
    unplaced = rows.filter(rows["field"].is_valid())
    tables, wanted = [], set(unplaced["version"].to_pylist())
    largest = pc.max(unplaced["size"]).as_py()
    for location, field in _distinct(unplaced, "holder", "field"):
        reading = Reading(spool.access, field or None, max_bytes=largest)
        found = (
            Member("", member.size, member.data)
            for member in members_of(location, reading)
            if member.data is not None and content_version(member.data) in wanted
        )
        tables.append(listing_of(found, None, reading, spool))
    listed, placed = pa.concat_tables(tables), rows["start"].is_valid()
    at = pc.index_in(rows["version"], listed["version"])
    for name, kind in (("holder", pa.string()), ("start", pa.int64())):
        values = pc.if_else(placed, rows[name].cast(kind), listed[name].take(at).cast(kind))
        rows = columns.with_column(rows, name, values)
    return rows


def _distinct(rows: pa.Table, *names: str) -> list[tuple[str, ...]]:
    return sorted(set(zip(*(rows[name].to_pylist() for name in names), strict=True)))


def _fetch(access: Access, rows: pa.Table) -> Iterator[bytes | Unavailable]:
    """The holders may lie on disk and in buckets, so each store reads its own share ahead."""
    numbers, holders = columns.codes(rows["holder"])
    homes = [_home(holder) for holder in holders]
    starts, sizes, versions = (rows[name].to_pylist() for name in ("start", "size", "version"))
    spans = rows["span"].to_pylist() if "span" in rows.column_names else [None] * len(rows)
    listed = list(zip(numbers.tolist(), starts, sizes, versions, spans, strict=True))
    with ExitStack() as stack:
        streams = {}
        for root in {root for root, _ in homes}:
            ranges = [
                (homes[n][1], start, span or size)
                for n, start, size, _, span in listed
                if start is not None and size and homes[n][0] == root
            ]
            streams[root] = stack.enter_context(closing(_read(open_store(root, access), ranges)))
        for n, start, size, version, span in listed:
            if start is None or not size:
                yield _GONE if size else b""
                continue
            try:
                data = next(streams[homes[n][0]])
            except NotFound:
                raise _lost(holders[n], "is gone") from None
            if span:
                if len(data) < span:
                    raise _lost(holders[n], "has been cut short")
                yield zips.unzipped(data, size, version)
            elif content_version(data) == version:
                yield data
            else:
                raise _lost(holders[n], f"has changed at byte {start:,} since it was listed")


def _read(store: Store, ranges: list[Range]) -> Generator[bytes]:
    if not store.remote and _are_cached(store, ranges):
        # Threads that read ahead would then cost a thumbnail five times what its read does.
        reader = lru_cache(maxsize=32)(store.range_reader)
        return (reader(name)(start, length) for name, start, length in ranges)
    if not store.remote:
        return store.read_ranges(ranges, ahead=_READ_AHEAD)
    # Each image is a request, so many more must be in flight than for the blocks of a shard.
    return map_ahead(
        lambda one: store.range_reader(one[0])(one[1], one[2]),
        ranges,
        threads=_REQUESTS,
        budget=4 * _READ_AHEAD,
        cost=lambda one: max(one[2], _READ_AHEAD // _REQUESTS),
    )


def _are_cached(store: Store, ranges: list[Range]) -> bool:
    """Judge by a few of the ranges, which lie all over their files."""
    few = ranges[:: len(ranges) // _PROBES + 1]
    with suppress(StorageError):  # which the read meets again, in its turn
        return all(is_known_cached(OpenFile(store.locate(name), None), at) for name, at, _ in few)
    return False


def _home(location: str) -> tuple[str, str]:
    """Divide a location into the root of its disk or bucket, and its name there."""
    if not is_remote(location):
        return "/", location[1:]
    bucket, _, name = location.removeprefix("gs://").partition("/")
    return f"gs://{bucket}", name


def _lost(holder: str, fault: str) -> StorageError:
    if f"/{WORK}/" in holder:
        return StorageError(
            f"The temporary file {holder} {fault}. Delete {posixpath.dirname(holder)}, and run the "
            "same command with --restart."
        )
    return StorageError(
        f"{holder} {fault}. Put it back as it was and run the same command again, or add --restart."
    )


def read_member(inside: Inside, options: PackOptions) -> bytes:
    """Return a file in an archive, such as a list. Its path may leave out a wrapping folder."""
    reading = replace(Reading.of(options), max_bytes=MAX_LIST_BYTES)
    return _read_member(inside, reading, Containers.at([inside.archive], reading).signature())


@lru_cache(maxsize=1)  # a pack reads its list several times, and each would be a pass over a tar
def _read_member(inside: Inside, reading: Reading, _signature: str) -> bytes:
    path, where = escape_name(os.fsencode(inside.path)), "/".join(inside)
    table = Containers.at([inside.archive], reading).listing()
    table = table.filter(pc.ends_with(table["name"], posixpath.splitext(path)[1]))
    names = table["name"].to_pylist()
    found = [n for n, name in enumerate(names) if name == path]
    found = found or [n for n, name in enumerate(names) if name.partition("/")[2] == path]
    if len(found) != 1:
        raise ShardkitError(
            f"{inside.archive} has {len(found) or 'no'} files named {inside.path}. Give one of "
            f"those that it has: {some(sorted(set(names)), 8) or 'none of that kind'}."
        )
    if table["size"][found[0]].as_py() > MAX_LIST_BYTES:
        raise ShardkitError(f"{where} is over {format_size(MAX_LIST_BYTES)}. Unpack that one file.")
    [data] = fetch_members(reading.access, [table.take(found)])
    if isinstance(data, Unavailable):
        raise ShardkitError(f"{where} cannot be read: {data.detail}.")
    return data
