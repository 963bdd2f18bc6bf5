"""Operations on text columns that keep a Python object per row out of memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

_BATCH = 65_536


def slices(column: Any, rows: int = _BATCH) -> Iterator[Any]:
    for start in range(0, len(column), rows):
        yield column.slice(start, rows)


def extract(column: Any, pattern: str) -> pa.ChunkedArray:
    """Return the first group of `pattern` in each value: null where it is absent or empty."""
    search = re.compile(pattern).search
    chunks = [
        pa.array(
            [
                (match[1] or None) if text is not None and (match := search(text)) else None
                for text in part.to_pylist()
            ],
            pa.large_string(),
        )
        for part in slices(column)
    ]
    return pa.chunked_array(chunks, pa.large_string())


def hashes(column: Any, seed: int) -> NDArray[np.uint64]:
    """Return XXH3-64 of each value's UTF-8 bytes, which is the same in every release."""
    digest = xxhash.xxh3_64_intdigest
    result = np.empty(len(column), np.uint64)
    for number, part in enumerate(slices(column)):
        values = pc.cast(part, pa.large_binary()).to_pylist()
        result[number * _BATCH : (number + 1) * _BATCH] = [digest(v, seed) for v in values]
    return result


def codes(column: Any) -> tuple[NDArray[np.int32], list[str]]:
    """Return each row's position in the sorted distinct values (-1 for null), and those values."""
    if not pa.types.is_dictionary(column.type):
        column = pc.dictionary_encode(column)
    if isinstance(column, pa.ChunkedArray):
        column = column.unify_dictionaries().combine_chunks()
    values = column.dictionary.to_pylist()
    indices = column.indices.cast(pa.int32()).fill_null(len(values)).to_numpy()
    used = np.zeros(len(values) + 1, bool)
    used[indices] = True
    names = sorted({v for v, seen in zip(values, used, strict=False) if seen and v is not None})
    position = {name: number for number, name in enumerate(names)}
    return np.array([*(position.get(v, -1) for v in values), -1], np.int32)[indices], names


def named(numbers: NDArray[Any], names: list[str]) -> pa.DictionaryArray:
    """The reverse of `codes`."""
    indices = pa.array(numbers, pa.int32(), mask=numbers < 0)
    return pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string()))


def flags(column: Any) -> NDArray[np.bool_]:
    """Return a boolean column as a NumPy array, with False for null."""
    return np.asarray(column.fill_null(False).to_numpy(zero_copy_only=False), bool)


def rsplit(texts: pa.Array, separator: str) -> tuple[pa.Array, pa.Array]:
    """Return what precedes and what follows the last separator. The first is null without one."""
    pieces = pc.split_pattern(texts, separator, max_splits=1, reverse=True)
    bounds = pieces.offsets.to_numpy()
    heads = pa.array(bounds[:-1], mask=np.diff(bounds) == 1)
    return pieces.values.take(heads), pieces.values.take(bounds[1:] - 1)


def tally(column: Any) -> dict[str, int]:
    """Count each value, leaving out nulls."""
    counts = pc.value_counts(column.drop_null()).to_pylist()
    return dict(sorted((entry["values"], entry["counts"]) for entry in counts))


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    if name in table.column_names:
        table = table.drop_columns(name)
    return table.append_column(name, values)
