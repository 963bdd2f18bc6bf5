"""From the rows that `updated` and `pack --update` take to a view, refusing all that is unclear.

A row names a record by its key, and by its split where several have that key. Its other cells are
the new label, group and meta, and an empty one changes nothing. The rows are read as any list is.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.dataset.contents import Contents, with_sizes
from shardkit.dataset.views import SETS_COLUMN, Updated, filled_table
from shardkit.errors import UsageError
from shardkit.format.annotation_columns import BYTES
from shardkit.format.index import MAX_GROUP_BYTES
from shardkit.format.keys import LABEL_SETS, META_PREFIX, META_TYPES
from shardkit.loading.hashing import Numbers
from shardkit.loading.options import log
from shardkit.options import PackOptions
from shardkit.sources.base import without_point_zero
from shardkit.sources.columns import flags, named
from shardkit.sources.lists import files, format_of
from shardkit.sources.lists.cells import GAP, NO_TEXT, TEXT, Column, joined, matches, whole
from shardkit.sources.lists.roles import columns_named, role_of, squeezed
from shardkit.sources.lists.sheet import Sheet
from shardkit.storage import canonical
from shardkit.text import counted, printable, some

# `class` holds names and `label_index` numbers. The others hold whichever is the only reading.
_LABEL_COLUMNS = ("label", "labels", "class", "classes", "label_index")
_ROW_COUNTERS = ("column_1", "unnamed: 0", "__index_level_0__")  # what pandas saves its index as
_GAP_WORDS = ("na", "n/a", "nan", "null")  # as R, SQL and str() write a missing value
_INTEGER = re.compile(r"-?[0-9]{1,18}")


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
    classes, types, values = list(contents.classes), dict(contents.meta_types), {}
    sources: dict[str, str] = {}
    warnings = []
    labels = columns_named(sheet, label_column, "label_column")
    targets = {
        title: "label" if title in labels else _target(title, sheet, contents)
        for title in sheet.columns
        if title not in (key, "split", *_ROW_COUNTERS)
    }
    for title, column in targets.items():
        if sources.setdefault(column, title) != title:
            raise UsageError(
                f"{sheet.title} has both {sources[column]!r} and {title!r}, which set the same "
                "thing. Leave one out."
            )
        if column == "label":
            column = SETS_COLUMN if contents.multi_label else column
            values[column] = _labels(sheet, title, classes, contents.multi_label)
        elif column == "group":
            values[column] = _groups(sheet, title)
        elif column in ("width", "height"):
            _check_unchanged(sheet, title, contents.table([column])[column].take(numbers))
        elif types.get(column.removeprefix(META_PREFIX)) == BYTES:
            _check_same_sizes(sheet, title, with_sizes(contents.table([column]))[0].take(numbers))
        elif not sheet.columns[title].empty:
            is_new = title == column.removeprefix(META_PREFIX) and title not in types
            if is_new and "label" not in targets.values():
                _refuse_if_like_labels(sheet, title, contents.classes)
            values[column] = _meta(sheet, title, column.removeprefix(META_PREFIX), types)
    if not values:
        raise UsageError(f"{sheet.title} has nothing to set. Add a column `label`, or one of meta.")

    distinct, owners = np.unique(numbers, return_inverse=True)
    table = pa.table(
        {name: _one_each(sheet, key, name, v, owners, len(distinct)) for name, v in values.items()}
    )
    before = filled_table(contents, table.column_names, types).take(distinct)
    changed = {
        _shown(name, contents): int(np.sum(flags(new.is_valid()) & ~_same(before[name], new)))
        for name, new in zip(table.column_names, table.columns, strict=True)
    }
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


# Which records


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
    given = _with_extensions(sheet.columns[key].as_text(key), keys)
    candidates = np.flatnonzero(flags(pc.is_in(keys, given.combine_chunks())))
    stored = keys.take(candidates)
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


def _with_extensions(given: pa.ChunkedArray, keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Let an id stand for the key that is that id and an extension, as in a list for `pack`."""
    is_key = pc.is_in(given, keys.filter(pc.is_in(keys, given.combine_chunks())).combine_chunks())
    if flags(is_key).all():
        return given
    without_extension = partial(pc.replace_substring_regex, pattern=r"\.[^./]*$", replacement="")
    ids = given.filter(pc.invert(is_key)).combine_chunks()
    found = pc.unique(keys.filter(pc.is_in(without_extension(keys), ids)))
    stems = without_extension(found)
    if len(twice := np.flatnonzero(pc.index_in(stems, stems).to_numpy() != np.arange(len(stems)))):
        stem = stems[twice[0]]
        either = some(found.filter(pc.equal(stems, stem)).to_pylist())
        raise UsageError(f"The id {stem} fits several keys: {either}. Give the whole key.")
    return pc.coalesce(found.take(pc.index_in(given, stems)).cast(given.type), given)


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


