"""Step 2: which column holds the path, the label, the split and the group.

A flag decides, or else a name that leaves no doubt. Between equals, the error asks for the flag.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import UsageError
from shardkit.options import PackOptions, flag
from shardkit.sources import extensions
from shardkit.sources.base import SPLIT_FOLDERS
from shardkit.sources.lists.cells import NO, YES, all_match, distinct
from shardkit.sources.lists.sheet import Sheet, unnamed
from shardkit.text import some

# Within a role, a name of an earlier group wins, and two of one group are ambiguous.
_NAMES = {
    "path": (
        "path filepath imagepath imgpath relativepath relpath fullpath file filename fname image "
        "img imagefile imagefilename imagename imgname photo picture uri imageuri gcsuri "
        "imagegcsuri gcspath gcsfilepath",
        "imageid imgid idcode fileid",
        "id name key url imageurl",
    ),
    "label": (
        "label class labelname classname classlabel",
        "labels classes category categoryname target labelid classid categoryid labelindex "
        "classindex labelidx classidx",
        "species breed diagnosis synset wnid",
    ),
    "split": ("split mluse",),
}
_RANKS = {
    name: (role, rank)
    for role, groups in _NAMES.items()
    for rank, group in enumerate(groups)
    for name in group.split()
}
MAYBE_SPLITS = {"set", "subset", "partition", "usage", "phase", "dataset", "datasets"}
_VERTEX_LABELS = ("classificationAnnotation.displayName", "classificationAnnotations.displayName")
_VERTEX_SPLIT = "dataItemResourceLabels.aiplatform.googleapis.com/ml_use"
_ROW_COUNTERS = (unnamed(0), "unnamed: 0", "__index_level_0__")  # what pandas saves its index as

UNASSIGNED = "unassigned"  # Vertex AI's word for no split
EXTENSION = extensions.ending_in(*extensions.USUAL, *extensions.RARE)

# Formats that cannot be packed still show that a row is no header.
_UNREAD = extensions.ending_in(
    "jxl", "jp2", "dcm", "dng", "cr[23]", "nef", "arw", "psd", "svg", "pdf"
)
_PATH = re.compile(rf"gs://.+|(?!https?://).+(?:{EXTENSION}|{_UNREAD})")


@dataclass(frozen=True)
class Roles:
    """Names of a sheet's columns, or dotted names of fields inside them."""

    path: str
    labels: tuple[str, ...] = ()  # several hold a label each, or 0 and 1 for a class each
    split: str | None = None
    group: str | None = None
    meta: tuple[str, ...] = ()


