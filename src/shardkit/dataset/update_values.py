"""What the cells of an update mean: the new label, group and meta of each row.

A title says which column its cells set, and they are read as the type that it has in the dataset.
Where a title or a cell has two readings, the update is refused.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.dataset.contents import Contents, with_sizes
from shardkit.dataset.views import SETS_COLUMN
from shardkit.errors import UsageError
from shardkit.format.annotation_columns import BYTES
from shardkit.format.index import MAX_GROUP_BYTES
from shardkit.format.keys import LABEL_SETS, META_PREFIX, META_TYPES
from shardkit.loading.hashing import Numbers
from shardkit.sources.base import without_point_zero
from shardkit.sources.columns import flags
from shardkit.sources.lists.cells import (
    GAP,
    NO,
    NO_TEXT,
    TEXT,
    YES,
    Column,
    all_match,
    matches,
    whole,
)
from shardkit.sources.lists.roles import columns_named, role_of, squeezed
from shardkit.sources.lists.sheet import Sheet
from shardkit.text import some

# `class` holds names and `label_index` numbers. The others hold whichever is the only reading.
_LABEL_COLUMNS = ("label", "labels", "class", "classes", "label_index")
_ROW_COUNTERS = ("column_1", "unnamed: 0", "__index_level_0__")  # what pandas saves its index as
_GAP_WORDS = ("na", "n/a", "nan", "null")  # as R, SQL and str() write a missing value
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class Values(NamedTuple):
    columns: dict[str, Any]  # named as in `Contents.table`, with a value or a null for each row
    classes: list[str]  # the old ones, and then those that the rows add
    meta_types: dict[str, str]  # likewise


def read_values(
    sheet: Sheet, key: str, label_column: str | None, contents: Contents, numbers: Numbers
) -> Values:
    """Read every column but those that name the records. `numbers` has the record of each row."""
    classes, types, values = list(contents.classes), dict(contents.meta_types), {}
    sources: dict[str, str] = {}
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
    return Values(values, classes, types)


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
    groups = whole(_without_gaps(sheet, title))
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
    _refuse_vectors(sheet, listed)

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


def _refuse_vectors(sheet: Sheet, listed: list[list[str]]) -> None:
    """A list of labels, such as `[0, 1]`, repeats none of them."""
    for names in listed:
        if len(set(names)) < len(names) and all_match(names, f"{YES}|{NO}"):
            raise UsageError(
                f"The labels {some(names, 9)} in {sheet.title} look like a yes or no for each "
                "class. List the classes that the record has instead, as in cat|dog."
            )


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
