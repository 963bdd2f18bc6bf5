"""The rows of one or more lists, in columns, with the place that each row came from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError, UsageError
from shardkit.sources.columns import flags
from shardkit.sources.lists.cells import TEXT, Column, Mask, joined, trimmed
from shardkit.text import counted, some

SAMPLE_ROWS = 200  # from which the layout of a list is told
LINES = "\n"  # the separator of a sheet that was read as lines, and not as a table

# Rows are numbered as a spreadsheet shows them. A short one has fewer cells than the header.
_ROW = np.dtype([("file", np.int32), ("number", np.int64), ("short", bool)])

Lacking = dict[str, tuple[str, bool]]
"""For each thing that a file lacks: what to say if all files do, and whether that is fatal."""


def unnamed(position: int) -> str:
    return f"column_{position + 1}"


@dataclass(frozen=True)
class Sheet:
    columns: dict[str, Column]
    rows: NDArray[Any]
    files: Sequence[str]  # none for a pipeline's rows
    header: Mapping[str, str]  # each column's name as it was typed; empty without a header
    separator: str = ""  # of the cells of a text file
    warnings: list[str] = field(default_factory=list)
    lacking: Lacking | None = None  # set if this is one file of a list that is read in parts

    @classmethod
    def of(cls, file: str, columns: dict[str, Column], numbers: Any) -> Sheet:
        """Build the sheet of one file, without its blank rows."""
        rows, filled = np.zeros(len(numbers), _ROW), np.zeros(len(numbers), bool)
        rows["number"] = numbers
        for values, form in columns.values():
            if not filled.all():
                filled |= (trimmed(values) if form == "text" else values).is_valid().to_numpy()
        return cls(columns, rows, [file] if file else [], {n: n for n in columns}).keep(filled)

    @classmethod
    def combine(cls, sheets: Sequence[Sheet]) -> Sheet:
        """Stack the sheets of single files, matching columns by name."""
        filled = [sheet for sheet in sheets if len(sheet)] or sheets[:1]
        if odd := next((s for s in filled if bool(s.header) != bool(filled[0].header)), None):
            raise ShardkitError(
                f"Only one of {filled[0].title} and {odd.title} has a header. Give all the lists "
                "the same columns, or pack them one at a time with --append."
            )
        rows = np.concatenate([sheet.rows for sheet in sheets])
        rows["file"] = np.repeat(np.arange(len(sheets)), [len(sheet) for sheet in sheets])
        columns = {n: _stacked(filled, n) for n in {n: 0 for s in filled for n in s.columns}}
        header = {name: typed for sheet in filled[::-1] for name, typed in sheet.header.items()}
        return cls(columns, rows, [sheet.files[0] for sheet in sheets], header, filled[0].separator)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def title(self) -> str:
        return some(self.files, 2) or "the pipeline's output"

    def keep(self, wanted: Mask) -> Sheet:
        if wanted.all():
            return self
        columns = {n: Column(c.values.filter(wanted), c.form) for n, c in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[wanted])

    @cached_property
    def fields(self) -> dict[str, tuple[str, ...]]:
        """The way to each field inside a column of objects, by its dotted name."""
        found: dict[str, tuple[str, ...]] = {}
        for name, (values, form) in self.columns.items():
            if form == "json" or pa.types.is_nested(values.type):
                # From all over the list, since its test rows may come last and have other fields.
                objects = pc.match_substring(values, '{"') if form == "json" else values.is_valid()
                rows, chosen = np.flatnonzero(flags(objects)), np.zeros(len(self), bool)
                chosen[rows[:SAMPLE_ROWS]] = chosen[rows[:: -len(rows) // SAMPLE_ROWS - 1]] = True
                sample = list(Column(values.filter(chosen), form).objects())
                found |= {".".join(way): way for way in _ways(sample, (name,))}
        return found

    def column(self, name: str, limit: int | None = None) -> Column:
        """Return a column or a field inside one, or only its first rows."""
        outer, *way = [name] if name in self.columns else self.fields[name]
        top = self.columns[outer].take(slice(limit))
        return Column.of_objects((_follow(v, way) for v in top.objects()), name) if way else top

    def text(self, name: str, limit: int | None = None) -> pa.ChunkedArray:
        """Return a column, or its first rows, as trimmed text with null for a blank."""
        return trimmed(self.column(name, limit).as_text(name))

    def sample(self, name: str) -> list[str]:
        """Return the first values of a column, unless it holds bytes or the like."""
        try:
            return list(self.text(name, SAMPLE_ROWS).drop_null().to_pylist())
        except ShardkitError:
            return []

    def by_file(self, values: Sequence[str | None]) -> pa.Array:
        """Return for each row the value of its file."""
        return pa.array(values or [None], TEXT).take(pa.array(self.rows["file"]))

    def places(self, positions: Any) -> pa.Array:
        """Return `row 7 of train.csv` for each of these positions."""
        if not self.files:
            return pa.repeat(pa.scalar("a row of the pipeline", TEXT), len(positions))
        file, number = (pa.array(self.rows[part][positions]) for part in ("file", "number"))
        return joined("row ", number, " of ", pa.array(self.files, TEXT).take(file))

    def place(self, row: int | np.integer[Any] | Mask) -> str:
        """Name the row at a position, or the first of a mask."""
        return str(self.places([row.argmax() if isinstance(row, np.ndarray) else row])[0])

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)

    def lacks(self, things: Sequence[str], problem: str, *, fatal: bool) -> None:
        """Refuse or warn, unless other files of the list may yet have these things."""
        if self.lacking is not None:
            self.lacking.update(dict.fromkeys(things, (problem, fatal)))
        elif fatal:
            raise UsageError(problem)
        else:
            self.warn(problem)

    def warn_of(self, rows: Mask, what: str) -> None:
        """Warn if there are such rows. Their count takes the place of `{rows}`."""
        if count := int(rows.sum()):
            self.warn(
                f"{what.format(rows=counted(count, 'row'))}, starting with {self.place(rows)}."
            )


def _stacked(sheets: Sequence[Sheet], name: str) -> Column:
    pieces = {n: c for n, s in enumerate(sheets) if (c := s.columns.get(name)) and not c.empty}
    if len({(piece.form, piece.values.type) for piece in pieces.values()}) > 1:
        pieces = {n: piece.as_json(name) for n, piece in pieces.items()}
    model, form = next(iter(pieces.values()), Column(pa.chunked_array([], TEXT), "text"))
    chunks: list[pa.Array] = []
    for n, sheet in enumerate(sheets):
        chunks += pieces[n].values.chunks if n in pieces else [pa.nulls(len(sheet), model.type)]
    return Column(pa.chunked_array(chunks, model.type), form)


def _ways(value: Any, way: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for item in value if isinstance(value, list) else ():
        yield from _ways(item, way)
    for name, item in value.items() if isinstance(value, dict) else ():
        yield (*way, name)
        yield from _ways(item, (*way, name))


def _follow(value: Any, way: Sequence[str]) -> Any:
    """Return a field of an object, or of each object in a list."""
    if not way:
        return value
    if isinstance(value, list):
        return [_follow(item, way) for item in value]
    return _follow(value.get(way[0]), way[1:]) if isinstance(value, dict) else None
