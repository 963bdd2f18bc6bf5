"""What a lost key table said of attachments: their sizes from the records, and their files."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError
from shardkit.format.annotation_columns import REFERENCE
from shardkit.format.keys import META_PREFIX
from shardkit.sources.annotations import side_files
from shardkit.upkeep.repair.source import CommitSource
from shardkit.writing.annotating import Annotator


def as_cells(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record's meta as a row of the key table."""
    return {
        META_PREFIX + name: {"size": len(value)} if isinstance(value, bytes) else value
        for name, value in meta.items()
    }


def with_side_files(rows: pa.Table, source: CommitSource) -> pa.Table:
    """Add the path and version that each attachment's file has today, if it can be found."""
    commit = source.commit
    moved = Annotator(commit.root, source.access, {}, commit.options).moved_to(source.root)
    for name, location in moved.options["attach"].items() if len(rows) else ():
        with suppress(ShardkitError):
            today = side_files.references(rows["key"], location, source.root, source.access)
            stored = rows[META_PREFIX + name].combine_chunks()
            same_size = pc.equal(today.field("size"), stored.field("size"))
            usable = pc.and_kleene(stored.is_valid(), same_size).fill_null(False)
            at = rows.schema.get_field_index(META_PREFIX + name)
            found = pc.if_else(usable, today, stored)
            rows = rows.set_column(at, pa.field(META_PREFIX + name, REFERENCE), found)
    return rows
