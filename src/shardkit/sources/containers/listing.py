"""From containers to their listing, with the members that need it put in the spool on the way."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardkit.errors import NotFound, ShardkitError
from shardkit.sources import columns
from shardkit.sources.base import Inventory, check_count
from shardkit.sources.containers import tars, zips
from shardkit.sources.containers.members import (
    LINK,
    SCHEMA,
    Member,
    Reading,
    content_version,
    replaced,
)
from shardkit.sources.containers.names import format_of, shared_steps
from shardkit.sources.containers.spool import SEGMENT_BYTES, Spool
from shardkit.sources.containers.streams import is_compressed, open_container
from shardkit.sources.folder import matching_files
from shardkit.storage import Stat, escape_name, is_remote, listing, open_file, relative_to
from shardkit.storage.threads import bundles, map_ahead
from shardkit.text import format_size

_BATCH_MEMBERS = 16_384
_CHUNK = 16_384
_MAX_LINK_STEPS = 8


@dataclass
class Containers:
    """The files of one source. It does the listing for a `Source`, each file in one task."""

    files: Sequence[str]
    folder: str  # that holds all of them, and any file that their globs may match later
    reading: Reading
    spool: Spool | None = None  # None in a run that only reads

    @classmethod
    def at(cls, sources: Sequence[str], reading: Reading) -> Containers:
        """Find the files that these paths and globs name."""
        found = (matching_files(source, reading.access, "source") for source in sources)
        files = sorted({file for files in found for file in files})
        steps = shared_steps([*files, *sources])
        if (folder := "/".join(steps) or "/") == "gs:/" or not steps:
            raise ShardkitError(
                f"{files[0]} and {files[-1]} share no folder or bucket. Pack one, and add the "
                "other with --append."
            )
        return cls(files, folder, reading)

    def names(self, root: str | None = None) -> list[str]:
        """Return the files as keys would spell them, relative to `root` or to their folder."""
        below = (relative_to(file, root or self.folder) for file in self.files)
        return [escape_name(os.fsencode(name or "")) for name in below]

    @cached_property
    def _stats(self) -> list[Stat]:
        def stat(location: str) -> Stat:
            store, name = open_file(location, self.reading.access)
            if (found := store.stat(name)) is None:
                raise NotFound(f"{location} does not exist.")
            return found

        return list(map_ahead(stat, self.files, threads=16))

    def signature(self) -> str:
        return xxhash.xxh3_128_hexdigest(ascii((self.files, self._stats)).encode())

    def notices(self) -> list[str]:
        """Say how much temporary storage the listing will fill, from the sizes of the files."""
        if not self.spool or not (size := self._spooled_bytes()):
            return []
        free = ""
        if not is_remote(dest := self.spool.dest):
            there = next(path for path in (Path(dest), *Path(dest).parents) if path.exists())
            free = f" That disk has {format_size(shutil.disk_usage(there).free)} free."
        return [
            f"These images cannot be read in place. Until the commit, they need about "
            f"{format_size(size)} in {self.spool.location}, besides the shards.{free}"
        ]

    def _spooled_bytes(self) -> int:
        def needs_spool(location: str) -> bool:
            if (kind := format_of(location)) in ("zip", "parquet"):
                return kind == "parquet"
            with open_container(location, self.reading.access) as file:
                return is_compressed(file.read(16))

        # One file of each ending speaks for all, which saves a request for each.
        endings = [file.rpartition(".")[2].strip("0123456789-of") for file in self.files]
        needs = {e: needs_spool(f) for e, f in dict(zip(endings, self.files, strict=True)).items()}
        return sum(s.size for s, ending in zip(self._stats, endings, strict=True) if needs[ending])

    def parts(self, count: int) -> list[Any]:
        groups = min(len(self.files), 8 * count)
        return [range(start, len(self.files), groups) for start in range(groups)]

    def list_part(self, part: Iterable[int]) -> pa.Table:
        """Leave out the columns that have only nulls, which would take room on their way."""
        tables = ((number, self._listing(number)) for number in part)
        table = pa.concat_tables(
            replaced(t, "file", _repeated(n, pa.int32(), len(t))) for n, t in tables
        )
        pa.default_memory_pool().release_unused()
        return table.select(
            [n for n in SCHEMA.names if n == "name" or table[n].null_count < len(table)]
        )

    def listing(self) -> pa.Table:
        """List all files in this process."""
        return self.joined([self.list_part(range(len(self.files)))])

    def _listing(self, number: int) -> pa.Table:
        """List one file. After a kill, one that was read to its end is not read again."""
        location, spool = self.files[number], self.spool
        if format_of(location) == "zip":
            found = zips.listing_columns(location, self.reading)
            holder = columns.named(np.zeros(len(found["name"]), np.int32), [location])
            return _with_links_followed(_table({**found, "holder": holder}))
        asked = ascii((location, self._stats[number], self.reading, spool))
        receipt = f"listing-{xxhash.xxh3_128_hexdigest(asked.encode())}"
        if spool and (saved := spool.load(receipt)):
            return pa.ipc.open_stream(saved).read_all()
        members = members_of(location, self.reading)
        table = _with_links_followed(listing_of(members, location, self.reading, spool))
        spooled = any(holder != location for holder in columns.codes(table["holder"])[1])
        if spool and (spooled or self._stats[number].size > SEGMENT_BYTES):
            spool.save(receipt, _serialized(table))
        return table

    def joined(self, listings: Iterable[pa.Table]) -> pa.Table:
        """Return one listing in the order of the files, whichever part came first."""
        table = pa.concat_tables([SCHEMA.empty_table(), *map(_completed, listings)])
        files = table["file"].to_numpy()
        edges = [0, *(np.flatnonzero(np.diff(files)) + 1).tolist(), len(files)]
        runs = sorted(zip(files[edges[:-1]] if len(files) else [0], edges, edges[1:], strict=False))
        return pa.concat_tables(table[start:end] for _, start, end in runs)

    def add_forecast(self, inventory: Inventory) -> None:
        """Have a dry run say exactly what the real one would put in temporary storage."""
        if "field" in (table := inventory.table).column_names:  # which only a dry run shows
            size = pc.sum(table["size"].filter(table["field"].is_valid()), min_count=0).as_py()
            inventory.warnings.append(
                f"These images cannot be read in place. Until the commit, a pack needs "
                f"{format_size(size)} for them in the destination, besides the shards."
            )


def members_of(location: str, reading: Reading) -> Iterator[Member]:
    """Read any container but a zip from start to end."""
    if (kind := format_of(location)) == "tar":
        return tars.members(location, reading)
    from shardkit.sources.containers import parquet, tfrecords  # they load the readers of lists

    return (parquet.members if kind == "parquet" else tfrecords.members)(location, reading)


def listing_of(
    members: Iterable[Member], location: str | None, reading: Reading, spool: Spool | None
) -> pa.Table:
    """List the members of the container at `location`, or of none."""
    batches = bundles(members, lambda member: len(member[2] or b""), SEGMENT_BYTES, _BATCH_MEMBERS)
    listed = partial(_batch_listing, location, reading, spool)
    tables, count = [SCHEMA.empty_table()], 0
    # A thread waits for each segment to be stored, while this one reads the next.
    with closing(map_ahead(listed, batches, threads=1)) as results:
        for table in results:
            tables.append(table)
            check_count((count := count + len(table)) // 4)  # an image may have three side files
    return pa.concat_tables(tables)


def _batch_listing(
    location: str | None, reading: Reading, spool: Spool | None, batch: list[Member]
) -> pa.Table:
    names, sizes, contents, offsets, texts, problems = zip(*batch, strict=True)
    starts, holders = list(offsets), [location] * len(batch)
    fields: list[str | None] = [None] * len(batch)
    homeless = [n for n, data in enumerate(contents) if starts[n] is None and data is not None]
    if spool and homeless:
        segment = spool.store([contents[n] for n in homeless])
        for n, start in zip(homeless, segment.starts, strict=True):
            starts[n], holders[n] = start, segment.location
    elif location:
        for n in homeless:
            fields[n] = reading.image_column or ""
    versions = [0 if data is None else content_version(data) for data in contents]
    return _table(
        {"name": names, "size": sizes, "version": versions, "problem": problems}
        | {"holder": holders, "start": starts, "field": fields, "text": texts}
    )


def _table(values: dict[str, Any]) -> pa.Table:
    given = pa.table(values, schema=pa.schema(map(SCHEMA.field, values)))
    return _completed(
        given.select([n for n in values if given[n].null_count < len(given) or n == "name"])
    )


def _completed(table: pa.Table) -> pa.Table:
    """Add the columns that a listing lacks."""
    arrays = [
        table[name] if name in table.column_names else _repeated(None, kind, len(table))
        for name, kind in zip(SCHEMA.names, SCHEMA.types, strict=True)
    ]
    return pa.table(arrays, schema=SCHEMA)


def _repeated(value: int | None, kind: pa.DataType, count: int) -> pa.ChunkedArray:
    """Return a column of one value, whose chunks all share one piece of memory."""
    chunk = _nulls(kind) if value is None else pa.repeat(pa.scalar(value, kind), min(count, _CHUNK))
    return pa.chunked_array([chunk[: count - at] for at in range(0, count, _CHUNK)], kind)


@cache
def _nulls(kind: pa.DataType) -> pa.Array:
    return pa.nulls(_CHUNK, kind)


def _serialized(table: pa.Table) -> bytes:
    buffer, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(buffer, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(buffer.getvalue())


def _with_links_followed(table: pa.Table) -> pa.Table:
    """Give each link the row of the member that it names. The file system is never asked."""
    for _ in range(_MAX_LINK_STEPS):
        if not (links := columns.flags(pc.equal(table["problem"], LINK))).any():
            return table
        targets = pc.index_in(table["text"].filter(links).cast(pa.large_string()), table["name"])
        rows = np.arange(len(table))
        found = targets.fill_null(-1).to_numpy()
        if (found < 0).all():
            break
        rows[links] = np.where(found < 0, rows[links], found)
        table = replaced(table.take(rows), "name", table["name"])
    dead = pc.equal(table["problem"], LINK).fill_null(False)
    table = replaced(table, "text", pc.if_else(dead, None, table["text"]))  # a target is no content
    return replaced(table, "problem", pc.if_else(dead, listing.DANGLING_LINK, table["problem"]))
