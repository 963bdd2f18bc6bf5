"""Class names from a label column, and the signs that a column holds no classes."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.options import PackOptions
from shardkit.planning.labels import listed_classes, without_point_zero
from shardkit.sources.columns import codes, extract, named
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.lists.vocabulary import GAP, GAP_WORDS, squeezed

_MANY_ONE_OFFS = 1000
_NUMBER = re.compile(
    r"-?(?:[0-9]+|[0-9]*[.,][0-9]+(?:[eE][-+]?[0-9]{1,2})?|[0-9]+[eE][-+][0-9]{1,2})"
)
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,]000")
_SHORTENED = re.compile(
    r"-?[1-9](?:[.,][0-9]{1,5})?[eE]\+(?:1[1-9]|[2-9][0-9])"
)  # by a spreadsheet
_KEEP_AS_META = "Give --labels none to keep it as meta, or choose another with --label-column."


def read_labels(
    sheet: Sheet, column: str | None, keys: Any, options: PackOptions, warnings: list[str]
) -> pa.DictionaryArray:
    """Return each row's class name: from `column`, or else by the label pattern from its key."""
    values = sheet.text(column) if column else keys
    classes = set(listed_classes(options) or ())
    what = f"Column {column!r} of {sheet.title}" if column else "--label-pattern"
    if options.label_pattern:
        texts, values = values, extract(values, options.label_pattern)
        if values.null_count == len(values) > texts.null_count:
            raise UsageError(
                f"--label-pattern {options.label_pattern!r} matches no "
                f"{f'value of column {column!r}' if column else 'key'}; the first is "
                f"{texts.drop_null()[0].as_py()!r}. Change it, or choose a --label-column."
            )
    if not options.classes:
        _check_repeated(values, what)
    numbers, spellings = codes(values)
    names = [
        spelling if spelling in classes else name
        for spelling, name in zip(spellings, _canonical(spellings), strict=True)
    ]

    def example(spelling: str) -> str:
        row = int((numbers == spellings.index(spelling)).argmax())
        return f"{spelling[:80]!r} in {sheet.place(row)}"

    if (unclear := _a_formatted_number(spellings)) and unclear not in classes:
        raise UsageError(
            f"{what} holds {example(unclear)}, a number that a spreadsheet has grouped or rounded, "
            "so its class is unclear. Format the column as text, and save the list again."
        )
    if not options.classes and not options.label_pattern:
        if several := _a_list(spellings):
            raise UsageError(
                f"{what} holds lists, such as {example(several)}, and an image has one label. "
                f"{_KEEP_AS_META} --label-pattern takes a part of each value, or all with '(.+)'."
            )
        if fraction := _a_fraction(spellings) or _a_percentage(spellings):
            raise UsageError(
                f"{what} holds fractions, such as {example(fraction)}, which are not classes. "
                f"{_KEEP_AS_META} If they are classes, list them with --classes."
            )
    if word := next((n for n in names if n and n not in classes and _says_gap(n)), None):
        warnings.append(
            f"The label {example(word)} is packed as a class. If it means no label, blank it."
        )
    if pair := _lookalikes(names):
        one, other = (example(spellings[position]) for position in pair)
        warnings.append(f"The labels {one} and {other} look alike, but are two classes.")
    return _renamed(numbers, names)


def _renamed(numbers: NDArray[np.int32], names: list[str | None]) -> pa.DictionaryArray:
    merged, distinct = codes(pa.array(names, pa.string()))
    return named(np.append(merged, -1)[numbers], distinct)


def _says_gap(name: str) -> bool:
    return name != "none" and name.lower() in GAP_WORDS  # `none` is a common class


def _numbers(spellings: list[str]) -> dict[str, Decimal] | None:
    """Return the value of each spelling if the column is one of numbers, gaps aside."""
    present = [text for text in spellings if text.lower() not in GAP_WORDS]
    present = [text for text in present if not re.fullmatch(GAP, text)]
    if present and all(_NUMBER.fullmatch(text) for text in present):
        return {text: Decimal(text.replace(",", ".")) for text in present}
    return None


def _a_fraction(spellings: list[str]) -> str | None:
    numbers = _numbers(spellings) or {}
    return next((text for text, n in numbers.items() if n != n.to_integral_value()), None)


def _a_percentage(spellings: list[str]) -> str | None:
    bare = {text.removesuffix("%").rstrip(): text for text in spellings}
    return bare.get(_a_fraction(list(bare)) or "")


def _a_formatted_number(spellings: list[str]) -> str | None:
    """Return a number such as `1,000` beside `999`, or `4.00638E+12`, which lost its digits."""
    numbers = _numbers(spellings) or {}
    if any(text.isdigit() for text in numbers) and (
        grouped := next(filter(_THOUSANDS.fullmatch, numbers), None)
    ):
        return grouped
    return next(filter(_SHORTENED.fullmatch, numbers), None)


def _canonical(spellings: list[str]) -> list[str | None]:
    """Undo what spreadsheets and pandas do to whole numbers: 3 as 3.0, and a gap as NaN."""
    numbers = _numbers(spellings)
    if numbers is None or _a_fraction(spellings):
        numeric = list(filter(_NUMBER.fullmatch, spellings))
        if len(numeric) > 1 and not _a_fraction(numeric):  # integers, beside a stray word
            spellings = list(map(without_point_zero, spellings))
        return [
            None if re.fullmatch(GAP, t) else unicodedata.normalize("NFC", t) for t in spellings
        ]
    return [
        None if text not in numbers else text if text.isdigit() else str(int(numbers[text]))
        for text in spellings
    ]


def _check_repeated(values: Any, what: str) -> None:
    counts = pc.value_counts(values.drop_null()).field("counts").to_numpy()
    once = int((counts == 1).sum())
    if once >= _MANY_ONE_OFFS and 2 * once > counts.sum():
        raise UsageError(
            f"{what} gives {once:,} labels that occur only once, so it holds ids or captions "
            f"rather than classes. {_KEEP_AS_META} --label-pattern takes a part of each value. "
            "If they are classes, list them with --classes."
        )


def _a_list(spellings: list[str]) -> str | None:
    """Return a value that is several labels. `hot dog` is not, unless such pairs are common."""
    if bracketed := next((t for t in spellings if t[0] + t[-1] in ("[]", "{}")), None):
        return bracketed
    if _numbers(spellings):
        return None
    known = set(spellings)
    for separator in "|;, ":
        divided = {
            text: [part.strip() for part in text.split(separator)]
            for text in spellings
            if separator in text
        }
        test = any if separator == "|" else all
        lists = [
            text
            for text, parts in divided.items()
            if test(part in known for part in parts) or all(map(_NUMBER.fullmatch, parts))
        ]
        if lists and (separator != " " or 10 * len(lists) >= len(spellings)):
            return lists[0]
    return None


def _lookalikes(names: list[str | None]) -> tuple[int, int] | None:
    seen: dict[str, int] = {}
    for position, name in enumerate(names):
        if name and not _NUMBER.fullmatch(name):
            first = seen.setdefault(squeezed(unicodedata.normalize("NFKC", name)) or name, position)
            if names[first] != name:
                return first, position
    return None
