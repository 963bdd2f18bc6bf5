"""Checking one file against the manifest's checksum, and finding a shard's damaged records."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

import numpy as np
from google_crc32c import value as crc32c

from shardkit.errors import DamagedDataset, NotFound, StorageError
from shardkit.format import frames, layout
from shardkit.format.manifest import Checksum
from shardkit.reading.index import Block, Index
from shardkit.reading.manifests import checksum_of
from shardkit.reading.shards import Shards
from shardkit.storage import Stat, Store
from shardkit.text import counted, some

KEYS_NAMED = 100

Fault = tuple[str, str]
"""The `fault` of a Problem, and what to say after the file's name."""

MISSING: Fault = "missing", "is missing"


@dataclass(frozen=True)
class Problem:
    """One file that is not as it should be."""

    file: str
    fault: str  # "missing", "size", "checksum", "unreadable", "stale" or "stray"
    message: str
    records: int = 0  # how many of a shard's records are affected
    keys: list[str] = field(default_factory=list)  # the first hundred of them


def problem(name: str, fault: Fault, keys: Sequence[str] = (), records: int = 0) -> Problem:
    affected = f" It affects {counted(records, 'record')}: {some(keys)}" if records else ""
    return Problem(name, fault[0], f"{name} {fault[1]}.{affected}", records, list(keys))


def size_fault(found: Stat | None, expected: Checksum) -> Fault | None:
    if found is None:
        return MISSING
    if found.size == expected.bytes:
        return None
    state = "is cut short" if found.size < expected.bytes else "is too long"
    return "size", f"{state}: it has {found.size:,} bytes, the manifest says {expected.bytes:,}"


def file_fault(store: Store, name: str, found: Stat | None, expected: Checksum) -> Fault | None:
    if fault := size_fault(found, expected):
        return fault
    try:
        if checksum_of(store, name, expected.bytes) != expected:
            return "checksum", "does not match its checksum"
    except StorageError as error:
        return _read_fault(store, error)
    return None


def check_shard(
    shards: Shards, number: int, stat: Callable[[str], Stat | None], *, quick: bool
) -> list[Problem]:
    """Check a shard and its two indexes. Records are looked at only to name the damaged ones."""
    store, entry, name = shards.store, shards.entries[number], shards.name(number)
    index_name = layout.index_name(shards.split, number)
    idx_name = layout.idx_name(shards.split, number)
    index, index_fault = _index(shards, number, stat(index_name))
    idx_fault = file_fault(store, idx_name, stat(idx_name), entry.idx)
    problems = [
        problem(file, (fault[0], f"(an index of {name}) {fault[1]}"))
        for file, fault in ((index_name, index_fault), (idx_name, idx_fault))
        if fault
    ]
    found = stat(name)
    fault = size_fault(found, entry.data) if quick else file_fault(store, name, found, entry.data)
    if fault is None:
        return problems
    if index is None:
        return [problem(name, fault), *problems]
    size = found.size if found else 0
    if quick:
        rows = np.flatnonzero(np.add(index.offset, index.length) > size).tolist()
    else:
        rows = damaged_rows(shards, index, size)
    keys = [index.key(row) for row in rows[:KEYS_NAMED]]
    return [problem(name, fault, keys, len(rows)), *problems]


def damaged_rows(shards: Shards, index: Index, size: int) -> list[int]:
    return [row for row, frame in enumerate(stored_frames(shards, index, size)) if frame is None]


def stored_frames(shards: Shards, index: Index, size: int) -> Generator[memoryview | None]:
    """Yield each record of a file of `size` bytes, or None where it is not intact."""
    for block in index.blocks(shards.block_bytes):
        base, data = index.offset[block.start], memoryview(_read_block(shards, block, size))
        for row in range(block.start, block.stop):
            start = index.offset[row] - base
            frame = data[start : start + index.length[row]]
            yield frame if index.is_intact(row, row + 1, frame) else None


def walk_frames(store: Store, name: str) -> Generator[bytes | None]:
    """Like `stored_frames`, for a shard without an index: each frame's length leads to the next.

    A damaged length ends the walk.
    """
    if (found := store.stat(name)) is None:
        return
    with store.open(name) as file:
        while header := file.read(frames.HEADER_BYTES):
            size = int.from_bytes(header[:8], "little")
            if header != frames.header(size) or size > found.size - file.tell():
                return
            payload, footer = file.read(size), file.read(frames.FOOTER_BYTES)
            yield header + payload + footer if footer == frames.masked(crc32c(payload)) else None


def _read_block(shards: Shards, block: Block, size: int) -> bytes:
    start = block.rows.offset[block.start]
    if start >= size:
        return b""
    try:
        read = shards.store.range_reader(shards.name(block.rows.shard))
        return read(start, min(block.nbytes, size - start))
    except StorageError as error:
        _read_fault(shards.store, error)
        return b""


def _index(shards: Shards, number: int, found: Stat | None) -> tuple[Index | None, Fault | None]:
    if fault := size_fault(found, shards.entries[number].index):
        return None, fault
    try:
        return shards.load_index(number), None
    except DamagedDataset as error:
        return None, ("checksum", f"is damaged: {error.__cause__}")
    except StorageError as error:
        return None, _read_fault(shards.store, error)


def _read_fault(store: Store, error: StorageError) -> Fault:
    """Blame the file for a disk's read error. A bucket's error may be an outage, so raise it."""
    if isinstance(error, NotFound):
        return MISSING
    if store.remote:
        raise error
    return "unreadable", f"cannot be read ({str(error).rpartition(': ')[2].rstrip('.')})"
