"""How many bytes `example.encode_meta_rows` makes of each row, worked out a column at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.format.annotation_columns import BYTES
from shardkit.format.example import EXACT_PREFIX
from shardkit.format.keys import META_PREFIX

Numbers = NDArray[np.int64]

_LONGER_FROM = np.array([1 << bits for bits in range(7, 64, 7)], np.uint64)
_BATCH = 16_384


def meta_sizes(table: pa.Table, types: Mapping[str, str]) -> Numbers:
    """Attachments are not counted."""
    sizes = np.zeros(len(table), np.int64)
    for column, kind in types.items():
        values = table[META_PREFIX + column]
        for start in range(0, len(table), _BATCH) if kind != BYTES else ():
            sizes[start:][:_BATCH] += _column(column, kind, values[start : start + _BATCH])
    return sizes


def _column(column: str, kind: str, values: pa.ChunkedArray) -> Numbers:
    present = values.is_valid().to_numpy()
    if kind.startswith("list"):
        items, counts = pc.list_flatten(values), pc.list_value_length(values).fill_null(0)
    else:
        items, counts = values.drop_null(), present
    counts, exact = np.array(counts, np.int64), 0
    bounds = np.append(0, counts.cumsum())

    def summed(numbers: Any) -> Any:
        return np.diff(np.append(0, np.cumsum(numbers, dtype=np.int64))[bounds])

    if "float" in kind:
        doubles, size = items.to_numpy(), _field(4 * counts) * (counts > 0)
        with np.errstate(over="ignore"):
            rounded = summed((doubles.astype(np.float32) != doubles) & ~np.isnan(doubles)) > 0
        exact = rounded * _feature(EXACT_PREFIX + column, _field(8 * counts))
    elif "int" in kind or kind == "bool":
        size = _field(summed(_varint(items.to_numpy()))) * (counts > 0)
    else:
        size = summed(_field(pc.binary_length(items).to_numpy()))
    return np.where(present, _feature(META_PREFIX + column, size) + exact, 0)


def _feature(name: str, size: Any) -> Any:
    return _field(_field(len(name.encode())) + _field(_field(size)))


def _field(size: Any) -> Any:
    return 1 + _varint(size) + size


def _varint(numbers: Any) -> Any:
    return 1 + _LONGER_FROM.searchsorted(np.asarray(numbers).astype(np.uint64), side="right")
