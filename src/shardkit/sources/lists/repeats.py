"""Images that are listed more than once."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.format.meta import PREFIX
from shardkit.sources.columns import flags
from shardkit.sources.lists.cells import TEXT, Column, as_text
from shardkit.sources.lists.sheet import Sheet


def first_mentions(sheet: Sheet, table: pa.Table, key: str = "key") -> NDArray[np.bool_]:
    """Mark each key's first row. Raises ShardkitError if a later one differs from it."""
    first = pc.index_in(table[key], table[key]).to_numpy()
    is_first = first == np.arange(len(table))
    repeats = np.flatnonzero(~is_first)
    for name in table.column_names if len(repeats) else ():
        earlier, later = (_text(table[name].take(r), name) for r in (first[repeats], repeats))
        same = flags(pc.equal(earlier, later)) | flags(pc.and_(earlier.is_null(), later.is_null()))
        if not same.all():
            at = int(same.argmin())
            row = repeats[at]
            raise ShardkitError(
                f"{table[key][row].as_py()} is listed twice with different values: its "
                f"{name.removeprefix(PREFIX)} is {_shown(earlier[at])} in "
                f"{sheet.place(first[row])} and {_shown(later[at])} in {sheet.place(row)}. "
                "Keep one row for each image"
                + (", or leave the column out with --meta-columns." if PREFIX in name else ".")
            )
    return np.asarray(is_first)


def _text(values: Any, name: str) -> Any:
    if pa.types.is_dictionary(values.type):
        return values.cast(TEXT)
    return as_text(Column(values, "typed"), name)


def _shown(value: Any) -> str:
    return repr(value.as_py()[:80]) if value.is_valid else "empty"
