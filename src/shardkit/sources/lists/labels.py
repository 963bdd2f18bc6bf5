"""Step 3 for labels: class names from cells, and the signs that a column holds no classes."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources.base import SPLIT_FOLDERS, without_point_zero
from shardkit.sources.columns import codes, extract, flags, named
from shardkit.sources.lists.cells import GAP, NO, TEXT, YES, Mask, Numbers, distinct, matches
from shardkit.sources.lists.paths import Paths
from shardkit.sources.lists.roles import EXTENSION, Roles, indicator_columns, lookup, squeezed
from shardkit.sources.lists.sheet import LINES, Sheet
from shardkit.sources.option_files import listed_classes
from shardkit.text import counted

_GAP_WORDS = {"nan", "na", "n/a", "null", "none"}  # no label among numbers, a class among names
_NUMBER = re.compile(
    r"-?(?:[0-9]+|[0-9]*[.,][0-9]+(?:[eE][-+]?[0-9]{1,2})?|[0-9]+[eE][-+][0-9]{1,2})"
)
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}[.,]000")
_ROUNDED = re.compile(r"-?[1-9](?:[.,][0-9]{1,5})?[eE]\+(?:1[1-9]|[2-9][0-9])")
_BIT = re.compile(f"{YES}|{NO}")
_LIST_ITEM = re.compile(r"""\s*(?:(["'])((?:\\.|[^\\])*?)\1|([^][,]+))""")
_ESCAPE = re.compile(r"""\\(["'\\/])|\\(?:u[0-9a-fA-F]{4}|x[0-9a-f]{2}|[nt])""")
_NUMPY = re.compile(r"np\.\w+\((.*?)\)(?=[],)}])")  # NumPy 2 prints 3 as np.int64(3)
# What else printing makes of a list: tensor([1, 2]), set(), [np.True_], or [1 2 ... 9] cut short.
_PRINTED_CALL = r"\w+\([\[{].*|\w*set\(\)"
_QUOTED = "|".join(rf"{quote}(?:\\.|[^\\{quote}])*{quote}" for quote in "\"'")
_PRINTED_ITEM = rf"""[\[{{(](?:{_QUOTED}|[^"'])*(?:[\s,]\.\.\.[\s,]|np\.(?:True|False)_).*"""
_PLURAL = re.compile(r"(?i)(tag|label|classe|categorie|genre|attribute|keyword)s$")
_KEEP_AS_META = "Give --labels none to keep it as meta, or choose another with --label-column."

Example = Callable[[str], str]  # shows a value with the first row that has it


class Labels(NamedTuple):
    """The class `names[n]` belongs to the row `rows[n]`."""

    rows: Numbers
    names: pa.DictionaryArray
    origin: str
    classes: list[str] | None = None  # where columns give them an order
    answered: Mask | None = None  # where a no is written out: the rows that are not just blank


def read_labels(sheet: Sheet, columns: tuple[str, ...], keys: Any, options: PackOptions) -> Labels:
    """Read the columns of labels, or else the keys by the label pattern."""
    texts, pattern = [sheet.text(column) for column in columns] or [keys], options.label_pattern
    origin = f"column {', '.join(map(repr, columns))}" if columns else "the key"
    classes = set(listed_classes(options) or ())
    if not pattern and len(columns) == 1:
        _refuse_printouts(sheet, texts[0], classes, bool(options.multi_label))
    if len(columns) > 1:
        marks = any(_NUMBER.fullmatch(text) or _BIT.fullmatch(text) for text in distinct(*texts))
        if marks or not options.multi_label:
            places = {sheet.header.get(c, c): codes(t) for c, t in zip(columns, texts, strict=True)}
            origin = f"a 1 in the {len(columns):,} columns {columns[0]!r} to {columns[-1]!r}"
            return _from_ones(sheet, places, origin, options)
    elif not pattern and (places := _vector_places(sheet, texts[0], classes, options)):
        return _from_ones(sheet, places, f"the places of 1 in {origin}", options)

    values = cells = pa.chunked_array([chunk for text in texts for chunk in text.chunks], TEXT)
    rows, how = np.arange(len(cells)) % len(sheet), ""
    if options.multi_label:
        tags, how = _divided(sheet, cells, keys, classes, pattern)
        rows, values = rows[pc.list_parent_indices(tags).to_numpy()], tags.flatten()
    elif pattern:
        values = extract(cells, pattern)
    if pattern and values.null_count == len(values) and cells.null_count < len(cells):
        raise UsageError(
            f"--label-pattern {pattern!r} matches no {f'value of {origin}' if columns else 'key'}; "
            f"the first is {cells.drop_null()[0].as_py()!r}. Change it, or choose a --label-column."
        )
    numbers, spellings = codes(values)

    def example(spelling: str) -> str:
        row = rows[(numbers == spellings.index(spelling)).argmax()]
        return f"{spelling[:80]!r} in {sheet.place(row)}"

    what = f"Column {columns[0]!r} of {sheet.title}" if columns else "--label-pattern"
    if fault := _why_no_classes(spellings, numbers, classes, pattern, example):
        raise UsageError(f"{what} {fault}")
    if not (classes or pattern or options.multi_label):
        _check_for_lists(sheet, columns[0], spellings, example)
    canonical = zip(spellings, _canonical(spellings), strict=True)
    names = {spelling: spelling if spelling in classes else name for spelling, name in canonical}
    unclear = [spelling for spelling, name in names.items() if name and spelling not in classes]
    if sheet.lacking is not None and unclear and all(map(_is_gap, spellings)):
        raise UsageError(
            f"Very long lists are read a file at a time, and one has only labels such as "
            f"{example(unclear[0])}. If that means no label, blank them. If it is a class, list "
            "all classes with --classes."
        )
    _check_names(sheet, names, classes, example)
    merged, final = codes(pa.array(names.values(), pa.string()))
    origin += f", by the pattern {pattern}" if pattern else how
    return Labels(rows, named(np.append(merged, -1)[numbers], final), origin)


def _refuse_printouts(sheet: Sheet, cells: Any, classes: set[str], multi_label: bool) -> None:
    forms = [_PRINTED_ITEM] + [_PRINTED_CALL] * multi_label
    printed = flags(matches(cells, f"(?s){'|'.join(forms)}"))
    printed[printed] = [cell not in classes for cell in cells.filter(printed).to_pylist()]
    if printed.any():
        raise UsageError(
            f"The labels {cells[printed.argmax()].as_py()[:80]!r} in {sheet.place(printed)} are "
            "what Python prints of an object, which may leave items out. Save them as plain "
            "lists, such as [1, 2], or take the names with --label-pattern."
        )


# Zeros and ones, in a column for each class or in vectors

Places = dict[str, tuple[Any, list[str]]]  # for each class, the `codes` of what the rows say of it


def _vector_places(sheet: Sheet, cells: Any, classes: set[str], options: PackOptions) -> Places:
    """If the cells are vectors such as `[0, 1, 1, 0]`, their positions are the classes."""
    numbers, spellings = codes(cells)
    bare = {cell: _NUMPY.sub(r"\1", cell) for cell in spellings}
    words = {c: [n.rstrip(".") for n in re.findall(r"[^][(),;|\s]+", b)] for c, b in bare.items()}
    words = {cell: items for cell, items in words.items() if items and not _is_gap(cell)}
    vectors = {
        cell: items
        for cell, items in words.items()
        if all(_BIT.fullmatch(item) or _is_gap(item) for item in items)
        and not (cell in classes or cell.count("[") > 1 or _NUMBER.fullmatch(cell))
    }
    width = max(map(len, vectors.values()), default=0)
    odd = next((cell for cell in words if len(vectors.get(cell, ())) != width), None)
    # A list of labels, such as `0 1` or `2 0 1`, repeats none of them.
    if odd and options.multi_label and any(len(set(v)) < len(v) for v in vectors.values()):
        raise UsageError(
            f"The labels look like vectors of {width} zeros and ones, but {odd[:80]!r} in "
            f"{sheet.place(numbers == spellings.index(odd))} is none. Correct it. If the numbers "
            "are labels, give --label-pattern '(\\d+)'."
        )
    if odd or width < 2 or list(vectors.values()) == [["0", "1"]]:
        return {}
    rows = [vectors.get(cell, [""] * width) for cell in spellings]
    return {str(n): (numbers, [row[n] for row in rows]) for n in range(width)}


def _from_ones(sheet: Sheet, places: Places, origin: str, options: PackOptions) -> Labels:
    """A row has the classes that it marks with a 1. CelebA's -1 is a no, but not beside a 0."""

    def rows_with(texts: set[str], name: str) -> Mask:
        numbers, spellings = places[name]
        return np.asarray(np.array([*(text in texts for text in spellings), False])[numbers])

    held = {text for _, spellings in places.values() for text in spellings if text}
    yes, zero = {t for t in held if re.fullmatch(YES, t)}, any(t[0] == "0" for t in held)
    odd = {text for text in held if not _BIT.fullmatch(text) or (zero and text[0] == "-")}
    classes, on, answered = list(places), [], np.zeros(len(sheet), bool)
    for name, (numbers, spellings) in places.items():
        if odd.intersection(spellings):
            row = rows_with(odd, name).argmax()
            raise UsageError(
                f"The class {name!r} has {spellings[numbers[row]]!r} in {sheet.place(row)}, where "
                "only 1 and 0 are clear; -1 beside 0 may mean unsure. Leave it out of "
                "--label-column, or decide those cells in a table for shardkit.pack."
            )
        on.append(np.flatnonzero(rows_with(yes, name)))
        answered |= rows_with(held, name)
    rows, ones = np.concatenate(on), np.repeat(np.arange(len(on)), list(map(len, on)))
    if options.multi_label:
        return Labels(rows, named(ones, classes), origin, classes, answered if held - yes else None)
    if (counts := np.bincount(rows, minlength=1)).max() > 1:
        raise UsageError(
            f"There is more than one 1 in {sheet.place(counts.argmax())}, so the labels are "
            "not one-hot. Give --multi-label to keep every label, or one --label-column."
        )
    single = np.full(len(sheet), -1)
    single[rows] = ones
    return Labels(np.arange(len(sheet)), named(single, classes), origin, classes)


# Several labels in a cell


def _divided(
    sheet: Sheet, cells: Any, keys: Any, classes: set[str], pattern: str | None
) -> tuple[pa.ListArray, str]:
    """Return the labels of each cell, and in words what divided them."""
    if (sure := lookup(sheet, "confidence")) and (no := flags(matches(sheet.text(sure), NO))).any():
        raise UsageError(
            f"The {sure} in {sheet.place(no)} is 0, which says that the image lacks "
            "that label. Drop such rows in a table for shardkit.pack, or rename the column."
        )
    numbers, spellings = codes(cells)
    tags, how, mark = [[cell] for cell in spellings], "", ""
    if pattern:
        tags = [[(m[1] or "").strip() for m in re.finditer(pattern, cell)] for cell in spellings]
    elif any(map(_is_bracketed, spellings)) or {s[0] + s[-1] for s in spellings} == {"()"}:
        tags, how = [[s] if s in classes else _items(s) for s in spellings], ", as lists"
    elif mark := _dividing_mark(cells, keys, spellings):
        tags, how = [_parts(cell, mark) for cell in spellings], f", divided at {mark!r}"
    pairs = zip(spellings, tags, strict=True)
    tags = [[cell] if cell in classes else list(filter(None, its)) for cell, its in pairs]
    # Tags come again in other company. Words that never do are rather one name.
    spaced = [cell for cell in spellings if " " in cell]
    if mark == " " and len(spaced) > 1 and len(set().union(*tags)) == sum(map(len, tags)):
        sheet.warn(
            f"Labels such as {spaced[0][:80]!r} were divided at spaces. If each cell is one "
            "name, give --label-pattern '(.+)'."
        )
    return pa.array(tags, pa.list_(TEXT)).take(pa.array(numbers, mask=numbers < 0)), how


def _dividing_mark(cells: Any, keys: Any, spellings: list[str]) -> str:
    # Where each label has a row or a column of its own, a space or a comma is part of a name.
    pairs = pa.table({"key": keys, "cell": cells[: len(keys)]}).drop_null()
    different = len(pairs.group_by(["key", "cell"], use_threads=False).aggregate([]))
    apart = len(cells) > len(keys) or pc.count_distinct(pairs["key"]).as_py() < different
    marks = {m: n for m in ("|;" if apart else "|;, ") if (n := sum(m in s for s in spellings))}
    mark, commonest = next(iter(marks), ""), max(marks, key=marks.__getitem__, default="")
    # One stray ; among tags between spaces would otherwise make a class of every other cell.
    if mark and marks[commonest] > 2 * marks[mark]:
        raise UsageError(
            f"More of the labels' cells have {commonest!r} than {mark!r}, so it is unclear which "
            f"divides them. Give --label-pattern '([^{mark}]+)' to divide at {mark!r}, or "
            f"--label-pattern '([^{commonest}]+)' to divide at {commonest!r}."
        )
    return mark


def _parts(cell: str, mark: str) -> list[str]:
    return list(filter(None, map(str.strip, cell.split(mark.strip() or None))))


def _is_bracketed(cell: str) -> bool:
    """A tuple counts if it has quotes or a last comma. `(4, 6)` may be the class of an age."""
    return cell[0] + cell[-1] in ("[]", "{}") or bool(re.fullmatch(r"""\((["'].*|.*,)\)""", cell))


def _items(cell: str) -> list[str]:
    """Read a list as JSON, Python, NumPy or SQL prints it."""
    if cell[0] + cell[-1] not in ("[]", "{}", "()"):
        return [cell]
    if re.fullmatch(r"[-+.0-9\s]*", inner := _NUMPY.sub(r"\1", cell)[1:-1].strip()):
        return [number.removesuffix(".") for number in inner.split()]
    # Lists of lists of names are what a dotted name gives; those of numbers are rather boxes.
    outline = re.sub(_QUOTED, '""', inner)
    if re.search(r"""["']\s*:|^\{|^\[[\[\s]*[-0-9]""", outline):
        raise UsageError(
            f"The labels {cell[:80]!r} are objects or lists themselves. Give --label-column the "
            "dotted name of a field inside them, or take their names with --label-pattern."
        )
    items = [_unescaped(quoted) + bare for _, quoted, bare in _LIST_ITEM.findall(inner)]
    return [item.strip() for item in items if item != "null"]


def _unescaped(item: str) -> str:
    """Undo the escapes of JSON and Python. JSON writes a rare character as two halves."""
    halves = _ESCAPE.sub(lambda m: m[1] or m[0].encode().decode("unicode_escape"), item)
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


# Values that are no classes


def _why_no_classes(
    spellings: list[str], numbers: Any, classes: set[str], pattern: str | None, example: Example
) -> str | None:
    counts = np.bincount(numbers + 1)[1:]
    if not classes and (once := int((counts == 1).sum())) >= 1000 and 2 * once > counts.sum():
        return (
            f"gives {once:,} labels that occur only once, so it holds ids or captions rather than "
            f"classes. {_KEEP_AS_META} --label-pattern takes a part of each value. If they are "
            "classes, list them with --classes."
        )
    values = _numbers(spellings)
    grouped = filter(_GROUPED.fullmatch, values if any(map(str.isdigit, values)) else ())
    for unclear in (*grouped, *filter(_ROUNDED.fullmatch, values)):
        if unclear not in classes:
            return (
                f"holds {example(unclear)}, a number that a spreadsheet has grouped or rounded, so "
                "its class is unclear. Format the column as text, and save the list again."
            )
    bare = {text.removesuffix("%").rstrip(): text for text in spellings}
    if not (classes or pattern) and (fraction := _a_fraction(bare)):
        return (
            f"holds fractions, such as {example(bare[fraction])}, which are not classes. "
            f"{_KEEP_AS_META} If they are classes, list them with --classes."
        )
    return None


def _check_for_lists(sheet: Sheet, column: str, spellings: list[str], example: Example) -> None:
    """Refuse cells that surely hold several labels, and warn of those that may."""
    what = f"Column {column!r} of {sheet.title}"
    ways = "If each part is a label, give --multi-label."
    if sheet.separator == LINES and not re.search("[|;,]", "".join(spellings)):
        ways += " If the parts are columns, name them all with --columns, as in path,label,x,y."
    sure, maybe = list(filter(_is_bracketed, spellings)), list[str]()
    if not (numbers := _numbers(spellings)):
        for mark in "|;, ":
            lists, doubtful = _lists_among(spellings, mark, column, sheet.separator == LINES)
            sure, maybe = sure or lists, maybe or doubtful
    elif sheet.separator != ";" and not all("," in text for text in numbers):
        sure = [text for text in numbers if "," in text]  # `3,0` beside `1` is no decimal comma
    if sure:
        raise UsageError(
            f"{what} holds lists, such as {example(sure[0])}, and an image has one label. {ways} "
            f"{_KEEP_AS_META} --label-pattern takes a part of each value, or all with '(.+)'."
        )
    if maybe:
        shown = example(max(maybe, key=len))
        sheet.warn(f"{what} may hold lists, such as {shown}. Each became one label. {ways}")


def _lists_among(
    spellings: list[str], mark: str, column: str, in_lines: bool
) -> tuple[list[str], list[str]]:
    """Return the values that `mark` surely divides into labels, and those that it may."""
    if not (cut := {text: _parts(text, mark) for text in spellings if mark in text}):
        return [], []
    known, sure, hints = set(spellings), [], 0
    for text, parts in cut.items():
        alone, numbers = [p in known for p in parts], [bool(_NUMBER.fullmatch(p)) for p in parts]
        if len(parts) > 1 and (all(alone) or all(numbers) or (mark in "|;" and any(alone))):
            sure.append(text)
        # No one name is `haze slash_burn`, a row of attributes `cat 10 20`, or a line's `3 cat`.
        hints += any(alone) or "_" in text or sum(numbers) > 1 or (in_lines and any(numbers[:1]))
    # Tags come again in other company. `cat train` beside `cat dev` is left to the planner.
    words = Counter(word for text in spellings for word in set(cut.get(text, [text])))
    again = 2 * sum(n > 1 for n in words.values()) >= len(words) and not SPLIT_FOLDERS & set(words)
    # `hot dog` beside `hot` and `dog` is one class, unless such values are common.
    enough = len(spellings) / 10 if mark == " " else 1
    tags = mark in "|;" or hints >= enough or again or len(words) < len(spellings)
    return sure if len(sure) >= enough else [], [*cut] if tags or _PLURAL.search(column) else []


def _check_names(
    sheet: Sheet, names: dict[str, str | None], classes: set[str], example: Example
) -> None:
    """Warn of the first word that may mean a gap, and of the first two names that look alike."""
    words = {s: name for s, name in names.items() if name and not _NUMBER.fullmatch(name)}
    if gap := next((s for s in words if _is_gap(s) and s != "none" and s not in classes), None):
        sheet.warn(f"The label {example(gap)} is made a class. If it means no label, blank it.")
    seen: dict[str, str] = {}
    for spelling in filter(str.isascii, words):  # planning compares the others
        first = seen.setdefault(squeezed(spelling) or spelling, spelling)
        if words[first] != words[spelling]:
            twins = f"{example(first)} and {example(spelling)}"
            sheet.warn(f"The labels {twins} look alike, but are two classes.")
            return


def _is_gap(text: str) -> bool:
    return text.lower() in _GAP_WORDS or re.fullmatch(GAP, text) is not None


def _numbers(spellings: Collection[str]) -> dict[str, Decimal]:
    """Return the value of each spelling if the column is one of numbers, gaps aside."""
    present = [text for text in spellings if not _is_gap(text)]
    if all(map(_NUMBER.fullmatch, present)):
        return {text: Decimal(text.replace(",", ".")) for text in present}
    return {}


def _a_fraction(spellings: Collection[str]) -> str | None:
    return next((t for t, n in _numbers(spellings).items() if n != n.to_integral_value()), None)


def _canonical(spellings: list[str]) -> list[str | None]:
    """Undo what spreadsheets and pandas do to whole numbers: 3 as 3.0, and a gap as NaN."""
    if (numbers := _numbers(spellings)) and not _a_fraction(spellings):
        whole = {text: text if text.isdigit() else str(int(n)) for text, n in numbers.items()}
        return list(map(whole.get, spellings))
    numeric = list(filter(_NUMBER.fullmatch, spellings))
    if len(numeric) > 1 and not _a_fraction(numeric):  # integers, beside a stray word
        spellings = list(map(without_point_zero, spellings))
    return [None if re.fullmatch(GAP, t) else unicodedata.normalize("NFC", t) for t in spellings]


def without_false_labels(paths: Paths, label: Any, absent: Mask) -> pa.DictionaryArray:
    """Look at labels that occur once: in a row such as `Total,150`, or in one that lacks a cell."""
    sheet, (numbers, names) = paths.sheet, codes(label)
    once = (np.bincount(numbers + 1) == 1)[numbers + 1] & (numbers >= 0)
    if (absent & once).any():
        written = sheet.text(paths.column)
        has_extension = flags(matches(written, f".*{EXTENSION}"))
        # Among ids it could be a missing image, unless its word or its number stands out.
        digits = [n for n, name in enumerate(names) if name.isdigit()]
        odd = flags(matches(written, r"(?i:(?:grand |sub)?totals?|sum|count):?"))
        odd |= has_extension[~absent].all() | (np.isin(numbers, digits) & (len(digits) == 1))
        numbers[absent & once & ~has_extension & odd] = -1
    short, labelled = sheet.rows["short"], numbers >= 0
    if (labelled & ~short).sum() >= 20 and not (once & labelled & ~short).any():
        for row in np.flatnonzero(once & labelled & short):
            if names[numbers[row]] not in (listed_classes(paths.options) or ()):
                raise ShardkitError(
                    f"There are fewer cells in {sheet.place(row)} than in the header, and no other "
                    f"row has its label, {names[numbers[row]]!r}. Complete it, with a separator "
                    "for each empty cell."
                )
    return named(numbers, names)


def point_out_labels(sheet: Sheet, roles: Roles, keys: Any, options: PackOptions) -> None:
    """Say how to get labels, where there is anything that they might have come from."""
    ways, names, others = [], list(sheet.columns), [*roles.meta, *sheet.fields]
    if len(found := indicator_columns(sheet, (n for n in names if n in roles.meta))) > 1:
        block = found == names[names.index(found[0]) :][: len(found)]
        given = f"{found[0]}..{found[-1]}" if block else ",".join(found)
        ones = sum(flags(matches(sheet.text(name), YES)).astype(np.int32) for name in found)
        more, kind = (" --multi-label", "0/1") if np.max(ones) > 1 else ("", "one-hot")
        ways.append(f"--label-column {given!r}{more} reads {counted(len(found), kind + ' column')}")
        others = [name for name in others if name not in found]
    if others:
        ways.append(f"--label-column takes them from one of {', '.join(others[:8])}")
    if pc.any(pc.match_substring(keys[:1000], "/")).as_py():
        ways.append("--labels parent takes them from folders")
    problem = f"No image of {sheet.title} has a label. {'; '.join(ways)}{'.' * bool(ways)}"
    fatal = bool(options.multi_label and not options.append)
    if fatal or (ways and not options.labels):
        sheet.lacks(["labels"], problem, fatal=fatal)
