"""The fields beside an image: a Parquet row's, an Example's, a side file's or a row's in Python.

A reader keeps them in the listing as JSON, since a column's type can be told only from all files.
They are then read like the columns of a list, so the same flags choose labels, splits and meta.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardkit.errors import UsageError
from shardkit.options import PackOptions
from shardkit.sources import columns
from shardkit.sources.base import Inventory
from shardkit.sources.containers.members import Member, as_folder
from shardkit.sources.lists.assembly import assemble
from shardkit.sources.lists.cells import TEXT, Column, to_json
from shardkit.sources.lists.files import json_table
from shardkit.sources.lists.paths import Paths
from shardkit.sources.lists.roles import Roles, find_roles
from shardkit.sources.lists.sheet import Sheet
from shardkit.text import some

FILE_NAME = "image_path"  # the field for the `path` that Hugging Face keeps beside the bytes

_KEY = "the key"  # the sheet's column for it
_UNREAD = "fields of bytes"
_ROWS_AT_ONCE = 4096


def record_member(
    name: str, image: bytes | None, fields: dict[str, Any], unread: Sequence[str] = ()
) -> Member:
    """Return a record as a member. `unread` names its fields that are bytes, and so no meta."""
    try:
        text = to_json({**fields, _UNREAD: unread} if unread else fields).encode()
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"The record {name}: {str(error).rstrip('.')}. Beside its image, a record holds text, "
            "numbers, and lists and dicts of those. Convert that field, or leave it out."
        ) from None
    if image is None:
        return Member(name, 0, text=text, problem="the record has no image")
    return Member(name, len(image), image, text=text)


def fields_in(members: pa.Table) -> tuple[dict[str, Column], list[str]]:
    """Return a column for each field that any record has, and a warning for those of bytes."""
    tables = []
    for part in columns.slices(members["text"]):
        for start in range(0, len(part), _ROWS_AT_ONCE):
            rows = json.loads(b"[%b]" % b",".join(part[start : start + _ROWS_AT_ONCE].to_pylist()))
            tables.append(json_table([{**row, _KEY: None} for row in rows]))
    table = pa.concat_tables(tables, promote_options="default").drop_columns(_KEY)
    found = {name: Column(table[name], "json") for name in table.column_names}
    if not (unread := found.pop(_UNREAD, None)):
        return found, []
    names = {n for text in unread.values.unique().drop_null().to_pylist() for n in json.loads(text)}
    return found, [f"Left out {some(map(repr, sorted(names)))}: meta holds no bytes but text."]


def sheet_of(
    members: pa.Table, fields: Mapping[str, Column], files: Sequence[str], numbers: Any
) -> Sheet:
    """`members` have their keys as names. Messages call each by its number in its file."""
    sheet = Sheet.of("", {_KEY: Column(members["name"], "typed"), **fields}, numbers)
    sheet.rows["file"] = members["file"].fill_null(0).to_numpy()
    return replace(sheet, files=files)


def roles_in(sheet: Sheet, options: PackOptions) -> Roles:
    return find_roles(sheet, options, _KEY)


def inventory_of(
    members: pa.Table,
    sheet: Sheet,
    roles: Roles,
    options: PackOptions,
    known_meta: Mapping[str, str],
) -> Inventory:
    """Return the members' images in their order, for `with_places`."""
    literal = pa.chunked_array([pa.nulls(len(sheet), TEXT)])
    paths = Paths(sheet, _KEY, "", options, members["name"], literal, np.zeros(len(sheet), bool))
    found = assemble(paths, roles, as_folder(members), known_meta)
    repeats = len(members) - len(found.table)
    found.ignored = {"repeated": repeats} if repeats else {}
    del found.roles["path"]
    return found
