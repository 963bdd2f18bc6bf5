"""Deciding which column holds the path, the label, the split and the group."""

from __future__ import annotations

from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import UsageError
from shardkit.options import PackOptions, flag
from shardkit.sources.lists import vocabulary as words
from shardkit.sources.lists.cells import NO_TEXT, TEXT, Column, matches
from shardkit.sources.lists.header import SAMPLE_ROWS, unnamed
from shardkit.sources.lists.sheet import Sheet
from shardkit.text import some

_ROW_COUNTERS = (unnamed(0), "unnamed: 0", "__index_level_0__")  # what pandas saves its index as


@dataclass(frozen=True)
class Roles:
    """Names of a sheet's columns."""

    path: str
    label: str | None = None
    split: str | None = None
    group: str | None = None
    meta: tuple[str, ...] = ()


def find_roles(sheet: Sheet, options: PackOptions, path: str | None = None) -> Roles:
    """Follow the options, then the usual names. Raises UsageError rather than guess."""
    if options.label_column and options.labels:
        raise UsageError("Give --label-column or --labels, not both.")
    path = path or find_path(sheet, options)
    label = _given(sheet, options, "label_column")
    group = _given(sheet, options, "group_column")
    split = None
    if not _says_none(sheet, options.split_column):
        split = _given(sheet, options, "split_column") or _find_split(sheet, path, label)
    free = [name for name in sheet.columns if name not in (path, label, split)]
    if not label and not options.labels:
        label = _find_label(sheet, [name for name in free if name != group])
    if options.meta_columns is None:
        meta = [name for name in free if name != label and not _counts_rows(sheet, name)]
    elif len(options.meta_columns) == 1 and _says_none(sheet, options.meta_columns[0]):
        meta = []
    else:
        meta = [_column(sheet, name, "--meta-columns") for name in options.meta_columns]
    return Roles(path, label, split, group, tuple(sorted(set(meta))))


def find_path(sheet: Sheet, options: PackOptions) -> str:
    name = _choose_path(sheet, options)
    arrow = sheet.columns[name].values.type
    if pa.types.is_nested(arrow) or arrow in (pa.binary(), pa.large_binary()):
        raise UsageError(
            f"Column {name!r} of {sheet.title} holds the images or other data, not paths. Save "
            "the images as files and list those, or choose another column with --path-column."
        )
    return name


def _choose_path(sheet: Sheet, options: PackOptions) -> str:
    if given := _given(sheet, options, "path_column"):
        return given
    if len(sheet.columns) == 1:
        return next(iter(sheet.columns))
    holding = [name for name in sheet.columns if _holds_paths(sheet, name)]
    named = _best(list(sheet.columns), words.PATH_NAMES)
    # An `id` beside a `mask` of file names may be either, so both are offered.
    candidates = _best(holding, words.PATH_NAMES) or [*named, *holding]
    if len(candidates) == 1:
        return candidates[0]
    raise UsageError(
        f"Cannot tell which column of {sheet.title} names the images: "
        f"{_describe(sheet, candidates or list(sheet.columns))}. Choose one with --path-column, "
        "by its name, or by its number if there is no header."
    )


def lookup(sheet: Sheet, name: str) -> str | None:
    """Return the column of this name, whatever its case and punctuation."""
    if name in sheet.columns:
        return name
    close = [column for column in sheet.columns if words.squeezed(column) == words.squeezed(name)]
    return close[0] if len(close) == 1 else None


def align_vertex(sheet: Sheet) -> Sheet:
    """Line up Vertex AI's `[split,]uri,label` rows, of which only some may have the split."""
    if sheet.headed or len(sheet.columns) < 2:
        return sheet
    arrays = [column.values for column in sheet.columns.values()]
    short, long = (matches(array, r"\s*gs://.*").fill_null(False) for array in arrays[:2])
    if not (pc.any(short).as_py() and pc.any(pc.and_not(long, short)).as_py()):
        return sheet
    moved = zip([NO_TEXT, *arrays], [*arrays, NO_TEXT], strict=True)
    columns = {unnamed(n): Column(pc.if_else(short, *pair), "text") for n, pair in enumerate(moved)}
    return replace(sheet, columns=columns)


