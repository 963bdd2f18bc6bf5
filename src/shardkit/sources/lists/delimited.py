"""Step 1 for tables in text, whose cells end at a comma, tab, semicolon, bar or run of spaces.

The first rows show the separator and the header, which may lie under a title or be absent. Arrow
then parses a regular file. Python's csv takes the others, and names the row of a fault.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardkit.errors import ShardkitError
from shardkit.options import PackOptions
from shardkit.sources.base import check_count
from shardkit.sources.columns import flags
from shardkit.sources.lists import format_of
from shardkit.sources.lists.cells import NO_TEXT, TEXT, Column
from shardkit.sources.lists.roles import MAYBE_SPLITS, looks_like_path, role_of, squeezed
from shardkit.sources.lists.sheet import SAMPLE_ROWS, Sheet, unnamed

BATCH_ROWS = 16_384

_TITLE_ROWS = 30
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+")
_LINE_FORMS = (["path"], ["path", "label"], ["path", "split"], ["path", "label", "split"])

Rows = list[list[str]]


class _Shape(NamedTuple):
    separator: str
    spaced: bool  # a space follows each separator
    header: list[str] | None
    known: int  # how many names of the header have a role
    skipped_rows: int  # the header and what is above it
    skipped_lines: int
    sample: Rows  # the first rows after those

    def evidence(self) -> tuple[int, bool, bool]:
        """What speaks for this separator: known names, divided rows, a path that ends at it."""
        rows = list(filter(_filled, self.sample))
        divides = 2 * sum(len(row) > 1 for row in rows) > len(rows)
        return self.known, divides, any(_has_path(row[:-1]) for row in rows)


class _BadQuote(ShardkitError):
    pass


def read_table(
    name: str, lines: Callable[[], Iterable[str]], utf8: Any, options: PackOptions
) -> Sheet | None:
    """Read the text that `lines` opens, unless it is no table. `utf8` is its bytes, for Arrow."""
    kind, first_lines = format_of(name), list(islice(lines(), 10 * SAMPLE_ROWS))
    separators = dict.fromkeys(("," if kind == "csv" else "\t") + ",\t;|")
    shape = max((_shape(first_lines, s, options) for s in separators), key=_Shape.evidence)
    known, divides, ends_path = shape.evidence()
    headed = known and len(shape.header or ()) > 1
    if not (headed or (divides and (kind != "text" or ends_path or shape.separator == "\t"))):
        if spaced := _space_table(first_lines, options, expected=kind == "text"):
            shape = spaced
        elif kind == "text" or options.columns:
            return None

    short: list[int] = []
    if not utf8 or shape.spaced or (table := _regular_table(utf8, shape)) is None:
        width = len(shape.header or [""])
        try:
            table = table_of(_rows(name, lines(), shape, short, csv.QUOTE_MINIMAL), width)
        except _BadQuote:
            if shape.separator != "\t":
                raise
            # Many programs write TSV without any quoting, so a quote in it is only a character.
            table = table_of(_rows(name, lines(), shape, short := [], csv.QUOTE_NONE), width)

    # In lower case, so that how a header was typed changes no dataset.
    typed = [" ".join(cell.split()) or unnamed(n) for n, cell in enumerate(shape.header or ())]
    names = [title.lower() for title in typed] or table.column_names
    if twice := [title for title in names if names.count(title) > 1]:
        raise ShardkitError(f"{name} has two columns named {twice[0]!r}. Rename one.")
    columns = {n: Column(cells, "text") for n, cells in zip(names, table.columns, strict=True)}
    sheet = Sheet.of(name, columns, np.arange(len(table)) + shape.skipped_rows + 1)
    sheet.rows["short"] = np.isin(sheet.rows["number"], short)
    sheet = replace(sheet, header=dict(zip(names, typed, strict=False)), separator=shape.separator)
    return _without_headers(sheet, shape.header) if shape.header and len(names) > 1 else sheet


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _has_path(row: Iterable[str]) -> bool:
    return any(map(looks_like_path, row))


def _cells(lines: Iterable[str], separator: str, **dialect: Any) -> Any:
    if separator == " ":  # any run of white space is one separator, and # starts a comment
        lines = ("" if re.match(r"#(?!\S*\.\w+\s)", x) else " ".join(x.split()) for x in lines)
    csv.field_size_limit(max(csv.field_size_limit(), 16 << 20))
    return csv.reader(lines, delimiter=separator, **dialect)


def _shape(lines: list[str], separator: str, options: PackOptions) -> _Shape:
    reader, rows, ends = _cells(lines, separator, skipinitialspace=True), [], [0]
    with suppress(csv.Error):  # reported, with its row, when the whole file is read
        for row in islice(reader, SAMPLE_ROWS):
            rows.append(row)
            ends.append(reader.line_num)
    first_path = next((n for n, row in enumerate(rows) if _has_path(row)), None)
    position, known = (None, 0) if options.columns else _find_header(rows, first_path, options)
    if position is not None:
        header, skipped = rows[position], position + 1
    else:
        header, start = list(options.columns or ()) or None, first_path or 0
        titled = 0 < start < _TITLE_ROWS and max(map(_filled, rows[:start])) < _filled(rows[start])
        position = skipped = start if titled else int(is_note("".join(lines[:1]), rows))
    top = "".join(lines[ends[position] :][:1])
    spaced = separator == " " or 0 < top.count(separator + " ") == top.count(separator)
    return _Shape(separator, spaced, header, known, skipped, ends[skipped], rows[skipped:])


def is_note(line: str, rows: Rows) -> bool:
    """Tell Excel's `sep=;`, or a count of the rows, from the first row."""
    counts = line.strip().isdigit() and len(rows) > 1 and min(map(_filled, rows[1:3])) > 1
    return bool(rows) and (counts or re.match(r'"?sep=.', line) is not None)