# Which values


def _target(title: str, sheet: Sheet, contents: Contents) -> str:
    """Return the column that one of the sheet's sets. `Split.table` can be given back as it is."""
    name = title.removeprefix(META_PREFIX)
    known = {meta.lower(): meta for meta in contents.meta_types} | {
        m: m for m in contents.meta_types
    }
    if contents.multi_label and name == LABEL_SETS:
        return "label"
    if contents.multi_label and title == "label" and sheet.columns[title].empty:
        return "no label"  # as in the table of such a dataset; an empty column sets nothing
    if name in known and (title != name or META_PREFIX + name not in sheet.columns):
        if title == "label" and contents.classes:
            raise UsageError(
                "These records have labels and also a meta column `label`. Name the column "
                "`class` or `meta/label`."
            )
        return META_PREFIX + known[name]
    if title.lower() in _LABEL_COLUMNS:
        return "label"
    return title if title in ("group", "width", "height") else META_PREFIX + name


def _refuse_if_like_labels(sheet: Sheet, title: str, classes: Sequence[str]) -> None:
    """Stop at a new meta column whose title or values suggest that it should set the labels."""
    cells = set(sheet.sample(title))
    names = cells.issubset(classes) and not all(map(_INTEGER.fullmatch, cells))
    if names or role_of(title) == "label" or "label" in title.lower():
        raise UsageError(
            f"The column {title!r} of {sheet.title} could hold labels or new meta. To change the "
            f"labels, name it `label`, or give `pack` its name as --label-column. To add it as "
            f"meta, name it {META_PREFIX}{title}."
        )


def _without_gaps(sheet: Sheet, title: str) -> Any:
    text = sheet.text(title)
    return pc.if_else(matches(text, GAP), NO_TEXT, text)


def _groups(sheet: Sheet, title: str) -> Any:
    groups = _without_gaps(sheet, title)
    if (pc.max(pc.binary_length(groups)).as_py() or 0) > MAX_GROUP_BYTES:
        raise UsageError(
            f"A group in {sheet.title} has over {MAX_GROUP_BYTES:,} bytes. Shorten it."
        )
    return groups


def _check_unchanged(sheet: Sheet, title: str, stored: pa.ChunkedArray) -> None:
    if (other := flags(pc.not_equal(whole(sheet.text(title)), stored.cast(TEXT)))).any():
        raise UsageError(
            f"The {title} in {sheet.place(other.argmax())} is not the image's, which cannot be "
            f"changed. To keep it as meta, name the column {META_PREFIX}{title}."
        )


def _check_same_sizes(sheet: Sheet, title: str, stored: pa.ChunkedArray) -> None:
    """`Split.table` shows an attachment's size, and may be given back."""
    given = whole(_without_gaps(sheet, title))
    if (other := flags(pc.not_equal(given, stored.cast(TEXT).fill_null("")))).any():
        raise UsageError(
            f"{title} is an attachment, and {sheet.place(other.argmax())} would change it. To "
            "replace the files, pack again: leave it out with --meta-columns, and give --attach."
        )


def _meta(sheet: Sheet, title: str, name: str, types: dict[str, str]) -> Any:
    """Return a column as the type that it has in the dataset. A new one joins `types`."""
    column = sheet.columns[title]
    if column.form == "text":  # where a blank is no value, and a list can only be JSON
        column = Column(pc.if_else(sheet.text(title).is_valid(), column.values, NO_TEXT), "text")
    if name not in types:
        types[name], values = column.narrowest(title)
        return values
    kind = types[name]
    values = column.as_kind(kind, title)
    is_text = column.values.type == TEXT and column.form != "json"
    if is_text and (kind == "json" or kind.startswith("list")):
        parsed = (_json_or_text(text) for text in column.values.to_pylist())
        values = Column.of_objects(parsed, title).as_kind(kind, title)
    elif values is None and kind == "int":  # one gap makes pandas write 3 as 3.0
        values = Column(whole(_without_gaps(sheet, title)), "text").as_kind(kind, title)
    if values is None:
        raise UsageError(
            f"The meta column {name} is {kind}, and in {sheet.title} it is "
            f"{column.narrowest(title)[0]}. Correct the values, or give the column a new name."
        )
    return values


