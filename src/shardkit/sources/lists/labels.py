"""Step 3 for labels: class names from cells, and the signs that a column holds no classes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources.base import without_point_zero
from shardkit.sources.columns import codes, extract, flags, named
from shardkit.sources.lists.cells import GAP, TEXT, distinct, matches
from shardkit.sources.lists.roles import (
    EXTENSION,
    NO,
    YES,
    Roles,
    indicator_columns,
    lookup,
    squeezed,
)
from shardkit.sources.lists.sheet import LINES, Sheet
from shardkit.sources.option_files import listed_classes
from shardkit.text import counted

_GAP_WORDS = {"nan", "na", "n/a", "null", "none"}  # no label among numbers, a class among names
_NUMBER = re.compile(
    r"-?(?:[0-9]+|[0-9]*[.,][0-9]+(?:[eE][-+]?[0-9]{1,2})?|[0-9]+[eE][-+][0-9]{1,2})"
)
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}[.,]000")
_ROUNDED = re.compile(r"-?[1-9](?:[.,][0-9]{1,5})?[eE]\+(?:1[1-9]|[2-9][0-9])")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_LIST_ITEM = re.compile(r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^,]+))""")
_UNSEEN = re.compile(
    r"[\xa0\xad\u2000-\u200f\u202f\u2060\u3000\ufeff]"
)  # planning joins such twins
_KEEP_AS_META = "Give --labels none to keep it as meta, or choose another with --label-column."


class Labels(NamedTuple):
    """The class `names[n]` belongs to the row `rows[n]`."""

    rows: NDArray[np.int64]
    names: pa.DictionaryArray
    origin: str
    classes: list[str] | None = None  # where columns give them an order


def read_labels(
    sheet: Sheet, roles: Roles, keys: Any, options: PackOptions, warnings: list[str]
) -> Labels:
    """Read the columns of labels, or else the keys by the label pattern."""
    columns = list(roles.indicators or filter(None, [roles.label]))
    if len(columns) > 1:
        held = distinct(*map(sheet.text, columns))
        words = not any(re.fullmatch(f"{_NUMBER.pattern}|{YES}|{NO}", text) for text in held)
        if not (words and options.multi_label):
            return _from_indicators(sheet, columns, options)
    origin = f"column {', '.join(map(repr, columns))}" if columns else "the key"
    what = f"Column {columns[0]!r} of {sheet.title}" if columns else "--label-pattern"
    texts = [sheet.text(column) for column in columns] or [keys]
    cells = pa.chunked_array([chunk for text in texts for chunk in text.chunks], TEXT)
    rows, values = np.arange(len(cells)) % len(sheet), cells
    classes = set(listed_classes(options) or ())

    if len(columns) == 1 and not options.label_pattern:
        numbers, spellings = codes(cells)
        if classes.isdisjoint(spellings) and (vectors := _vectors(spellings)):
            return _from_vectors(sheet, vectors, numbers, origin, options)
    if options.multi_label:
        if (sure := lookup(sheet, "confidence")) and (
            no := flags(matches(sheet.text(sure), NO))
        ).any():
            raise UsageError(
                f"The {sure} in {sheet.place(no.argmax())} is 0, which says that the image lacks "
                "that label. Drop such rows in a table for shardkit.pack, or rename the column."
            )
        divide, how = _divider(cells, keys, options)
        numbers, spellings = codes(cells)
        tags = pa.array([[s] if s in classes else divide(s) for s in spellings], pa.list_(TEXT))
        pieces, tags = len(tags.flatten()), tags.take(pa.array(numbers, mask=numbers < 0))
        rows, values = rows[pc.list_parent_indices(tags).to_numpy()], tags.flatten()
        origin += how
        # Tags come again in other company. Words that never do are rather one name.
        spaced = [spelling for spelling in spellings if " " in spelling]
        if how.endswith("' '") and len(spaced) > 1 and len(distinct(values)) == pieces:
            warnings.append(
                f"Labels such as {spaced[0][:80]!r} were divided at spaces. If each cell is one "
                "name, give --label-pattern '(.+)'."
            )
    elif options.label_pattern:
        values = extract(cells, options.label_pattern)
    if options.label_pattern:
        if values.null_count == len(values) and cells.null_count < len(cells):
            raise UsageError(
                f"--label-pattern {options.label_pattern!r} matches no "
                f"{f'value of {origin}' if columns else 'key'}; the first is "
                f"{cells.drop_null()[0].as_py()!r}. Change it, or choose a --label-column."
            )
        origin += f", by the pattern {options.label_pattern}"

    numbers, spellings = codes(values)

    def example(spelling: str) -> str:
        row = rows[(numbers == spellings.index(spelling)).argmax()]
        return f"{spelling[:80]!r} in {sheet.place(row)}"

    counts = np.bincount(numbers + 1)[1:]
    if not classes and (once := int((counts == 1).sum())) >= 1000 and 2 * once > counts.sum():
        raise UsageError(
            f"{what} gives {once:,} labels that occur only once, so it holds ids or captions "
            f"rather than classes. {_KEEP_AS_META} --label-pattern takes a part of each value. "
            "If they are classes, list them with --classes."
        )
    if (unclear := _a_formatted_number(spellings)) and unclear not in classes:
        raise UsageError(
            f"{what} holds {example(unclear)}, a number that a spreadsheet has grouped or rounded, "
            "so its class is unclear. Format the column as text, and save the list again."
        )
    if not classes and not options.label_pattern:
        warnings += _check_classes(sheet, spellings, what, example, options)
    canonical = zip(spellings, _canonical(spellings), strict=True)
    names = [spelling if spelling in classes else name for spelling, name in canonical]
    warnings += _doubtful_names(spellings, names, classes, example)
    merged, final = codes(pa.array(names, pa.string()))
    return Labels(rows, named(np.append(merged, -1)[numbers], final), origin)


