"""From the rows that `updated` and `pack --update` take to a view, refusing all that is unclear.

The rows are read as any list is. Each names a record by its key, and by its split where several
have that key. `update_values` reads its other cells, of which an empty one changes nothing.
"""

from __future__ import annotations

import os
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.dataset.contents import Contents
from shardkit.dataset.update_values import read_values
from shardkit.dataset.views import SETS_COLUMN, Updated, filled_table
from shardkit.errors import UsageError
from shardkit.format.keys import META_PREFIX
from shardkit.loading.hashing import Numbers
from shardkit.loading.options import log
from shardkit.options import PackOptions
from shardkit.sources.columns import flags, named
from shardkit.sources.lists import files, format_of
from shardkit.sources.lists.cells import joined
from shardkit.sources.lists.roles import role_of
from shardkit.sources.lists.sheet import Sheet
from shardkit.storage import canonical
from shardkit.text import counted, printable, some


class Update(NamedTuple):
    contents: Contents
    changed: dict[str, int]  # by column, the records whose value is not what it was
    warnings: list[str]


def update_split(contents: Contents, split: str, changes: Any, options: PackOptions) -> Contents:
    splits = named(np.zeros(contents.count, np.int32), [split])
    result = update(contents, read_changes(changes, options), splits)
    for warning in result.warnings:
        log.warning("%s", printable(warning))
    return result.contents


def read_changes(changes: Any, options: PackOptions) -> Sheet:
    if isinstance(changes, str | os.PathLike):
        location = canonical(changes)
        if not format_of(location):
            raise UsageError(f"{location} is no CSV, TSV, JSON Lines or Parquet file. Give one.")
        return files.read_all({os.path.basename(location): location}, options)
    try:
        table = (
            pa.Table.from_pylist(_alike(changes)) if type(changes) is list else pa.table(changes)
        )
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"The changes cannot be read as a table ({error}). Give a list file, or columns such "
            'as {"key": ["cat/1.jpg"], "label": ["dog"]}.'
        ) from None
    return files.from_arrow("the table", table)


