"""A shard's index in memory, and the blocks into which it cuts the shard."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from google_crc32c import extend
from numpy.typing import NDArray

from shardkit.format.index import RECORD_COLUMNS, numbers_of

_FEW_KEYS = 64


class Places(Protocol):
    """Columns that say where records lie in their shards."""

    offset: memoryview
    length: memoryview
    image_offset: memoryview
    image_length: memoryview
    crc_before: memoryview
    crc32c: memoryview


class Index:
    """The columns that locate a shard's records. Number columns are memoryviews, whose items
    come out several times faster than NumPy's."""

    def __init__(self, shard: int, table: pa.Table) -> None:
        self.shard = shard
        self.keys = table["key"].chunk(0)
        (
            self.label,
            self.offset,
            self.length,
            self.image_offset,
            self.image_length,
            self.width,
            self.height,
            self.crc32c,
        ) = (numbers_of(table, name).data for name in RECORD_COLUMNS[1:])
        self.crc_before = np.append(np.uint32(0), self.crc32c[:-1]).data
        self.nbytes: int = table.nbytes + self.crc_before.nbytes
        _, ends, text = self.keys.buffers()
        self._key_ends = np.frombuffer(ends, np.int32, len(self.keys) + 1).data
        self._key_text = memoryview(text)

    def __len__(self) -> int:
        return len(self.offset)

    def key(self, row: int) -> str:
        return self._key_text[self._key_ends[row] : self._key_ends[row + 1]].tobytes().decode()

    def keys_of(self, start: int, stop: int) -> Iterable[str]:
        if stop - start < _FEW_KEYS:  # Arrow is faster by the key, but has to win the GIL back
            return map(self.key, range(start, stop))
        keys: list[str] = self.keys[start:stop].to_pylist()
        return keys

    def keys_at(self, rows: NDArray[np.int64]) -> list[str]:
        # Given a NumPy array, Arrow would import pandas.
        buffer = pa.py_buffer(np.ascontiguousarray(rows, np.int64))
        picks = pa.Array.from_buffers(pa.int64(), len(rows), [None, buffer])
        keys: list[str] = self.keys.take(picks).to_pylist()
        return keys

    def is_intact(self, start: int, stop: int, data: bytes | memoryview) -> bool:
        """Whether `data` is these rows' frames. Checksums run on, so one call checks them all."""
        last = stop - 1
        return (
            len(data) == self.offset[last] + self.length[last] - self.offset[start]
            and extend(self.crc_before[start], data) == self.crc32c[last]
        )

    def blocks(self, size: int, start: int = 0, stop: int | None = None) -> Iterator[Block]:
        """Cut rows into runs of about `size` bytes."""
        offsets = self.offset[:stop]
        while start < len(offsets):
            end = bisect_left(offsets, offsets[start] + size, start)
            yield Block(self, start, end)
            start = end


class Block(NamedTuple):
    """Consecutive records of one shard: one read."""

    rows: Index
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        rows, start, stop = self
        return rows.offset[stop - 1] + rows.length[stop - 1] - rows.offset[start]
