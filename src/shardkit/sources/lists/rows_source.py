"""A source whose images are named by the rows of a user's own pipeline."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.meta import PREFIX
from shardkit.options import PackOptions
from shardkit.sources.base import Inventory, check_count
from shardkit.sources.columns import flags
from shardkit.sources.lists import reports, scanning
from shardkit.sources.lists.assembly import Rows, assemble, prepare
from shardkit.sources.lists.cells import Column
from shardkit.sources.lists.json_lines import json_table
from shardkit.sources.lists.roles import Roles, find_roles
from shardkit.sources.lists.sheet import Sheet
from shardkit.storage import open_store
from shardkit.storage.names import escape_name

_LISTERS = 16
_STATED = ("size", "generation")


def rows_table(rows: Sequence[Any], options: PackOptions) -> pa.Table:
    """Return a batch of dicts, NamedTuples, dataclasses or beam.Rows as a table.

    Values stay JSON text, because a column's type can be told only from all the batches.
    """
    table = json_table([_flattened(row, options) for row in rows])
    return table if rows else pa.table({"path": pa.array([], pa.large_string())})


class RowsSource:
    """Takes the tables of `rows_table` in place of listings, in any order and grouping."""

    kind = "rows"

    def __init__(self, options: PackOptions) -> None:
        if not options.image_root:
            raise UsageError("Give image_root: the folder or gs:// prefix that holds the images.")
        self.options = options
        self.root = options.image_root

    def signature(self) -> str:
        """Return nothing: the rows are not known until the pipeline has run."""
        return ""

    def parts(self, count: int) -> list[Any]:
        return []

    def list_part(self, part: Any) -> pa.Table:
        return scanning.scan(open_store(self.root, self.options.access), part)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        sheet = _sorted_sheet(listings)
        rows = prepare(*self._with_roles(sheet), self.root, self.options)
        return assemble(rows, self._files(rows), self.options, known_meta)

    def _with_roles(self, sheet: Sheet) -> tuple[Sheet, Roles]:
        """Find the roles among the fields. Other fields join the entries of `meta`."""
        fields = {n: c for n, c in sheet.columns.items() if not n.startswith(PREFIX)}
        nested = {n: c for n, c in sheet.columns.items() if n.startswith(PREFIX)}
        group = self.options.group_column
        if group and PREFIX + group in nested:
            fields[group] = _merged(group, nested.pop(PREFIX + group), fields.get(group))
        options = dataclasses.replace(self.options, meta_columns=None)
        roles = find_roles(dataclasses.replace(sheet, columns=fields), options, "path")
        for name in roles.meta:
            if name not in _STATED:
                nested[PREFIX + name] = _merged(name, fields[name], nested.get(PREFIX + name))
        meta = set(nested)
        if self.options.meta_columns is not None:
            chosen = {PREFIX + name for name in self.options.meta_columns}
            if unknown := sorted(chosen - meta - {PREFIX + "none"}):
                name = unknown[0].removeprefix(PREFIX)
                raise UsageError(f"meta_columns: no row has {name!r}. Check its spelling.")
            meta &= chosen
        return (
            dataclasses.replace(sheet, columns=fields | nested),
            dataclasses.replace(roles, meta=tuple(sorted(meta))),
        )

    def _files(self, rows: Rows) -> pa.Table:
        """Take sizes from the rows if all give one, and otherwise from a listing."""
        sheet, names = rows.sheet, rows.paths.names
        if "size" in sheet.columns and flags(sheet.columns["size"].values.is_valid()).all():
            return reports.stated_listing(sheet, names)
        store = open_store(self.root, self.options.access)
        groups = scanning.divide(store, scanning.folders_of(names), _LISTERS if store.remote else 1)
        return self.list_part([part for group in groups for part in group])


def _merged(name: str, one: Column, other: Column | None) -> Column:
    if other is None:
        return one
    if pc.any(pc.not_equal(one.values, other.values)).as_py():
        raise UsageError(f"A row has {name!r} both as a field and in its meta. Rename one.")
    return Column(pc.coalesce(one.values, other.values), "json")


def _sorted_sheet(batches: Iterable[pa.Table]) -> Sheet:
    tables, count = [], 0
    for batch in batches:
        tables.append(batch)
        check_count(count := count + len(batch))
    if not count:
        raise ShardkitError("The pipeline gave no rows, so there is nothing to pack.")
    table = pa.concat_tables(tables, promote_options="default")
    table = table.take(pc.sort_indices(table["path"]))
    columns = {name: Column(table[name], "json") for name in sorted(table.column_names)}
    return Sheet(columns, np.arange(count))


def _fields(row: Any) -> dict[str, Any] | None:
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    if hasattr(row, "_asdict"):
        return dict(row._asdict())
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        return dataclasses.asdict(row)
    return None


def _flattened(row: Any, options: PackOptions) -> dict[str, Any]:
    fields = _fields(row)
    if fields is None:
        raise UsageError(
            f"A row must be a dict, a NamedTuple or a beam.Row, not {row!r:.100}. "
            'Map it to one such as {"path": "cat/1.jpg", "label": "cat"}.'
        )
    path_field = options.path_column or "path"
    path = fields.pop(path_field, None)
    if isinstance(path, str | bytes | os.PathLike):
        raw = os.fsencode(path)
        try:
            path = raw.decode()
        except UnicodeDecodeError:
            path = escape_name(raw)
    if not isinstance(path, str | int) or not str(path).strip():
        raise UsageError(
            f"A row has no {path_field!r}: {row!r:.200}. Give every row the path of its image, "
            "or name the field that holds it with path_column."
        )
    nested = _fields(fields.get("meta"))
    if nested is not None:
        # The prefix keeps these meta even when they are called `label` or `size`.
        del fields["meta"]
        fields |= {PREFIX + name: value for name, value in nested.items()}
    if "path" in fields:
        fields[PREFIX + "path"] = fields["path"]
    return fields | {"path": path}