def _alike(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Arrow would keep only the fields of the first row."""
    blank = {name: None for row in rows for name in row}
    return [blank | row for row in rows]


def update(
    contents: Contents, sheet: Sheet, splits: pa.Array, label_column: str | None = None
) -> Update:
    """Apply a sheet. `splits` names each record's split."""
    if not len(sheet):
        return Update(contents, {}, [f"{sheet.title} has no rows, so nothing is updated."])
    key = _key_column(sheet)
    numbers = _records_named(sheet, key, contents, splits)
    values, classes, types = read_values(sheet, key, label_column, contents, numbers)

    distinct, owners = np.unique(numbers, return_inverse=True)
    table = pa.table(
        {name: _one_each(sheet, key, name, v, owners, len(distinct)) for name, v in values.items()}
    )
    before = filled_table(contents, table.column_names, types).take(distinct)
    changed = {
        _shown(name, contents): int(np.sum(flags(new.is_valid()) & ~_same(before[name], new)))
        for name, new in zip(table.column_names, table.columns, strict=True)
    }
    warnings = []
    if (added := classes[len(contents.classes) :]) and contents.classes:
        close = (
            its for name in added[:9] for its in get_close_matches(name, contents.classes, 1, 0.8)
        )
        hint = f" Did you mean {some(meant, 9)}?" if (meant := list(close)) else ""
        warnings.append(
            f"{sheet.title} adds {counted(len(added), 'class', 'classes')}: {some(added, 9)}.{hint}"
        )
    return Update(Updated(contents, distinct, table, classes, types), changed, warnings)


def _shown(column: str, contents: Contents) -> str:
    return "label" if contents.multi_label and column == SETS_COLUMN else column


def _key_column(sheet: Sheet) -> str:
    names = [name for name in sheet.columns if name == "key"] or [
        name for name in sheet.columns if role_of(name) == "path"
    ]
    if len(names) != 1 or not sheet.header:
        raise UsageError(
            f"{sheet.title} needs a header with one column named `key`, as in key,label. Its "
            f"columns are {some(sheet.columns, 9)}."
        )
    return names[0]


def _records_named(sheet: Sheet, key: str, contents: Contents, splits: pa.Array) -> Numbers:
    """Return the record of each row."""
    keys = contents.table(["key"])["key"]
    given, is_named = _whole_keys(sheet.columns[key].as_text(key), keys)
    candidates, stored = np.flatnonzero(is_named), keys.filter(is_named)
    if "split" in sheet.columns:
        stored = joined(stored, " in the split ", splits.take(candidates))
        given = joined(given, " in the split ", pc.utf8_lower(sheet.text("split")))
    places = pc.index_in(given, stored.combine_chunks())
    if places.null_count:
        row = int(flags(places.is_null()).argmax())
        more = f" {places.null_count:,} rows name no record." * (places.null_count > 1)
        what = f"the key {given[row].as_py()}" if given[row].is_valid else "the blank key or split"
        searched = some(pc.unique(splits).to_pylist(), 9)
        example = f" Keys look like {keys[0]}." if len(keys) else ""
        moving = " A column `split` says where a record is, and cannot move it."
        raise UsageError(
            f"No record has {what}, from {sheet.place(row)}. Only these records of {searched} are "
            f"being updated.{more}{example}{moving * ('split' in sheet.columns)}"
        )
    twins = np.bincount(pc.index_in(stored, stored.combine_chunks()).to_numpy())[places.to_numpy()]
    if twins.max() > 1:
        row = int(twins.argmax())
        raise UsageError(
            f"{twins[row]} records have the key {given[row].as_py()}, from {sheet.place(row)}. If "
            "they are in different splits, add a column `split`. If they come from different "
            "datasets, update each by itself."
        )
    numbers: Numbers = candidates[places.to_numpy()]
    return numbers


def _whole_keys(
    given: pa.ChunkedArray, keys: pa.ChunkedArray
) -> tuple[pa.ChunkedArray, NDArray[np.bool_]]:
    """Return the key that each row means, and a mask of the `keys` that any row means.

    An id stands for the key that is that id and an extension, as in a list for `pack`.
    """
    is_named = flags(pc.is_in(keys, given.combine_chunks()))
    ids = given.filter(pc.invert(pc.is_in(given, keys.filter(is_named).combine_chunks())))
    if not len(ids):
        return given, is_named
    without_extension = partial(pc.replace_substring_regex, pattern=r"\.[^./]*$", replacement="")
    has_id = flags(pc.is_in(without_extension(keys), ids.combine_chunks()))
    found = pc.unique(keys.filter(has_id))
    stems = without_extension(found)
    if len(twice := np.flatnonzero(pc.index_in(stems, stems).to_numpy() != np.arange(len(stems)))):
        stem = stems[twice[0]]
        either = some(found.filter(pc.equal(stems, stem)).to_pylist())
        raise UsageError(f"The id {stem} fits several keys: {either}. Give the whole key.")
    completed = found.take(pc.index_in(given, stems)).cast(given.type)
    return pc.coalesce(completed, given), is_named | has_id


def _one_each(sheet: Sheet, key: str, name: str, values: Any, owners: Numbers, count: int) -> Any:
    """Return each record's value. Several rows may give it, if they agree."""
    rows = np.flatnonzero(flags(values.is_valid()))
    chosen = np.full(count, -1)
    chosen[owners[rows]] = rows
    others = rows[chosen[owners[rows]] != rows]
    if len(clashes := others[~_same(values.take(others), values.take(chosen[owners[others]]))]):
        first, second = sorted((int(clashes[0]), int(chosen[owners[clashes[0]]])))
        raise UsageError(
            f"{sheet.text(key)[first].as_py()} has one {name.removeprefix(META_PREFIX)} in "
            f"{sheet.place(first)} and another in {sheet.place(second)}. Keep one of them."
        )
    return values.take(pa.array(chosen, mask=chosen < 0))


def _same(one: Any, other: Any) -> Any:
    if pa.types.is_list(one.type) or pa.types.is_floating(one.type):  # lists, and NaN
        pairs = zip(one.to_pylist(), other.to_pylist(), strict=True)
        return np.array([repr(a) == repr(b) for a, b in pairs], bool)
    return flags(pc.equal(one, other))