def _given(options: PackOptions) -> list[str]:
    given = (options.path_column, options.label_column, options.split_column, options.group_column)
    return [name for name in given if name]


def _find_header(rows: Rows, first_path: int | None, options: PackOptions) -> tuple[Any, int]:
    """Return the header's position or None, and how many of its names have a role."""
    given = {squeezed(name) for name in _given(options) if not name.isdigit()}
    top, widths = rows[:_TITLE_ROWS], list(map(_filled, rows))
    scores = [sum(n in given or bool(role_of(n)) for n in {*map(squeezed, row)}) for row in top]
    # It lies above the first path, unless that is in a narrower title such as `From 1.jpg on`.
    eligible = [
        n
        for n, row in enumerate(top)
        if widths[n]
        and not _has_path(row)
        and (
            first_path is None or n < first_path or (scores[n] > 1 and widths[n] > max(widths[:n]))
        )
    ]
    if not eligible:
        return None, 0
    best = max(eligible, key=lambda n: (scores[n], widths[n], n if first_path else -n))
    below = sorted(filter(None, widths[best + 1 :]))
    width = below[len(below) // 2] if below else 1
    # One known word is too little in a title such as `Name: survey`, or in a row of a list of ids
    # whose class is `key` or `picture`.
    by_number = first_path is None and (options.path_column or "").isdigit()
    fits = widths[best] >= min(width, 2) and (not by_number or role_of(rows[best][0]))
    if scores[best] > 1 or (scores[best] and fits):
        return best, scores[best]
    # With no name to go by, it is a full row whose values do not come again below.
    # pandas leaves its index without a name, and numbers columns that have none.
    wide = [n for n in eligible if widths[n] + (not rows[n][0]) >= max(width, 2)]
    if not wide or by_number or not below:
        return None, 0
    row = rows[guess := wide[0 if first_path is None else -1]]
    numbered = list(filter(None, row)) == list(map(str, range(widths[guess])))
    pairs = (zip(row, other, strict=False) for other in rows[guess + 1 :] if other != row)
    return guess if numbered or not any(a == b != "" for p in pairs for a, b in p) else None, 0


def _space_table(lines: list[str], options: PackOptions, *, expected: bool) -> _Shape | None:
    """Return the shape of columns between spaces, if a header, a flag or numbers show them."""
    shape, given = _shape(lines, " ", options), _given(options)
    header, rows = shape.header, list(filter(None, shape.sample))
    if options.columns:
        return None if list(map(role_of, options.columns)) in _LINE_FORMS else shape
    named = {squeezed(name) for name in given} - {"path", "label", "split", "none", "1", "2", "3"}
    if not rows or (header and expected and line_header(header) and not named):
        return None
    widths = {len(row) for row in rows}
    numbers = all(_NUMBER.fullmatch(cell) for row in rows for cell in row[1:])
    above = header or "".join(lines[: shape.skipped_lines][-1:]).split()
    if len(above) > 1 and above[0] != "#" and not any(map(_NUMBER.fullmatch, above)):
        starts_with_path = role_of(above[0]) == "path"
        # CelebA's header leaves the column of paths without a name.
        unnamed_path = _has_path(rows[0][:1]) and not starts_with_path and (numbers or shape.known)
        if unnamed_path and widths == {len(above) + 1}:
            return shape._replace(header=["", *above])
        fits = expected and widths == {len(above)} and (starts_with_path or _has_path(rows[0]))
        if header and (fits or shape.known > 1) and not role_of(" ".join(header)):
            return shape
    if header or len(widths) > 1 or len(rows[0]) < 2:
        return None
    path, label = (options.path_column or "", options.label_column or "")
    moved = (path.isdigit() and path != "1") or (label.isdigit() and label != "2")
    one_cell = options.labels or options.label_pattern or options.classes
    asked = any(map(str.isdigit, given)) or (_has_path(rows[0]) and not one_cell)
    return shape if moved or (numbers and asked and len(rows[0]) > 2) else None


def _regular_table(stream: Any, shape: _Shape) -> pa.Table | None:
    """Let Arrow read it, which is faster. None where it fails, or might hide an open quote."""
    width = len(shape.header or ()) or max(map(len, shape.sample), default=1)
    names, tabs, batches = list(map(unnamed, range(width))), shape.separator == "\t", []
    with suppress(pa.ArrowInvalid):
        for batch in pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                column_names=names, skip_rows=shape.skipped_lines, block_size=4 << 20
            ),
            pyarrow.csv.ParseOptions(
                delimiter=shape.separator,
                quote_char=not tabs and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, TEXT), null_values=[""], strings_can_be_null=True
            ),
        ):
            doubt = '^"' if tabs else r"[\r\n]"
            if any(pc.any(pc.match_substring_regex(c, doubt)).as_py() for c in batch.columns):
                return None
            batches.append(batch)
            check_count(sum(map(len, batches)))
        return pa.Table.from_batches(batches) if batches else None
    return None


