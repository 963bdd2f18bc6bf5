"""Streaming a file, plain or Parquet, to a store, and taking its checksum on the way."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq

from shardkit.format import keys
from shardkit.format.manifest import Checksum, KeyTable
from shardkit.storage import Store


class Sink(io.RawIOBase):
    """A file being written. `checksum` covers all so far, and `last` is the latest write."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self.checksum = Checksum(0, 0)
        self.last = b""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        size, crc = self.checksum
        self.checksum = Checksum(size + len(data), google_crc32c.extend(crc, data))
        self.last = bytes(data)
        self._write(self.last)
        return len(data)


@contextmanager
def sink(store: Store, name: str) -> Iterator[Sink]:
    with store.writer(name) as write:
        yield Sink(write)


@contextmanager
def parquet_writer(
    file: Sink, schema: pa.Schema, options: Mapping[str, Any]
) -> Iterator[Callable[[Any], None]]:
    """Yield `write(table)`, which adds one row group.

    Arrow writes into memory and we pass that on, so storage errors never unwind through Arrow.
    """
    buffer = _Buffer()

    def write(table: Any) -> None:
        writer.write(table, row_group_size=len(table))
        file.write(buffer.take())

    with pq.ParquetWriter(buffer, schema, **options) as writer:
        yield write
    file.write(buffer.take())


def write_parquet(
    store: Store,
    name: str,
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    options: Mapping[str, Any],
) -> Checksum:
    """Write a row group for each table."""
    with sink(store, name) as file, parquet_writer(file, schema, options) as write:
        for table in tables:
            write(table)
    return file.checksum


def write_key_table(
    store: Store, name: str, schema: pa.Schema, groups: Iterable[pa.Table]
) -> KeyTable:
    with sink(store, name) as file, parquet_writer(file, schema, keys.PARQUET_OPTIONS) as write:
        for group in groups:
            write(group)
    # Parquet ends in its metadata, the length of that in four bytes, and `PAR1`.
    footer = file.last[-8 - int.from_bytes(file.last[-8:-4], "little") :]
    return KeyTable(file.checksum, Checksum(len(footer), google_crc32c.value(footer)))


class _Buffer(io.BytesIO):
    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data