def squeezed(name: str) -> str:
    """Return a name without case, spaces or punctuation: `Image ID` is `image_id`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def role_of(name: str) -> str | None:
    return _RANKS.get(squeezed(name), (None, 0))[0]


def looks_like_path(cell: str) -> bool:
    return _PATH.fullmatch(cell.strip()) is not None


def find_roles(sheet: Sheet, options: PackOptions, path: str | None = None) -> Roles:
    if options.label_column and options.labels:
        raise UsageError("Give --label-column or --labels, not both.")
    path = path or find_path(sheet, options)
    labels = columns_named(sheet, options.label_column, "label_column")
    group, split = _given(sheet, options, "group_column"), None
    free = [name for name in sheet.columns if name not in (path, *labels)]
    if not _says_none(sheet, options.split_column):
        split = _given(sheet, options, "split_column") or _find_split(sheet, path, free, options)
    free = [name for name in free if name != split and not _counts_rows(sheet, name)]
    if not labels and not options.labels:
        labels = _find_labels(sheet, [name for name in free if name != group], options)
    if options.meta_columns is None:
        meta = [name for name in free if name not in labels]
    elif len(options.meta_columns) == 1 and _says_none(sheet, options.meta_columns[0]):
        meta = []
    else:
        meta = [c for n in options.meta_columns for c in columns_named(sheet, n, "meta_columns")]
    return Roles(path, tuple(labels), split, group, tuple(sorted(set(meta))))


def find_path(sheet: Sheet, options: PackOptions) -> str:
    found = columns_named(sheet, options.path_column, "path_column")
    if not found:
        holding = [name for name in sheet.columns if holds_paths(sheet, name)]
        # An `id` beside a `mask` of file names may be either, so both are offered.
        found = _best(holding, "path") or [*_best(sheet.columns, "path"), *holding]
        found = found if len(sheet.columns) > 1 else list(sheet.columns)
    is_document = len(sheet) == 1 and sheet.title.lower().endswith(".json")
    if is_document and (len(found) != 1 or "".join(sheet.sample(found[0])).startswith(("[", "{"))):
        raise UsageError(
            f"{sheet.title} is one JSON object, and not a row for each image. Build a table from "
            "it in Python and give that to shardkit.pack, or name its image with --path-column."
        )
    if len(found) != 1:
        raise UsageError(
            f"Cannot tell which column of {sheet.title} names the images: "
            f"{describe(sheet, found or [*sheet.columns, *sheet.fields])}. Choose one with "
            "--path-column, by its name, or by its number if there is no header."
        )
    arrow = sheet.column(found[0], 1).values.type
    inner = [name for name, way in sheet.fields.items() if way[:-1] == (found[0],)]
    if inner or pa.types.is_nested(arrow) or "binary" in str(arrow):
        raise UsageError(
            f"Column {found[0]!r} of {sheet.title} holds the images or other data, not paths. If "
            "it has the images as bytes, give --image-column NAME. Or give --path-column one of "
            f"{describe(sheet, [*inner, *sheet.columns])}."
        )
    return found[0]


def lookup(sheet: Sheet, name: str) -> str | None:
    """Return the column of this name, whatever its case and punctuation, or of this number."""
    if name in sheet.columns or ("." in name and name in sheet.fields):
        return name
    close = [column for column in sheet.columns if squeezed(column) == squeezed(name)]
    numbered = {str(number): column for number, column in enumerate(sheet.columns, 1)}
    return close[0] if len(close) == 1 else numbered.get(name)


def columns_named(sheet: Sheet, given: str | None, option: str) -> list[str]:
    """Return the columns for `a`, `a,b,c` or the range `a..c`."""
    if given is None:
        return []
    # Punctuation is overlooked in a name, but `1..2` must not find the column `12`.
    parts = [lookup(sheet, part) for part in re.split(r",|\.\.", given)]
    if (found := lookup(sheet, given)) and (found == given or len(parts) == 1 or not all(parts)):
        return [found]
    if "," in given:
        named = (c for name in given.split(",") for c in columns_named(sheet, name, option))
        return list(dict.fromkeys(named))
    names, ends = list(sheet.columns), [lookup(sheet, end) for end in given.split("..")]
    if len(ends) == 2 and set(ends) <= set(names):
        first, last = sorted(names.index(str(end)) for end in ends)
        return names[first : last + 1]
    raise UsageError(
        f"{flag(option)}: there is no column {given!r} in {sheet.title}. Choose from "
        f"{describe(sheet, [*names, *sheet.fields])}."
    )


def indicator_columns(sheet: Sheet, names: Iterable[str]) -> list[str]:
    """Return the columns that hold only 0 and 1, or other words for no and yes."""
    return [
        name
        for name in names
        if (sample := sheet.sample(name))
        and all_match(sample, f"{YES}|{NO}")
        and all_match(sheet.text(name), f"{YES}|{NO}")
        and not re.match(r"is[\W_]*(train|val|test)", name, re.IGNORECASE)
    ]


def holds_paths(sheet: Sheet, name: str) -> bool:
    sample = sheet.sample(name)
    return bool(sample) and 2 * sum(map(looks_like_path, sample)) >= len(sample)


def describe(sheet: Sheet, names: Iterable[str]) -> str:
    if sheet.header:
        return some(map(repr, names), 20)
    numbers = {name: number for number, name in enumerate(sheet.columns, 1)}
    return some((f"{numbers[name]} ({some(sheet.sample(name), 1)[:60]})" for name in names), 20)


def _given(sheet: Sheet, options: PackOptions, option: str) -> str | None:
    found = columns_named(sheet, getattr(options, option), option)
    if len(found) > 1:
        raise UsageError(f"{flag(option)} takes one column, not {describe(sheet, found)}.")
    return found[0] if found else None


def _says_none(sheet: Sheet, name: str | None) -> bool:
    return name is not None and name.lower() == "none" and lookup(sheet, name) is None


def _best(names: Iterable[str], role: str) -> list[str]:
    ranks = {name: _RANKS[squeezed(name)][1] for name in names if role_of(name) == role}
    return [name for name, rank in ranks.items() if rank == min(ranks.values())]


def _counts_rows(sheet: Sheet, name: str) -> bool:
    return bool(sheet.header) and name in _ROW_COUNTERS and all_match(sheet.text(name), "[0-9]+")


def _find_split(sheet: Sheet, path: str, free: list[str], options: PackOptions) -> str | None:
    if not sheet.header and path == unnamed(1) and unnamed(0) in free:
        # Vertex AI's place for the split, where a misspelt one is then reported with its row.
        first = sheet.sample(unnamed(0))
        if 2 * sum(cell.lower() in SPLIT_FOLDERS for cell in first) > len(first):
            return unnamed(0)
    found = _best(free, "split") or [
        name
        for name in free
        if (not sheet.header or (squeezed(name) in MAYBE_SPLITS and sheet.sample(name)))
        and (values := distinct(pc.utf8_lower(pc.unique(sheet.text(name))[:1000])))
        and values <= {*SPLIT_FOLDERS, UNASSIGNED}
    ]
    if not found and not options.split and _VERTEX_SPLIT in sheet.fields:
        return _VERTEX_SPLIT
    return next(iter(_only(sheet, found, "split", "--split-column none")), None)


def _find_labels(sheet: Sheet, free: list[str], options: PackOptions) -> list[str]:
    filled = [name for name in free if not sheet.columns[name].empty]
    if options.multi_label and len(filled) > 1 and indicator_columns(sheet, filled) == filled:
        return filled
    found = _best(free, "label") if sheet.header else filled
    vertex = [name for name in _VERTEX_LABELS if name in sheet.fields and not options.label_pattern]
    return _only(sheet, found or vertex, "label", "--labels none")


def _only(sheet: Sheet, found: list[str], role: str, neither: str) -> list[str]:
    if len(found) > 1:
        raise UsageError(
            f"More than one column of {sheet.title} could be the {role}: "
            f"{describe(sheet, found)}. Choose one with --{role}-column, or give {neither}. "
            "The others are kept as meta."
        )
    return found