def _doubtful_names(
    spellings: list[str], names: list[str | None], classes: set[str], example: Callable[[str], str]
) -> list[str]:
    """Warn of the first word that may mean a gap, and of the first two names that look alike."""
    gaps, twins, seen = [], [], dict[str, tuple[str, str]]()
    for spelling, name in zip(spellings, names, strict=True):
        if not name or _NUMBER.fullmatch(name) or _UNSEEN.search(name):
            continue
        if name != "none" and name.lower() in _GAP_WORDS and name not in classes:
            gaps.append(spelling)
        first, first_name = seen.setdefault(squeezed(name) or name, (spelling, name))
        if first_name != name:
            twins.append((first, spelling))
    return [
        f"The label {example(gap)} is packed as a class. If it means no label, blank it."
        for gap in gaps[:1]
    ] + [
        f"The labels {example(one)} and {example(other)} look alike, but are two classes."
        for one, other in twins[:1]
    ]


def _from_indicators(sheet: Sheet, columns: list[str], options: PackOptions) -> Labels:
    """Read a column of 0 and 1 for each class. CelebA's -1 is a no, but not beside a 0."""
    held = distinct(*map(sheet.text, columns))
    zero = any(text.startswith("0") for text in held)
    on = []
    for column in columns:
        values = sheet.text(column)
        odd = flags(pc.invert(matches(values, f"{YES}|{NO}")))
        if (odd := odd | (flags(pc.starts_with(values, "-")) & zero)).any():
            raise UsageError(
                f"Column {column!r} has {values[int(odd.argmax())].as_py()!r} in "
                f"{sheet.place(odd.argmax())}, and the column of a class holds only 1 and 0. Leave "
                "it out of --label-column, or decide those cells in a table for shardkit.pack."
            )
        on.append(np.flatnonzero(flags(matches(values, YES))))
    classes = [sheet.header.get(column, column) for column in columns]
    rows, numbers = np.concatenate(on), np.repeat(np.arange(len(on)), list(map(len, on)))
    origin = f"a 1 in the {len(columns):,} columns {columns[0]!r} to {columns[-1]!r}"
    return _from_ones(sheet, Labels(rows, named(numbers, classes), origin, classes), options)


