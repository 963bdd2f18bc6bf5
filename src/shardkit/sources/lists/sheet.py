"""The rows of one or more lists, in columns, with the place that each row came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.sources.lists.cells import TEXT, Column, as_text, concatenate, joined, trimmed
from shardkit.text import some


@dataclass(frozen=True)
class Sheet:
    """Rows are numbered as a spreadsheet shows them. A pipeline's rows have no files."""

    columns: dict[str, Column]
    numbers: NDArray[np.int64]
    files: Sequence[str] = ()
    origins: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    headed: bool = True
    lines: bool = False  # a text list, whose labels may still end in a split
    # By file, the numbers of the rows that have fewer cells than the header.
    short: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @classmethod
    def of_file(
        cls, name: str, columns: dict[str, Column], numbers: Any, *, headed: bool = True
    ) -> Sheet:
        """Build the sheet of one file, without its blank rows."""
        origins = np.zeros(len(numbers), np.int32)
        filled = np.zeros(len(numbers), bool)
        for column in columns.values():
            if not filled.all():
                values = trimmed(column.values) if column.form == "text" else column.values
                filled |= values.is_valid().to_numpy()
        return cls(columns, np.asarray(numbers, np.int64), [name], origins, headed).keep(filled)

    @classmethod
    def combine(cls, sheets: Sequence[Sheet]) -> Sheet:
        """Stack the sheets of single files, matching columns by name."""
        filled = [sheet for sheet in sheets if len(sheet)] or sheets[:1]
        if odd := next((s for s in filled if s.headed != filled[0].headed), None):
            raise ShardkitError(
                f"Only one of {filled[0].title} and {odd.title} has a header. Give all the lists "
                "the same columns, or pack them one at a time with --append."
            )
        names = dict.fromkeys(name for sheet in filled for name in sheet.columns)
        return cls(
            {n: concatenate([s.columns.get(n, len(s)) for s in filled], n) for n in names},
            np.concatenate([sheet.numbers for sheet in sheets]),
            [sheet.files[0] for sheet in sheets],
            np.repeat(np.arange(len(sheets), dtype=np.int32), [len(sheet) for sheet in sheets]),
            filled[0].headed,
            short={name: rows for sheet in sheets for name, rows in sheet.short.items()},
        )

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def title(self) -> str:
        return some(self.files, 2) or "the pipeline's output"

    def keep(self, wanted: NDArray[np.bool_]) -> Sheet:
        if wanted.all():
            return self
        mask = pa.array(wanted)
        return replace(
            self,
            columns={n: Column(c.values.filter(mask), c.form) for n, c in self.columns.items()},
            numbers=self.numbers[wanted],
            origins=self.origins[wanted] if self.files else self.origins,
        )

    def is_short(self) -> NDArray[np.bool_]:
        pairs = [
            (n << 40) + np.array(self.short[f]) for n, f in enumerate(self.files) if f in self.short
        ]
        return np.isin((self.origins.astype(np.int64) << 40) + self.numbers, np.concatenate(pairs))

    def text(self, name: str, limit: int | None = None) -> pa.ChunkedArray:
        """Return a column, or its first rows, as trimmed text with null for a blank."""
        values, form = self.columns[name]
        return trimmed(as_text(Column(values[:limit], form), name))

    def places(self, rows: NDArray[Any]) -> pa.Array:
        """Return `row 7 of train.csv` for each of these positions."""
        if not self.files:
            return pa.repeat(pa.scalar("a row of the pipeline", TEXT), len(rows))
        files = pa.array(self.files, TEXT).take(self.origins[rows])
        return joined("row ", pa.array(self.numbers[rows]), " of ", files)

    def place(self, row: int | np.integer[Any]) -> str:
        return str(self.places(np.array([row]))[0].as_py())
