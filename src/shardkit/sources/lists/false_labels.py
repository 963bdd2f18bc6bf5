"""Cells of a label column that name no class, as the rest of their rows show."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.sources.columns import codes, flags, named
from shardkit.sources.lists.cells import matches
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.lists.vocabulary import EXTENSION
from shardkit.text import counted

_ENOUGH_ROWS = 20  # to show that a label which occurs once is odd
_TOTAL = r"(?i:(?:grand |sub)?totals?|sum|count):?"


def without_totals(label: Any, paths: Any, absent: NDArray[np.bool_]) -> pa.DictionaryArray:
    """Blank the label of a row such as `Total,150`: no file, and a label of its own."""
    numbers, names = codes(label)
    suspect = absent & _one_offs(numbers)
    if suspect.any():
        has_extension = flags(pc.match_substring_regex(paths, EXTENSION + "$"))
        counts = [n for n, name in enumerate(names) if name.isdigit()]
        # Among ids it could be a missing image, unless its word or its number stands out.
        only_number = np.isin(numbers, counts) & (len(counts) == 1)
        stands_out = flags(matches(paths, _TOTAL)) | only_number
        numbers[suspect & ~has_extension & (has_extension[~absent].all() | stands_out)] = -1
    return named(numbers, names)


def check_short_rows(sheet: Sheet, label: Any, classes: Collection[str]) -> list[str]:
    """A row that lacks a cell may hold the next column's value, or half a word, as its label."""
    if not sheet.short:
        return []
    numbers, names = codes(label)
    short = sheet.is_short() & (numbers >= 0)
    once, whole = _one_offs(numbers), ~short & (numbers >= 0)
    telling = whole.sum() >= _ENOUGH_ROWS and not (once & whole).any()
    for row in np.flatnonzero(short & once & telling):
        if names[numbers[row]] not in classes:
            raise ShardkitError(
                f"There are fewer cells in {sheet.place(row)} than in the header, and no other row "
                f"has its label, {names[numbers[row]]!r}. Complete it, with a separator for each "
                "empty cell."
            )
    if not short.any():
        return []
    return [
        f"Took the last columns to be empty in {counted(int(short.sum()), 'row')} with fewer "
        f"cells than the header, starting with {sheet.place(short.argmax())}."
    ]


def _one_offs(numbers: NDArray[np.int32]) -> NDArray[np.bool_]:
    return np.asarray((np.bincount(numbers + 1) == 1)[numbers + 1] & (numbers >= 0))