def _vectors(spellings: list[str]) -> list[list[bool]]:
    """Return cells such as `[0, 1, 1, 0]` as vectors, if all of them are that, and equally long."""
    cut = []
    for cell in spellings:
        items = [item.removesuffix(".") for item in re.split(r"[,;|\s]+", cell.strip("[]() "))]
        if _NUMBER.fullmatch(cell) or not all(re.fullmatch(f"{YES}|{NO}", i) for i in items):
            return []
        cut.append(items)
    width, *other_widths = set(map(len, cut)) or {0}
    # `0 1` in every row is rather the two labels 0 and 1.
    if other_widths or width < 2 or cut == [["0", "1"]]:
        return []
    if {"-", "0"} <= {item[0] for items in cut for item in items}:
        raise UsageError(
            "The labels are vectors that have -1 beside 0, so -1 may mean unsure. Make each a 0 or "
            "a 1 in a table for shardkit.pack, or give --labels none to keep them as meta."
        )
    return [[bool(re.fullmatch(YES, item)) for item in items] for items in cut]


def _from_vectors(
    sheet: Sheet, vectors: list[list[bool]], numbers: Any, origin: str, options: PackOptions
) -> Labels:
    """`numbers` has the vector of each row, or -1. The positions in a vector are the classes."""
    classes = [str(position) for position in range(len(vectors[0]))]
    ones = pa.array([np.flatnonzero(vector) for vector in vectors])
    ones = ones.take(pa.array(numbers, mask=numbers < 0))
    rows, names = pc.list_parent_indices(ones).to_numpy(), named(ones.flatten().to_numpy(), classes)
    return _from_ones(sheet, Labels(rows, names, f"the places of 1 in {origin}", classes), options)


def _from_ones(sheet: Sheet, ones: Labels, options: PackOptions) -> Labels:
    """Without --multi-label, make the label of each row from its only 1."""
    if options.multi_label:
        return ones
    counts, single = np.bincount(ones.rows, minlength=len(sheet)), np.full(len(sheet), -1)
    if counts.max() > 1:
        raise UsageError(
            f"There is more than one 1 in {sheet.place(counts.argmax())}, so the labels are "
            "not one-hot. Give --multi-label to keep every label, or one --label-column."
        )
    single[ones.rows] = ones.names.indices.to_numpy()
    return ones._replace(rows=np.arange(len(sheet)), names=named(single, ones.classes or []))


def _divider(cells: Any, keys: Any, options: PackOptions) -> tuple[Callable[[str], list[str]], str]:
    """Return what divides a cell into its labels, and that in words."""
    if options.label_pattern:
        find = re.compile(options.label_pattern).finditer
        return lambda cell: [tag for match in find(cell) if (tag := (match[1] or "").strip())], ""
    spellings = distinct(cells)
    if any(map(_is_bracketed, spellings)) or {s[0] + s[-1] for s in spellings} == {"()"}:
        return _items, ", as lists"
    # Where each label has a row or a column of its own, a space or a comma is part of a name.
    pairs = pa.table({"key": keys, "cell": cells[: len(keys)]}).drop_null()
    apart = len(cells) > len(keys) or pc.count_distinct(pairs["key"]).as_py() < len(
        pairs.group_by(["key", "cell"], use_threads=False).aggregate([])
    )
    marks = {m: n for m in ("|;" if apart else "|;, ") if (n := sum(m in s for s in spellings))}
    if not marks:
        return lambda cell: [cell], ""
    mark, commonest = next(iter(marks)), max(marks, key=marks.__getitem__)
    # One stray ; among tags between spaces would otherwise make a class of every other cell.
    if marks[commonest] > 2 * marks[mark]:
        raise UsageError(
            f"More of the labels' cells have {commonest!r} than {mark!r}, so it is unclear which "
            f"divides them. Give --label-pattern '([^{mark}]+)' to divide at {mark!r}, or "
            f"--label-pattern '([^{commonest}]+)' to divide at {commonest!r}."
        )
    return lambda cell: _parts(cell, mark), f", divided at {mark!r}"


def _parts(cell: str, mark: str) -> list[str]:
    return list(filter(None, map(str.strip, cell.split(mark.strip() or None))))


def _is_bracketed(cell: str) -> bool:
    """A tuple counts if it has quotes or a last comma. `(4, 6)` may be the class of an age."""
    return cell[0] + cell[-1] in ("[]", "{}") or bool(re.fullmatch(r"""\((["'].*|.*,)\)""", cell))


