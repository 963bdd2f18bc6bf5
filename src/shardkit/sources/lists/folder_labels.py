"""Labels and splits from the folders in a list's paths, as a folder source would give them."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.options import PackOptions
from shardkit.sources.lists.cells import TEXT, joined
from shardkit.sources.lists.vocabulary import EXTENSION
from shardkit.sources.tree import inventory_of
from shardkit.storage import listing


def labels_from_folders(keys: Any, options: PackOptions, warnings: list[str]) -> tuple[Any, Any]:
    """Return each key's label and split. Either is None where the folders give none."""
    # A row makes its file an image, whatever its extension, so every name is shown as one.
    is_image = pc.match_substring_regex(keys, EXTENSION + "$")
    names = pc.if_else(is_image, keys, joined(keys, ".jpg"))
    distinct = pc.unique(names)
    ones = pa.repeat(1, len(distinct))
    files = pa.table(
        [distinct, ones, ones, pa.nulls(len(ones), pa.string())], schema=listing.SCHEMA
    )
    tree = inventory_of(files, options)
    warnings += tree.warnings
    rows = pc.index_in(names, tree.table["key"])
    label, split = (
        tree.table[name].cast(TEXT).take(rows) if name in tree.table.column_names else None
        for name in ("label", "split")
    )
    return label, split