def _says_none(sheet: Sheet, name: str | None) -> bool:
    return name is not None and name.lower() == "none" and lookup(sheet, name) is None


def _given(sheet: Sheet, options: PackOptions, option: str) -> str | None:
    name = getattr(options, option)
    return None if name is None else _column(sheet, name, flag(option))


def _column(sheet: Sheet, name: str, option: str) -> str:
    if found := lookup(sheet, name):
        return found
    for number, column in enumerate(sheet.columns, 1):
        if name == str(number):
            return column
    raise UsageError(
        f"{option}: there is no column {name!r} in {sheet.title}. Choose from "
        f"{_describe(sheet, list(sheet.columns))}."
    )


def _best(names: list[str], sets: tuple[set[str], ...]) -> list[str]:
    ranks = {name: rank for name in names if (rank := words.rank(name, sets)) is not None}
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def _sample(sheet: Sheet, name: str) -> list[str]:
    column = sheet.columns[name]
    if column.form == "typed" and column.values.type != TEXT:
        return []
    return list(sheet.text(name, SAMPLE_ROWS).drop_null().to_pylist())


def _holds_paths(sheet: Sheet, name: str) -> bool:
    sample = _sample(sheet, name)
    return bool(sample) and 2 * sum(map(words.looks_like_path, sample)) >= len(sample)


def _holds_splits(sheet: Sheet, name: str) -> bool:
    if sheet.columns[name].empty or not (_sample(sheet, name) or not sheet.headed):
        return False
    known = pa.array([*words.SPLIT_WORDS, words.UNASSIGNED], TEXT)
    values = pc.utf8_lower(pc.unique(sheet.text(name)).drop_null())
    return bool(pc.all(pc.is_in(values, known)).as_py())


def _counts_rows(sheet: Sheet, name: str) -> bool:
    if not (sheet.headed and name in _ROW_COUNTERS):
        return False
    return bool(pc.all(matches(sheet.text(name), "[0-9]+")).as_py())


def _find_split(sheet: Sheet, path: str, label: str | None) -> str | None:
    free = [name for name in sheet.columns if name not in (path, label)]
    if not sheet.headed and path == unnamed(1) and unnamed(0) in free:
        # Vertex AI's place for the split, where a misspelt one is then reported with its row.
        first = [cell.lower() for cell in _sample(sheet, unnamed(0))]
        if 2 * sum(cell in words.SPLIT_WORDS for cell in first) > len(first):
            return unnamed(0)
    found = [name for name in free if words.squeezed(name) in words.SPLIT_NAMES] or [
        name
        for name in free
        if (not sheet.headed or words.squeezed(name) in words.MAYBE_SPLIT_NAMES)
        and _holds_splits(sheet, name)
    ]
    return _only(sheet, found, "split", "--split-column none")


def _find_label(sheet: Sheet, free: list[str]) -> str | None:
    if sheet.headed:
        found = _best(free, words.LABEL_NAMES)
    else:
        found = [name for name in free if not sheet.columns[name].empty]
    return _only(sheet, found, "label", "--labels none")


def _only(sheet: Sheet, found: list[str], role: str, neither: str) -> str | None:
    if len(found) > 1:
        raise UsageError(
            f"More than one column of {sheet.title} could be the {role}: "
            f"{_describe(sheet, found)}. Choose one with --{role}-column, or give {neither}. "
            "The others are kept as meta."
        )
    return found[0] if found else None


def _describe(sheet: Sheet, names: list[str]) -> str:
    if sheet.headed:
        return some(map(repr, names), 20)
    numbers = {name: number for number, name in enumerate(sheet.columns, 1)}
    return some((f"{numbers[name]} ({some(_sample(sheet, name), 1)[:60]})" for name in names), 20)