def _items(cell: str) -> list[str]:
    """Read a list as JSON, Python, NumPy or SQL prints it."""
    if cell[0] + cell[-1] not in ("[]", "{}", "()"):
        return [cell]
    inner = cell[1:-1].strip()
    # A dotted name that leads through several lists gives lists of lists of names.
    if inner[:1] == "[" and re.fullmatch(r"(?:[][,\s]|null)*", re.sub(_QUOTED, "", inner)):
        inner = ",".join(re.findall(_QUOTED, inner))
    if re.fullmatch(r"[-+.0-9\s]*", inner):
        return inner.split()
    items = [re.sub(r"\\(.)", r"\1", a) + b + c for a, b, c in _LIST_ITEM.findall(inner)]
    if re.search(r"""["']\s*:|^\[|^\{""", inner):
        raise UsageError(
            f"The labels {cell[:80]!r} are objects or lists themselves. Give --label-column the "
            "dotted name of a field inside them, or take their names with --label-pattern."
        )
    return [item.strip() for item in items if item.strip() and item != "null"]


def _check_classes(
    sheet: Sheet,
    spellings: list[str],
    what: str,
    example: Callable[[str], str],
    options: PackOptions,
) -> list[str]:
    """Refuse values that cannot be classes, and return a warning for those that may be none."""
    several, sure = (None, False) if options.multi_label else _a_list(spellings, sheet.separator)
    ways = "If each part is a label, give --multi-label."
    if not any(re.search("[|;,]", spelling) for spelling in spellings) and sheet.separator == LINES:
        ways += " If the parts are columns, name them all with --columns, as in path,label,x,y."
    if several and sure:
        raise UsageError(
            f"{what} holds lists, such as {example(several)}, and an image has one label. {ways} "
            f"{_KEEP_AS_META} --label-pattern takes a part of each value, or all with '(.+)'."
        )
    bare = {text.removesuffix("%").rstrip(): text for text in spellings}
    if fraction := _a_fraction(list(bare)):
        raise UsageError(
            f"{what} holds fractions, such as {example(bare[fraction])}, which are not classes. "
            f"{_KEEP_AS_META} If they are classes, list them with --classes."
        )
    if not several:
        return []
    return [f"{what} may hold lists, such as {example(several)}. Each became one label. {ways}"]


def _a_list(spellings: list[str], separator: str) -> tuple[str | None, bool]:
    """Return a value that seems to be several labels, and whether that is certain."""
    if bracketed := next(filter(_is_bracketed, spellings), None):
        return bracketed, True
    if numbers := _numbers(spellings):
        # `3,0` is a number where commas are decimal points, and otherwise the labels 3 and 0.
        pairs = [text for text in numbers if "," in text and not _a_fraction(spellings)]
        return (
            (pairs[0], True)
            if pairs and len(pairs) < len(numbers) and separator != ";"
            else (None, False)
        )
    known, suspect = set(spellings), None
    for mark in "|;, ":
        cut = {s: _parts(s, mark) for s in spellings if mark in s}
        test = any if mark in "|;" else all
        lists = [
            text
            for text, parts in cut.items()
            if len(parts) > 1
            and (test(part in known for part in parts) or all(map(_NUMBER.fullmatch, parts)))
        ]
        # `hot dog` beside `hot` and `dog` is one class, unless such pairs are common.
        if lists and (mark != " " or 10 * len(lists) >= len(spellings)):
            return lists[0], True
        if cut and _may_be_lists(cut, known, mark, separator):
            suspect = suspect or max(cut, key=len)
    return suspect, False


def _may_be_lists(cut: dict[str, list[str]], known: set[str], mark: str, separator: str) -> bool:
    """`cut` has the parts of each value that holds `mark`, and `known` has all the values."""
    words = {part for parts in cut.values() for part in parts}
    if mark in "|;" or (mark == "," and words & known):
        return True
    if len(words | known.difference(cut)) < len(known):  # tags are few, and combine to many values
        return True
    # A row of attributes has several numbers, as in `cat 10 20`, or starts with one: `3 cat`.
    numbers = [[bool(_NUMBER.fullmatch(part)) for part in parts] for parts in cut.values()]
    return len(cut) == len(known) and all(
        sum(row) > 1 or (separator == LINES and row[:1] == [True]) for row in numbers
    )


