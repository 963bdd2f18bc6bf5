"""A shard's indexes made again from the shard."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import pyarrow as pa
from google_crc32c import extend
from xxhash import xxh3_128_digest

from shardkit import images
from shardkit.format import frames, index, layout
from shardkit.format.manifest import Checksum
from shardkit.reading.shards import Shards
from shardkit.text import counted
from shardkit.upkeep.checks import walk_frames
from shardkit.upkeep.repair.source import CommitSource
from shardkit.upkeep.repair.staging import CannotRebuild, Staging
from shardkit.writing.sinks import write_parquet

UNKNOWN_NOTE = "converted"

_ROWS_PER_GROUP = 4096  # as a pack writes them, so that the bytes usually come out the same
_NOT_SOUND = "its shard does not match the manifest. Run the repair again, without --quick"


def scan_shard(shards: Shards, number: int) -> pa.Table:
    """Return the index of a shard that matches its checksum, with no groups and no notes."""
    offset = crc = 0

    def rows() -> Iterator[tuple[Any, ...]]:
        nonlocal offset, crc
        for frame in walk_frames(shards.store, shards.name(number)):
            if frame is None or (held := frames.contents_of(frame)) is None:
                raise CannotRebuild(_NOT_SOUND)
            image = frame[held.image_start : held.image_end]
            place = offset, len(frame), offset + held.image_start, len(image)
            offset, crc = offset + len(frame), extend(crc, frame)
            sums = crc, xxh3_128_digest(image)
            yield held.key, held.label, *place, held.width, held.height, *sums, None, None

    remaining, batches = rows(), []
    while batch := list(islice(remaining, _ROWS_PER_GROUP)):
        batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=index.SCHEMA))
    if (offset, crc) != shards.entries[number].data:
        raise CannotRebuild(_NOT_SOUND)
    return pa.Table.from_batches(batches, index.SCHEMA)


def rebuild_index(
    staging: Staging, shards: Shards, number: int, source: CommitSource, rows: pa.Table | None
) -> tuple[pa.Table, Checksum]:
    """Install a Parquet index, whose checksum the caller must record if it is a new one.

    A shard holds neither groups nor notes: they come from `rows`, those of the key table.
    """
    name, table = layout.index_name(shards.split, number), scan_shard(shards, number)
    if rows is not None:
        if rows["key"].to_pylist() != table["key"].to_pylist():
            raise CannotRebuild("its shard and the key table name different records")
        table = _with(table, "group", rows["group"].to_pylist())
    if source.commit.converted:
        notes, unknown = _notes(
            table, source.stand_in_rows(table) if rows is None else rows, source
        )
        table = _with(table, "note", notes)
        if unknown:
            staging.warnings.append(
                f"{name}: without the source, the notes of {counted(unknown, 'record')} say "
                f'only "{UNKNOWN_NOTE}".'
            )
    staged = staging.new_name()
    groups = (table.slice(at, _ROWS_PER_GROUP) for at in range(0, len(table), _ROWS_PER_GROUP))
    checksum = write_parquet(staging.store, staged, index.SCHEMA, groups, index.PARQUET_OPTIONS)
    if rows is None and checksum != shards.entries[number].index:
        staging.warnings.append(
            f"{name}: its key table was damaged too, so any groups that it had are lost, "
            "and any notes that the source does not give."
        )
    staging.install(staged, name)
    return table, checksum


def rebuild_idx(staging: Staging, shards: Shards, number: int, table: pa.Table) -> Checksum:
    """Install the text index, made from the rows of a sound Parquet one."""
    staged, checksum = staging.write([index.idx_lines(table)])
    staging.install(staged, layout.idx_name(shards.split, number))
    return checksum


def _with(table: pa.Table, name: str, values: list[str | None]) -> pa.Table:
    at = index.SCHEMA.get_field_index(name)
    return table.set_column(at, index.SCHEMA.field(at), pa.array(values, pa.string()))


def _notes(table: pa.Table, rows: pa.Table, source: CommitSource) -> tuple[list[str | None], int]:
    """Convert the source files again to learn what was done. Also count where that fails."""
    digests, known = table["content_hash"].to_pylist(), {}
    with suppress(CannotRebuild), closing(source.verdicts(rows)) as verdicts:
        for row, verdict in enumerate(verdicts):
            if (
                isinstance(verdict, images.Accepted)
                and xxh3_128_digest(verdict.data) == digests[row]
            ):
                known[row] = verdict.note
    # Where the source cannot tell, a size other than the file's still shows a conversion.
    resized = table["image_length"].to_numpy() != rows["size"].to_numpy()
    guessed = {row: UNKNOWN_NOTE for row in resized.nonzero()[0].tolist() if row not in known}
    done = known | guessed
    notes = [
        ", ".join(filter(None, (earlier, done.get(row)))) or None
        for row, earlier in enumerate(rows["note"].to_pylist())
    ]
    return notes, len(guessed)