def _json_or_text(text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except ValueError:
        return text


def _labels(sheet: Sheet, title: str, classes: list[str], multi_label: bool) -> Any:
    """Return each row's label, or its list of them. New names join `classes`."""
    cells = pc.dictionary_encode(_without_gaps(sheet, title).combine_chunks())
    position = {name: number for number, name in enumerate(classes)}
    spellings = cells.dictionary.to_pylist()
    listed = [[cell] if cell in position else _names_in(cell, multi_label) for cell in spellings]
    names = {name for its in listed for name in its}

    def where(name: str) -> str:
        cell = next(number for number, its in enumerate(listed) if name in its)
        return f"{name!r} in {sheet.place(cells.indices.index(cell).as_py())}"

    numbers = _as_numbers(names, title.lower(), classes, where)
    if numbers is None:
        gaps = sorted(name for name in names.difference(position) if name.lower() in _GAP_WORDS)
        if gaps and title.lower() not in ("class", "classes"):
            raise UsageError(
                f"The label {where(gaps[0])} may stand for an empty cell. Blank it, or name the "
                "column `class` if it is a new class."
            )
        classes += _new_classes(names.difference(position), classes, where)
        numbers = {name: number for number, name in enumerate(classes)}
    labels = [sorted({numbers[name] for name in its}) for its in listed]
    if multi_label:
        return pa.array(labels, META_TYPES["list<int>"]).take(cells.indices)
    return pa.array([its[0] for its in labels], pa.int32()).take(cells.indices)


def _names_in(cell: str, multi_label: bool) -> list[str]:
    listed = _json_or_text(cell)
    if not multi_label:
        if isinstance(listed, list | dict) or "|" in cell:
            raise UsageError(f"The label {cell!r:.80} is a list, and these records have one label.")
        return [without_point_zero(cell)]
    if not isinstance(listed, list) and re.search(r"[\[\],;]", cell):
        raise UsageError(f'Write the labels {cell!r:.80} as cat|dog, or as ["cat", "dog"].')
    parts = map(str, listed) if isinstance(listed, list) else cell.split("|")
    return [without_point_zero(part.strip()) for part in parts if part.strip()]


def _as_numbers(
    names: set[str], title: str, classes: Sequence[str], where: Any
) -> Mapping[str, int] | None:
    """Return the labels if the cells are label numbers, and None if they are class names."""
    if title in ("class", "classes") or (title != "label_index" and not classes):
        return None
    numbers = {name: int(name) for name in sorted(names) if _INTEGER.fullmatch(name)}
    unfit = sorted(name for name in names if not 0 <= numbers.get(name, -1) < len(classes))
    if title != "label_index" and any(map(_INTEGER.fullmatch, classes)):
        if unfit:
            return None
        if other := next((name for name, n in numbers.items() if classes[n] != name), None):
            raise UsageError(
                f"The label {where(other)} could be the class {other!r}, or label number {other}, "
                f"which is {classes[int(other)]!r}. Name the column `class` or `label_index`."
            )
    elif title != "label_index" and not numbers:
        return None
    if unfit:
        raise UsageError(
            f"The labels are numbers, but {where(unfit[0])} is not one from 0 to "
            f"{len(classes) - 1}. Correct it, or name the column `class` if it holds class names."
        )
    return numbers


def _new_classes(names: set[str], classes: Sequence[str], where: Any) -> list[str]:
    def plain(name: str) -> str:
        return str(int(name)) if _INTEGER.fullmatch(name) else squeezed(name) or name

    known = {plain(name): name for name in classes}
    numeric = all(map(_INTEGER.fullmatch, names))
    added = sorted(names, key=int) if numeric else sorted(names)
    for name in added:
        if (twin := known.setdefault(plain(name), name)) != name:
            raise UsageError(f"The label {where(name)} is almost the class {twin!r}. Spell it so.")
    return added