def _numbers(spellings: Sequence[str]) -> dict[str, Decimal]:
    """Return the value of each spelling if the column is one of numbers, gaps aside."""
    present = [t for t in spellings if t.lower() not in _GAP_WORDS and not re.fullmatch(GAP, t)]
    if all(map(_NUMBER.fullmatch, present)):
        return {text: Decimal(text.replace(",", ".")) for text in present}
    return {}


def _a_fraction(spellings: Sequence[str]) -> str | None:
    return next((t for t, n in _numbers(spellings).items() if n != n.to_integral_value()), None)


def _a_formatted_number(spellings: list[str]) -> str | None:
    """Return a number such as `1,000` beside `999`, or `4.00638E+12`, which lost its digits."""
    numbers = _numbers(spellings)
    grouped = filter(_GROUPED.fullmatch, numbers if any(map(str.isdigit, numbers)) else ())
    return next(grouped, None) or next(filter(_ROUNDED.fullmatch, numbers), None)


def _canonical(spellings: list[str]) -> list[str | None]:
    """Undo what spreadsheets and pandas do to whole numbers: 3 as 3.0, and a gap as NaN."""
    if (numbers := _numbers(spellings)) and not _a_fraction(spellings):
        return [
            t if t.isdigit() else str(int(numbers[t])) if t in numbers else None for t in spellings
        ]
    numeric = list(filter(_NUMBER.fullmatch, spellings))
    if len(numeric) > 1 and not _a_fraction(numeric):  # integers, beside a stray word
        spellings = list(map(without_point_zero, spellings))
    return [None if re.fullmatch(GAP, t) else unicodedata.normalize("NFC", t) for t in spellings]


def without_false_labels(
    sheet: Sheet, label: Any, paths: Any, absent: NDArray[np.bool_], classes: Collection[str]
) -> pa.DictionaryArray:
    """Look at labels that occur once: in a row such as `Total,150`, or in one that lacks a cell."""
    numbers, names = codes(label)
    once = (np.bincount(numbers + 1) == 1)[numbers + 1] & (numbers >= 0)
    if (absent & once).any():
        has_extension = flags(matches(paths, f".*{EXTENSION}"))
        # Among ids it could be a missing image, unless its word or its number stands out.
        digits = [n for n, name in enumerate(names) if name.isdigit()]
        odd = flags(matches(paths, r"(?i:(?:grand |sub)?totals?|sum|count):?"))
        odd |= has_extension[~absent].all() | (np.isin(numbers, digits) & (len(digits) == 1))
        numbers[absent & once & ~has_extension & odd] = -1
    short = sheet.rows["short"]
    complete = ~short & (numbers >= 0)
    if complete.sum() >= 20 and not once[complete].any():
        for row in np.flatnonzero(short & once & (numbers >= 0)):
            if names[numbers[row]] not in classes:
                raise ShardkitError(
                    f"There are fewer cells in {sheet.place(row)} than in the header, and no other "
                    f"row has its label, {names[numbers[row]]!r}. Complete it, with a separator "
                    "for each empty cell."
                )
    return named(numbers, names)


def ways_to_label(sheet: Sheet, roles: Roles, keys: Any) -> list[str]:
    """Say how to get labels, where there is anything that they might have come from."""
    ways, names = [], list(sheet.columns)
    found = indicator_columns(sheet, (name for name in names if name in roles.meta))
    if len(found) > 1:
        block = found == names[names.index(found[0]) :][: len(found)]
        given = f"{found[0]}..{found[-1]}" if block else ",".join(found)
        ones = sum(flags(matches(sheet.text(name), YES)).astype(np.int32) for name in found)
        more, kind = (" --multi-label", "0/1") if np.max(ones) > 1 else ("", "one-hot")
        ways.append(f"--label-column '{given}'{more} reads {counted(len(found), kind + ' column')}")
    if others := [
        name for name in (*roles.meta, *sheet.fields) if name not in found[: len(ways) * len(found)]
    ]:
        ways.append(f"--label-column takes them from one of {', '.join(others[:8])}")
    if pc.any(pc.match_substring(keys[:1000], "/")).as_py():
        ways.append("--labels parent takes them from folders")
    return ways
