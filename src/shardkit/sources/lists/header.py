"""Finding the separator and the header in the first lines of a text list."""

from __future__ import annotations

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from shardkit.errors import ShardkitError
from shardkit.options import PackOptions
from shardkit.sources.lists import vocabulary as words

SAMPLE_ROWS = 200
_TITLE_ROWS = 30
_SEPARATORS = ",\t;|"


@dataclass(frozen=True)
class Shape:
    separator: str
    spaced: bool  # a space follows each separator
    header: list[str] | None
    skipped_rows: int  # the header and what is above it
    skipped_lines: int
    sample: list[list[str]]  # the first rows after those
    known_names: int

    @property
    def divided_share(self) -> float:
        rows = [row for row in self.sample if _filled(row)]
        return sum(len(row) > 1 for row in rows) / max(len(rows), 1)

    @property
    def path_before_separator(self) -> bool:
        return any(words.looks_like_path(cell) for row in self.sample for cell in row[:-1])

    @property
    def is_table(self) -> bool:
        """Tell a table saved as .txt from lines whose paths happen to hold a separator."""
        if self.header and len(self.header) > 1 and self.known_names:
            return True
        return self.divided_share > 0.5 and (self.separator == "\t" or self.path_before_separator)


def find_shape(head: str, usual_separator: str, options: PackOptions) -> Shape:
    """Return the reading that recognises the most column names, or else divides rows best."""
    separators = dict.fromkeys(usual_separator + _SEPARATORS)
    return max(
        (_shape(head, separator, options) for separator in separators),
        key=lambda s: (s.known_names, s.divided_share > 0.5, s.path_before_separator),
    )


def column_names(header: list[str], title: str) -> list[str]:
    """Return the names in lower case, so that how a header was typed changes no dataset."""
    names = [" ".join(cell.lower().split()) or unnamed(n) for n, cell in enumerate(header)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ShardkitError(f"{title} has two columns named {twice!r}. Rename one.")
    return names


def unnamed(position: int) -> str:
    return f"column_{position + 1}"


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _shape(head: str, separator: str, options: PackOptions) -> Shape:
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
    rows, ends = [], [0]
    with suppress(csv.Error):  # reported, with its row, when the whole file is read
        for row in islice(reader, SAMPLE_ROWS):
            rows.append(row)
            ends.append(reader.line_num)
    position, known = _find_header(rows, options)
    skipped = _title_rows(rows, head) if position is None else position + 1
    start = ends[skipped if position is None else position]
    first_line = next(islice(io.StringIO(head, newline=""), start, None), "")
    spaced = 0 < first_line.count(separator + " ") == first_line.count(separator)
    header = None if position is None else rows[position]
    return Shape(separator, spaced, header, skipped, ends[skipped], rows[skipped:], known)


def _first_path(rows: list[list[str]]) -> int | None:
    return next((n for n, row in enumerate(rows) if any(map(words.looks_like_path, row))), None)


def _title_rows(rows: list[list[str]], head: str) -> int:
    """Count the narrow rows above a table that has no header."""
    first = _first_path(rows)
    if first and first < _TITLE_ROWS and max(map(_filled, rows[:first])) < _filled(rows[first]):
        return first
    return int(bool(rows) and re.match(r'"?sep=.', head) is not None)  # a note for Excel


def _find_header(rows: list[list[str]], options: PackOptions) -> tuple[int | None, int]:
    """Return the header's position, if there is one, and how many of its names are known."""
    given = (options.path_column, options.label_column, options.split_column, options.group_column)
    known = words.SPLIT_NAMES.union(
        *words.PATH_NAMES,
        *words.LABEL_NAMES,
        (words.squeezed(name) for name in given if name and not name.isdigit()),
    )
    first_path = _first_path(rows)
    # A title may name a file or a bucket too, but is narrower than the header below it.
    for n, row in enumerate(rows[:_TITLE_ROWS] if first_path is not None else ()):
        score = len(known.intersection(map(words.squeezed, row)))
        is_widest = all(_filled(title) < _filled(row) for title in rows[:n])
        if (
            score > 1
            and is_widest
            and _first_path(rows[:n]) is not None
            and _first_path([row]) is None
        ):
            return n, score
    above = [n for n, row in enumerate(rows[:first_path][:_TITLE_ROWS]) if _filled(row)]
    if not above:
        return None, 0
    scores = {n: len(known & {words.squeezed(cell) for cell in rows[n]}) for n in above}
    best = max(above, key=lambda n: (scores[n], _filled(rows[n]), n if first_path else -n))
    # A title such as `Name: survey` may hold a known word, but is narrower than the table.
    below = [_filled(row) for row in rows[best + 1 :] if _filled(row)]
    width = sorted(below)[len(below) // 2] if below else 1
    # Among ids, a class that is called `key` or `picture` must not pass for a header.
    by_number = first_path is None and (options.path_column or "").isdigit()
    if scores[best] > 1 or (
        scores[best]
        and _filled(rows[best]) >= min(width, 2)
        and (not by_number or words.squeezed(rows[best][0]) in known)
    ):
        return best, scores[best]
    # pandas gives its index column no name.
    wide = [n for n in above if _filled(rows[n]) + (not rows[n][0]) >= max(width, 2)]
    if not wide or by_number or not below:
        return None, 0
    guess = wide[0 if first_path is None else -1]
    return None if _is_data(rows[guess], rows[guess + 1 :]) else guess, 0


def _is_data(row: list[str], below: list[list[str]]) -> bool:
    """Tell a first row from a header of unknown names: its values come again in their columns."""
    if [cell for cell in row if cell] == [str(n) for n in range(_filled(row))]:
        return False  # how pandas names columns that have no names
    others = (other for other in below if other != row)
    return any(a == b != "" for other in others for a, b in zip(row, other, strict=False))
