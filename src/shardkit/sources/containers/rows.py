"""Rows that bring their images as bytes, from `shardkit.pack` or from a pipeline.

Rows can be read only once, and in no fixed order. So their images go to the spool, and all else
waits in the listing until the planner has every row.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.keys import META_PREFIX
from shardkit.options import PackOptions
from shardkit.sources.base import Inventory
from shardkit.sources.containers import fields, listing
from shardkit.sources.containers.members import (
    SCHEMA,
    Member,
    Reading,
    rivals,
    rows_of,
    with_places,
)
from shardkit.sources.containers.names import NO_ROOT
from shardkit.sources.containers.spool import Spool
from shardkit.sources.lists.source import fields_of

_BYTES = bytes | bytearray | memoryview


def size_of(row: Any) -> int:
    """Return about how much memory a row holds."""
    values = [row] if isinstance(row, _BYTES) else (fields_of(row) or {}).values()
    inner = (value.get("bytes") if isinstance(value, Mapping) else value for value in values)
    return sum(len(value) for value in inner if isinstance(value, _BYTES))


def listing_of(rows: Iterable[Any], options: PackOptions, spool: Spool | None) -> pa.Table:
    members = (_member(row, options) for row in rows)
    return listing.listing_of(members, None, Reading.of(options), spool)


def _member(row: Any, options: PackOptions) -> Member:
    image_field, key_field = options.image_column or "image", options.path_column or "key"
    found = {image_field: row} if isinstance(row, _BYTES) else fields_of(row) or {}
    image = found.pop(image_field, None)
    image = image.get("bytes") if isinstance(image, Mapping) else image  # Hugging Face's
    if not isinstance(image, _BYTES):
        raise UsageError(
            f"A row has no bytes under {image_field!r}: {row!r:.200}. Give rows such as "
            '{"key": "cat/1.jpg", "image": encoded, "label": "cat"}, or name the field with '
            "image_column. Rows with paths need a table, or PackRows with image_root."
        )
    key = found.pop(key_field, None)
    if key is None and not options.path_column:
        key = f"{xxhash.xxh3_128_hexdigest(image)}.jpg"
    text = str(key.decode(errors="backslashreplace") if isinstance(key, bytes) else key)
    if key is None or not text.strip():
        raise UsageError(f"A row's {key_field!r} is blank. Give each row a key of its own.")
    if (meta := fields_of(found.get("meta"))) is not None:
        del found["meta"]  # the prefix keeps its entries meta, even one that is called `label`
        found |= {META_PREFIX + name: value for name, value in meta.items()}
    return fields.record_member(
        text.encode(errors="backslashreplace").decode(), bytes(image), found
    )


class BytesSource:
    """Takes the tables of `listing_of`: one that it is given, or else those of a pipeline."""

    kind = "rows"
    root = NO_ROOT

    def __init__(self, options: PackOptions, table: pa.Table | None) -> None:
        self.options, self._table = options, table

    def signature(self) -> str:
        return ""

    def parts(self, count: int) -> list[Any]:
        return []

    def list_part(self, part: Any) -> pa.Table:
        return SCHEMA.empty_table()

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        tables = [*listings, SCHEMA.empty_table() if self._table is None else self._table]
        members = pa.concat_tables(table.cast(SCHEMA) for table in tables)
        if not len(members):
            raise ShardkitError("There are no rows, so there is nothing to pack.")
        order = pc.sort_indices(members, [("name", "ascending"), ("text", "ascending")])
        members = members.take(order)
        if pair := rivals(members, pc.index_in(members["name"], members["name"]).to_numpy()):
            raise UsageError(
                f"Two rows with different images have the key {members['name'][pair[0]].as_py()}. "
                "Give each row a key of its own, across all splits."
            )
        found, _ = fields.fields_in(members)
        found = dict(sorted(found.items()))

        def spelled(name: str) -> str:
            return META_PREFIX + name if META_PREFIX + name in found else name

        options, group, meta = self.options, self.options.group_column, self.options.meta_columns
        options = replace(
            options,
            group_column=group and spelled(group),
            meta_columns=meta and [*map(spelled, meta)],
        )
        # A pipeline's rows have no numbers.
        files = [] if self._table is None else ["the rows"]
        sheet = fields.sheet_of(members, found, files, order.to_numpy() + 1)
        roles = fields.roles_in(sheet, options)
        inventory = fields.inventory_of(members, sheet, roles, options, known_meta)
        inventory.table = with_places(inventory.table, members, rows_of(inventory.table))
        return inventory
