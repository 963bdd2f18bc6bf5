"""Reading CSV and TSV. Arrow takes regular files; Python's csv takes the rest and names faults."""

from __future__ import annotations

import csv
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardkit.errors import ShardkitError
from shardkit.sources.base import check_count
from shardkit.sources.columns import flags
from shardkit.sources.lists.cells import NO_TEXT, TEXT, Column
from shardkit.sources.lists.content import Content
from shardkit.sources.lists.header import Shape, column_names, unnamed
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.lists.vocabulary import looks_like_path

_BATCH_ROWS = 16_384
_BLOCK_BYTES = 4 << 20
_MAX_CELL = 16 << 20


class _BadQuote(ShardkitError):
    pass


def sample_sheet(name: str, shape: Shape) -> Sheet:
    width = len(shape.header) if shape.header else None
    return _sheet(name, shape, _table(row[:width] for row in shape.sample))


def read_delimited(content: Content, shape: Shape) -> Sheet:
    table = _read_regular(content, shape) if content.utf8 and not shape.spaced else None
    short = array("q")
    if table is None:
        try:
            table = _table(_rows(content, shape, short, quoted=True))
        except _BadQuote:
            if shape.separator != "\t":
                raise
            # Many programs write TSV without any quoting, so a quote in it is only a character.
            table = _table(_rows(content, shape, short := array("q"), quoted=False))
    sheet = _sheet(content.name, shape, table)
    return replace(sheet, short={content.name: short}) if short else sheet


def _read_regular(content: Content, shape: Shape) -> pa.Table | None:
    """Return None where Arrow fails, or might hide a quote that is never closed."""
    width = len(shape.header) if shape.header else max(map(len, shape.sample), default=1)
    names = [unnamed(position) for position in range(width)]
    tabs = shape.separator == "\t"
    batches, count = [], 0
    with suppress(pa.ArrowInvalid):
        for batch in pyarrow.csv.open_csv(
            content.binary(),
            pyarrow.csv.ReadOptions(
                column_names=names, skip_rows=shape.skipped_lines, block_size=_BLOCK_BYTES
            ),
            pyarrow.csv.ParseOptions(
                delimiter=shape.separator,
                quote_char=False if tabs else '"',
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
            check_count(count := count + len(batch))
        return pa.Table.from_batches(batches) if batches else None
    return None


def _rows(
    content: Content, shape: Shape, short: array[int], *, quoted: bool
) -> Iterator[list[str]]:
    """Yield the rows, and add to `short` the numbers of those that end before the last name."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    reader = csv.reader(
        islice(content.text(newline=""), shape.skipped_lines, None),
        delimiter=shape.separator,
        skipinitialspace=shape.spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    width = len(shape.header) if shape.header else None
    named = max((n + 1 for n, name in enumerate(shape.header or ()) if name.strip()), default=0)
    number, lines = shape.skipped_rows, 0
    try:
        for number, row in enumerate(reader, shape.skipped_rows + 1):
            if width and len(row) > width and "".join(row[width:]).strip():
                raise ShardkitError(
                    f"Row {number} of {content.name} has {len(row)} cells, but the header has "
                    f"{width}. Put quotes around a value that holds {shape.separator!r}."
                )
            if reader.line_num > lines + 1 and _holds_a_row(row, shape.separator):
                raise _bad_quote(content.name, number, "it takes in the rows below")
            if 1 < len(row) < named:
                short.append(number)
            lines = reader.line_num
            yield row[:width]
    except csv.Error as error:
        raise _bad_quote(content.name, number + 1, str(error)) from None


def _bad_quote(name: str, row: int, sign: str) -> _BadQuote:
    return _BadQuote(
        f"Row {row} of {name} has a quote that does not end with its cell ({sign}). "
        'Close it, and write "" for a quote inside a quoted value.'
    )


def _table(rows: Iterable[list[str]]) -> pa.Table:
    rows = iter(rows)
    tables, count = [pa.table({unnamed(0): pa.array([], TEXT)})], 0
    while batch := [row or [""] for row in islice(rows, _BATCH_ROWS)]:
        arrays = (pa.array(cells, TEXT) for cells in zip_longest(*batch))
        columns = {
            unnamed(n): pc.if_else(pc.equal(a, ""), NO_TEXT, a) for n, a in enumerate(arrays)
        }
        tables.append(pa.table(columns))
        check_count(count := count + len(batch))
    return pa.concat_tables(tables, promote_options="default")


def _sheet(name: str, shape: Shape, table: pa.Table) -> Sheet:
    names = column_names(shape.header, name) if shape.header else table.column_names
    nothing = pa.chunked_array([pa.nulls(len(table), TEXT)])
    arrays = [*table.columns, *[nothing] * (len(names) - table.num_columns)]
    columns = {title: Column(cells, "text") for title, cells in zip(names, arrays, strict=True)}
    numbers = np.arange(len(table)) + shape.skipped_rows + 1
    sheet = Sheet.of_file(name, columns, numbers, headed=shape.header is not None)
    if shape.header is None or len(names) == 1:
        return sheet
    return _without_headers(sheet, shape.header)


def _without_headers(sheet: Sheet, header: list[str]) -> Sheet:
    """Drop the headers of exports that were joined with `cat`, unless their columns differ."""
    names = [cell.strip().lower() for cell in header]
    known = pa.array(sorted(filter(None, names)), TEXT)
    worded = {name for name in names if name and not name.isdigit()}
    cells = [column.values for column in sheet.columns.values()]
    first = cells[next(n for n, name in enumerate(names) if name)]
    rows = np.flatnonzero(flags(pc.is_in(_as_names(first), known)))
    wanted = np.ones(len(sheet), bool)
    suspects = zip(*(_as_names(column.take(rows)).to_pylist() for column in cells), strict=True)
    for row, found in zip(rows, suspects, strict=True):
        if list(found) == names:
            wanted[row] = False
        elif len(worded.intersection(found)) > 1 and not any(map(looks_like_path, found)):
            raise ShardkitError(
                f"There is a second header, with other columns or another order, in "
                f"{sheet.place(row)}. Give the parts as separate files, which are matched by name."
            )
    return sheet.keep(wanted)


def _as_names(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_lower(pc.utf8_trim(cells.fill_null(""), ' \t"\ufeff'))


def _holds_a_row(row: list[str], separator: str) -> bool:
    """Tell whether a value of several lines is rather rows that lie between two stray quotes."""
    inner = (line.split(separator) for cell in row for line in cell.splitlines()[1:])
    return any(
        len(cells) == len(row) > 1 and (separator == "\t" or any(map(looks_like_path, cells)))
        for cells in inner
    )
