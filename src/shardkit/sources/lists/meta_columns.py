"""Giving the other columns of a list their types."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError
from shardkit.format.meta import PREFIX
from shardkit.sources.columns import flags
from shardkit.sources.lists.cells import TEXT_PATTERNS, Column, convert, infer, matches
from shardkit.sources.lists.sheet import Sheet

_NUMERIC = r"[-+]?\p{Nd}+(?:[.,\p{Zs}]\p{Nd}+)*(?:[eE][-+]\d+)?"


def read_meta(
    sheet: Sheet, columns: tuple[str, ...], known: Mapping[str, str], warnings: list[str]
) -> dict[str, tuple[str, pa.ChunkedArray]]:
    """Return the kind and values of each column that holds any. Known columns keep their kind."""
    spellings = {name.lower(): name for name in known}
    meta: dict[str, tuple[str, pa.ChunkedArray]] = {}
    for title in columns:
        column = sheet.columns[title]
        name = title.removeprefix(PREFIX)
        if column.form == "text":  # its header was lower-cased
            name = spellings.get(name, name)
        if column.empty:
            continue
        if name in meta:
            raise ShardkitError(f"{sheet.title} has two columns for {PREFIX}{name}. Rename one.")
        if name in known:
            meta[name] = known[name], _as_known(sheet, title, known[name])
            continue
        meta[name] = infer(column, name)
        if column.form == "text" and meta[name][0] == "string":
            warnings += _nearly_numbers(sheet, title)
    return meta


def _as_known(sheet: Sheet, name: str, kind: str) -> pa.ChunkedArray:
    column = sheet.columns[name]
    if kind == "int" and column.form != "typed":  # one gap makes pandas write 3 as 3.0
        whole = pc.replace_substring_regex(column.values, r"^(-?[0-9]+)\.0$", r"\1")
        column = Column(whole, column.form)
    if (values := convert(column, kind, name)) is not None:
        return values
    start, end = 0, len(sheet)
    while end - start > 1:  # bisect for the first value that does not fit
        middle = (start + end) // 2
        fits = convert(Column(column.values[start:middle], column.form), kind, name) is not None
        start, end = (middle, end) if fits else (start, middle)
    raise ShardkitError(
        f"The dataset stores meta column {name!r} as {kind}, but {sheet.place(start)} has "
        f"{column.values[start].as_py()!r}. Correct it, rename the column, or leave it out with "
        "--meta-columns."
    )


def _nearly_numbers(sheet: Sheet, name: str) -> list[str]:
    """Warn of a column of numbers that a few cells, or decimal commas, have made text."""
    sample = sheet.text(name, 1000).drop_null()
    if 2 * flags(matches(sample, _NUMERIC)).sum() <= len(sample):
        return []
    values = sheet.text(name)
    odd = flags(pc.invert(matches(values, f"[0-9]+|{TEXT_PATTERNS['float']}")))
    if not odd.any():
        return []  # codes such as 007
    row = int(odd.argmax())
    return [
        f"Column {name!r} is stored as text, because {values[row].as_py()[:80]!r} in "
        f"{sheet.place(row)} is not a plain number such as 1234.5."
    ]
