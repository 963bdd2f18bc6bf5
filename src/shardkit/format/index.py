"""A shard's two indexes: Parquet with a row per record, and `offset length` lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardkit.format.frames import FOOTER_BYTES, HEADER_BYTES
from shardkit.format.layout import MAX_RECORD_BYTES
from shardkit.format.manifest import Shard

SCHEMA = pa.schema(
    [
        pa.field("key", pa.string(), nullable=False),
        pa.field("label", pa.int32(), nullable=False),
        pa.field("offset", pa.int64(), nullable=False),
        pa.field("length", pa.int64(), nullable=False),
        pa.field("image_offset", pa.int64(), nullable=False),
        pa.field("image_length", pa.int64(), nullable=False),
        pa.field("width", pa.int32(), nullable=False),
        pa.field("height", pa.int32(), nullable=False),
        pa.field("crc32c", pa.uint32(), nullable=False),  # of the shard up to this frame's end
        pa.field("content_hash", pa.binary(16), nullable=False),
        pa.field("group", pa.string()),
        pa.field("note", pa.string()),
    ]
)

# About as small as with zstd, and twice as fast to load, which a random read waits for.
PARQUET_OPTIONS: dict[str, Any] = {
    "compression": "lz4",
    "column_encoding": dict.fromkeys(SCHEMA.names[2:6], "DELTA_BINARY_PACKED"),
    "use_dictionary": ["label", "width", "height", "group", "note"],
    "write_statistics": False,
}

MAX_GROUP_BYTES = 20_000  # above the longest path with every byte escaped

# What finding and checking a record takes.
RECORD_COLUMNS = SCHEMA.names[:9]


def open_parquet(source: Any, **options: Any) -> pq.ParquetFile:
    """Open an index, or any other Parquet, so that Arrow's threads never hold a Python object.

    Such a thread may drop the object after the call has returned. It needs the interpreter for
    that, and aborts the process if the program is just ending. For the same reason, reads and
    `group_by` take `use_threads=False`, unless all that they touch is in Arrow's own memory.
    """
    return pq.ParquetFile(source, pre_buffer=False, **options)


def max_index_bytes(records: int) -> int:
    """Return more than any real index takes, to refuse an absurd one unread."""
    return 100_000 + 50_000 * records  # room for the longest key and group


def idx_lines(index: pa.Table) -> bytes:
    numbers = np.column_stack([index["offset"], index["length"]])
    return b"%d %d\n" * len(index) % tuple(numbers.ravel().tolist())


def numbers_of(table: pa.Table, name: str) -> NDArray[Any]:
    """Return a number column of a decoded index, without a copy.

    Arrow's `to_numpy` would import pandas if it is installed, which takes longer than reading
    200,000 small records.
    """
    column = table[name].chunk(0)
    return np.frombuffer(column.buffers()[1], str(column.type))[column.offset :][: len(column)]


def decode_index(data: bytes, shard: Shard, classes: int, columns: Sequence[str]) -> pa.Table:
    """Return RECORD_COLUMNS and `columns`. Raises ValueError unless the rows tile the shard."""
    names = list(dict.fromkeys([*RECORD_COLUMNS, *columns]))
    try:
        file = open_parquet(pa.BufferReader(data))
        if file.metadata.num_rows != shard.records:
            raise ValueError(f"it has {file.metadata.num_rows:,} rows, not {shard.records:,}")
        table = file.read(names, use_threads=False).combine_chunks()
    except (pa.ArrowException, OSError) as error:
        raise ValueError("it is not readable Parquet") from error
    if not table.schema.equals(pa.schema([SCHEMA.field(name) for name in names])):
        raise ValueError("its columns are not those of an index")
    label, offset, length, image_offset, image_length = (
        numbers_of(table, name) for name in RECORD_COLUMNS[1:6]
    )
    ends = offset + length
    if not (
        np.all((length > 0) & (length <= MAX_RECORD_BYTES))
        and np.array_equal(np.cumsum(length), ends)
        and ends[-1] == shard.data.bytes
        and np.all((image_offset >= offset + HEADER_BYTES) & (image_offset < ends))
        and np.all((image_length >= 0) & (image_length <= ends - FOOTER_BYTES - image_offset))
    ):
        raise ValueError("its offsets and lengths do not fit the shard")
    if table["crc32c"][-1].as_py() != shard.data.crc32c:
        raise ValueError("its checksums do not end in the shard's")
    if label.min() < -1 or label.max() >= classes:
        raise ValueError("it holds a label that has no class")
    return table