def _rows(
    name: str, lines: Iterable[str], shape: _Shape, short: list[int], quoting: int
) -> Iterator[list[str]]:
    """Yield the rows, and add to `short` the numbers of those that end before the last name."""
    lines, separator = islice(lines, shape.skipped_lines, None), shape.separator
    reader = _cells(lines, separator, skipinitialspace=shape.spaced, quoting=quoting, strict=True)
    # Between spaces, one more word would shift the cells, so even without a header the width holds.
    model = shape.header or (max(shape.sample, key=len) if separator == " " else [])
    named = max((n + 1 for n, title in enumerate(model) if title.strip()), default=0)
    width, number, line = len(model) or None, shape.skipped_rows, 0
    try:
        for row in reader:
            if width and _filled(row[width:]):
                raise ShardkitError(
                    f"Row {number + 1} of {name} has {len(row)} cells, but there are {width} "
                    f"columns. Put quotes around a value that holds {separator!r}."
                )
            if reader.line_num > line + 1:  # a value of several lines, or two stray quotes?
                inner = (x.split(separator) for cell in row for x in cell.splitlines()[1:])
                if any(
                    len(x) == len(row) > 1 and (separator == "\t" or _has_path(x)) for x in inner
                ):
                    raise csv.Error("it takes in the rows below")
            number, line = number + 1, reader.line_num
            if 1 < len(row) < named:
                short.append(number)
            yield row[:width]
    except csv.Error as error:
        raise _BadQuote(
            f"Row {number + 1} of {name} has a quote that does not end with its cell ({error}). "
            'Close it, and write "" for a quote inside a quoted value.'
        ) from None


def table_of(rows: Iterator[list[str]], min_columns: int = 1) -> pa.Table:
    tables = [pa.table({unnamed(n): pa.array([], TEXT) for n in range(min_columns)})]
    while batch := [row or [""] for row in islice(rows, BATCH_ROWS)]:
        arrays = (pa.array(cells, TEXT) for cells in zip_longest(*batch))
        blanked = (pc.if_else(pc.equal(array, ""), NO_TEXT, array) for array in arrays)
        tables.append(pa.table({unnamed(n): array for n, array in enumerate(blanked)}))
        check_count(sum(map(len, tables)))
    return pa.concat_tables(tables, promote_options="default")


def _without_headers(sheet: Sheet, header: list[str]) -> Sheet:
    """Drop the headers of exports that were joined with `cat`, unless their columns differ."""

    def as_names(cells: Any) -> Any:
        return pc.utf8_lower(pc.utf8_trim(cells.fill_null(""), ' \t"\ufeff'))

    names, cells = [cell.strip().lower() for cell in header], [*sheet.columns.values()]
    first = as_names(cells[next(n for n, name in enumerate(names) if name)].values)
    rows = np.flatnonzero(flags(pc.is_in(first, pa.array(filter(None, names), TEXT))))
    worded, wanted = {n for n in names if n and not n.isdigit()}, np.ones(len(sheet), bool)
    suspects = (as_names(column.values.take(rows)).to_pylist() for column in cells)
    for row, *found in zip(rows, *suspects, strict=True):
        wanted[row] = found != names
        if wanted[row] and len(worded.intersection(found)) > 1 and not _has_path(found):
            raise ShardkitError(
                f"There is a second header, with other columns or another order, in "
                f"{sheet.place(row)}. Give the parts as separate files, which are matched by name."
            )
    return sheet.keep(wanted)


def line_header(words: Sequence[str]) -> dict[str, str]:
    """Return the words by role, if they name a path, and perhaps a label and a split, in turn."""
    if not words or role_of(words[0]) != "path":
        return {}
    last = squeezed(words[-1])
    has_split = role_of(last) == "split" or (len(words) == 3 and last in MAYBE_SPLITS)
    roles = ["path", "label"][: len(words) - has_split] + ["split"] * has_split
    return dict(zip(roles, words, strict=True)) if len(roles) == len(words) else {}
