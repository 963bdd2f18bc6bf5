"""Step 3: rows and the files that they name become an inventory, with one row for each image."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.keys import META_PREFIX
from shardkit.options import PackOptions
from shardkit.sources.base import Inventory
from shardkit.sources.columns import codes, flags
from shardkit.sources.folder_layout import read_folders
from shardkit.sources.lists import labels, splits
from shardkit.sources.lists.cells import FLOAT, TEXT, Column, all_match, joined, matches, whole
from shardkit.sources.lists.paths import Mask, Paths, match, parents, resolve
from shardkit.sources.lists.roles import Roles, columns_named, holds_paths, squeezed
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.option_files import listed_classes
from shardkit.storage import listing
from shardkit.text import counted, some

_NUMERIC = r"[-+]?\p{Nd}+(?:[.,\p{Zs}]\p{Nd}+)*(?:[eE][-+]\d+)?"


class Rows(NamedTuple):
    """A sheet whose columns have their roles and whose paths lie under the root."""

    paths: Paths
    roles: Roles
    warnings: list[str]
    homes: Sequence[str] = ()  # the name of each list's folder
    homes_are_splits: bool = False


def prepare(
    sheet: Sheet, roles: Roles, root: str, options: PackOptions, folders: Sequence[str] = ()
) -> Rows:
    has_path, warnings = flags(sheet.text(roles.path).is_valid()), []
    if not has_path.any():
        raise ShardkitError(
            f"Column {roles.path!r} of {sheet.title} is empty. Name the column of image paths "
            "with --path-column."
        )
    if not has_path.all():
        count, first = counted(int((~has_path).sum()), "row"), sheet.place(has_path.argmin())
        warnings.append(f"Left out {count} without a path, starting with {first}.")
    if sheet.fields and not options.path_column and not holds_paths(sheet, roles.path):
        for name in [name for name in sheet.fields if holds_paths(sheet, name)][:1]:
            warnings.append(
                f"The images were found by column {roles.path!r}, though {name!r} has file names. "
                f"If those are the images, give --path-column {shlex.quote(name)}."
            )
    return Rows(resolve(sheet.keep(has_path), roles.path, root, options, folders), roles, warnings)


def assemble(
    rows: Rows, files: pa.Table, options: PackOptions, known_meta: Mapping[str, str]
) -> Inventory:
    sheet, roles, warnings = rows.paths.sheet, rows.roles, list(rows.warnings)
    found, unlisted = match(rows.paths, files, options, warnings)
    keys, absent = pc.coalesce(found["name"], rows.paths.names), flags(found["name"].is_null())
    first = _first_rows(keys)
    is_first = first == np.arange(len(sheet))
    inventory = Inventory(
        None, {"not in the list": unlisted} if unlisted else {}, warnings=warnings
    )
    inventory.roles["path"] = f"column {roles.path!r}, under {rows.paths.root}"

    columns: dict[str, Any] = {"key": keys}
    label, split = _label_and_split(rows, keys, options, inventory)
    if split is not None:
        columns["split"] = split
    split_codes = np.zeros(len(sheet), np.int32) if split is None else codes(split)[0]
    unlabelled = np.zeros(len(sheet), bool)
    if label and options.multi_label:
        columns["labels"] = _label_sets(label, first, split_codes, warnings, sheet)
    elif label:
        columns["label"] = label.names
        if roles.label and not options.labels:
            classes, written = set(listed_classes(options) or ()), sheet.text(roles.path)
            columns["label"] = labels.without_false_labels(
                sheet, label.names, written, absent, classes
            )
        has_label = flags(columns["label"].is_valid())
        unlabelled = np.isin(split_codes, np.unique(split_codes[has_label])) & ~has_label
    if label and (short := sheet.rows["short"]).any() and not options.labels:
        warnings.append(
            f"Took the last columns to be empty in {counted(int(short.sum()), 'row')} with fewer "
            f"cells than the header, starting with {sheet.place(short.argmax())}."
        )
    if roles.group:
        groups = whole(sheet.text(roles.group))
        if groups.null_count:
            warnings.append(
                f"Column {roles.group!r} is empty in {counted(groups.null_count, 'row')}, starting "
                f"with {sheet.place(flags(groups.is_null()).argmax())}. Each is a group of its own."
            )
        columns["group"] = pc.coalesce(groups, keys)
        inventory.roles["group"] = f"column {roles.group!r}"
    columns |= _meta(sheet, roles, first, options, known_meta, inventory)
    refuse_conflicts(sheet, {n: values for n, values in columns.items() if n != "labels"}, first)

    usable = ~absent & flags(found["problem"].is_null())
    columns["size"] = pc.if_else(usable, found["size"], -1)
    columns["version"] = pc.if_else(usable, found["version"], 0)
    if (unlabelled := unlabelled & usable & is_first).any():
        warnings.append(
            f"Skipping {counted(int(unlabelled.sum()), 'image')} without a label in a labelled "
            f"split: {some(sheet.places(np.flatnonzero(unlabelled)[:4]).to_pylist())}."
        )
    table = pa.table(columns | _reasons(sheet, found["problem"], ~usable | unlabelled, unlabelled))
    inventory.table = table if is_first.all() else table.filter(is_first)
    return inventory


def _label_and_split(
    rows: Rows, keys: Any, options: PackOptions, inventory: Inventory
) -> tuple[labels.Labels | None, Any]:
    sheet, roles, warnings = rows.paths.sheet, rows.roles, inventory.warnings
    label, split, origin = None, None, "the folders in the paths"
    if options.labels in ("top", "parent", "path"):
        split, names, origins = read_folders(parents(keys), "", options, warnings)
        label = labels.Labels(np.arange(len(sheet)), names, origins.get("label", ""))
        split = split.cast(TEXT) if split.null_count < len(split) else None
    elif roles.label or roles.indicators or options.label_pattern:
        label = labels.read_labels(sheet, roles, keys, options, warnings)
    if label and (label.classes or label.names.null_count < len(label.names)):
        inventory.roles["label"], inventory.classes = label.origin, label.classes
    else:
        label, ways = None, [] if options.labels else labels.ways_to_label(sheet, roles, keys)
        problem = f"No image of {sheet.title} has a label. {'; '.join(ways)}{'.' * bool(ways)}"
        if options.multi_label and not options.append:
            raise UsageError(problem)
        warnings += [problem] * bool(ways)

    if roles.split:
        split, origin = sheet.text(roles.split), f"column {roles.split!r}"
    elif options.split_map:
        split, origin = splits.by_place(sheet, keys, options), "the names of lists or folders"
    elif split is None and rows.homes_are_splits:
        split = splits.by_split_folder(sheet, keys, rows.homes)
    if split is not None:
        split = splits.read_splits(sheet, split, roles.split or "", options, warnings)
    if split is not None:
        inventory.roles["split"] = origin
    elif not options.split_name:
        warnings += splits.unread_splits(sheet, roles, keys, rows.homes, options)
    return label, split


def _label_sets(
    label: labels.Labels, first: Any, split: Any, warnings: list[str], sheet: Sheet
) -> pa.ListArray:
    """Return each image's classes, at its first row. In a split without any, it has no list."""
    numbers, names = codes(label.names)
    pairs = np.unique(first[label.rows[numbers >= 0]] * len(names) + numbers[numbers >= 0])
    counts = np.bincount(pairs // max(len(names), 1), minlength=len(first))
    # Columns of 0 say that an image has none of the classes. Blank cells may say nothing.
    labelled = np.isin(split, split[counts > 0]) | bool(label.classes)
    if not label.classes and (bare := labelled & (counts[first] == 0)).any():
        warnings.append(
            f"Took a blank label to mean none of the classes in {counted(int(bare.sum()), 'row')}, "
            f"starting with {sheet.place(bare.argmax())}."
        )
    offsets = pa.array(np.append(0, counts.cumsum()), pa.int32())
    values = pa.array(names, TEXT).take(pairs % max(len(names), 1))
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(~labelled))


def _meta(
    sheet: Sheet,
    roles: Roles,
    first: NDArray[np.int64],
    options: PackOptions,
    known: Mapping[str, str],
    inventory: Inventory,
) -> dict[str, Any]:
    """Return the other columns with their types, which are the dataset's where it has them."""
    spellings, columns = {name.lower(): name for name in known}, {}
    asked = {c for n in options.list_columns or () for c in columns_named(sheet, n, "list_columns")}
    commas = _has_decimal_commas(sheet)
    for title in roles.meta:
        column, name = sheet.column(title), title.removeprefix(META_PREFIX)
        name = spellings.get(name, name) if column.form == "text" else name  # lower-cased before
        if column.empty:
            continue
        if name in inventory.meta:
            raise ShardkitError(f"{sheet.title} has two columns for meta/{name}. Rename one.")
        kind = known.get(name)
        if squeezed(name) in ("caption", "captions") and (
            _differing(column.values, first).any()
            or (kind, column.form) == ("list<string>", "text")
        ):
            column = _gathered(column, first, name, as_text=True)
        elif title in asked:
            column = _gathered(column, first, name, as_text=kind == "list<string>")
        if kind:
            values = _as_known(sheet, column, name, kind)
        else:
            kind, values = column.narrowest(name)
            if column.form == "text" and (doubt := _unclear_number(sheet, title, kind, commas)):
                kind, values = "string", column.values
                inventory.warnings.append(f"Column {title!r} is stored as text, because {doubt}.")
        inventory.meta[name], columns[META_PREFIX + name] = kind, values
    return columns


def _has_decimal_commas(sheet: Sheet) -> bool:
    """Tell whether a column has numbers such as 0,5 or 1.234,5, which 1,234.5 is not."""
    texts = (name for name, column in sheet.columns.items() if column.form == "text")
    return sheet.separator != "," and any(
        all_match(sample, _NUMERIC) and not all_match(sample, r"[^,]*(,[0-9]{3})*(\.[0-9]+)?")
        for sample in filter(None, map(sheet.sample, texts))
    )


def _unclear_number(sheet: Sheet, name: str, kind: str, commas: bool) -> str | None:
    """Name the cell that keeps a column of numbers from being stored as numbers, if one does."""
    sample = sheet.text(name, 1000).drop_null()
    if kind == "float" and commas and all_match(sheet.text(name), r"-?[0-9]{1,3}(\.[0-9]{3})*"):
        plain, why = "[^.]*", "may be in thousands, since the list has decimal commas"
    elif kind == "string" and 2 * flags(matches(sample, _NUMERIC)).sum() > len(sample):
        plain, why = f"[0-9]+|{FLOAT}", "is not a plain number such as 1234.5"
    else:
        return None
    odd = np.flatnonzero(flags(pc.invert(matches(sheet.text(name), plain))))
    shown = (f"{sheet.text(name)[row].as_py()[:80]!r} in {sheet.place(row)} {why}" for row in odd)
    return next(shown, None)


def _gathered(column: Column, first: NDArray[np.int64], name: str, *, as_text: bool) -> Column:
    """Return for each row the values of all rows of its image, in their order."""
    kind, values = (
        ("string", column.values) if as_text and column.form == "text" else column.narrowest(name)
    )
    offsets = pa.array(np.append(0, np.bincount(first, minlength=len(first)).cumsum()), pa.int64())
    ordered = values.take(np.argsort(first, kind="stable")).combine_chunks()
    if kind != "json":
        return Column(
            pa.chunked_array([pa.LargeListArray.from_arrays(offsets, ordered)]), "typed"
        ).take(first)
    items = pc.binary_join(
        pa.LargeListArray.from_arrays(offsets, ordered.fill_null("null")), pa.scalar(",", TEXT)
    )
    return Column(pa.chunked_array([joined("[", items, "]")]), "json").take(first)


def _as_known(sheet: Sheet, column: Column, name: str, kind: str) -> pa.ChunkedArray:
    if kind == "int" and column.form != "typed":
        column = Column(whole(column.values), column.form)
    if (values := column.as_kind(kind, name)) is not None:
        return values
    start, end = 0, len(sheet)
    while end - start > 1:  # bisect for the first value that does not fit
        middle = (start + end) // 2
        fits = column.take(slice(start, middle)).as_kind(kind, name) is not None
        start, end = (middle, end) if fits else (start, middle)
    raise ShardkitError(
        f"The dataset stores meta column {name!r} as {kind}, but {sheet.place(start)} has "
        f"{column.values[start].as_py()!r}. Correct it, rename the column, or leave it out with "
        "--meta-columns."
    )


def _first_rows(keys: Any) -> NDArray[np.int64]:
    """Return for each row the first row that has its key."""
    return np.asarray(pc.index_in(keys, keys).to_numpy(), np.int64)


def _as_text(values: Any) -> Any:
    if pa.types.is_dictionary(values.type):
        return values.cast(TEXT)
    return Column(values, "typed").as_text("")


def _differing(values: Any, first: NDArray[np.int64]) -> Mask:
    differs, repeats = np.zeros(len(first), bool), np.flatnonzero(first != np.arange(len(first)))
    if len(repeats):
        one, other = (_as_text(values.take(rows)) for rows in (first[repeats], repeats))
        differs[repeats] = ~flags(pc.equal(one, other)) & flags(
            pc.or_(one.is_valid(), other.is_valid())
        )
    return differs


def refuse_conflicts(sheet: Sheet, columns: Mapping[str, Any], first: Any = None) -> Mask:
    """Raise if a key comes again with other values. Return which rows are their key's first."""
    first = _first_rows(columns["key"]) if first is None else first
    differing = {name: rows for name, c in columns.items() if (rows := _differing(c, first)).any()}
    for name, rows in differing.items():
        row = int(rows.argmax())
        one, other = (
            "empty" if text is None else repr(text[:80])
            for text in _as_text(columns[name].take([first[row], row])).to_pylist()
        )
        lists = ",".join(n.removeprefix(META_PREFIX) for n in differing if META_PREFIX in n)
        ways = ["--multi-label keeps all its labels"] * ("label" in differing)
        ways += [f"--list-columns '{lists}' keeps every value, in lists"] * bool(lists)
        ways += ["--meta-columns can leave a column out"] * bool(lists)
        raise ShardkitError(
            f"{columns['key'][row].as_py()} is listed twice with different values: its "
            f"{name.removeprefix(META_PREFIX)} is {one} in {sheet.place(first[row])} and {other} "
            f"in {sheet.place(row)}. {'; '.join(['Keep one row for each image', *ways])}."
        )
    return np.asarray(first == np.arange(len(first)))


def _reasons(sheet: Sheet, problems: Any, left_out: Mask, unlabelled: Mask) -> dict[str, Any]:
    if not len(rows := np.flatnonzero(left_out)):
        return {}
    problem = problems.take(rows).combine_chunks()
    there = flags(pc.not_equal(problem, listing.DANGLING_LINK))
    reason = pc.if_else(unlabelled[rows], "no_label", pc.if_else(there, "unreadable", "missing"))
    fault = pc.if_else(unlabelled[rows], "no label", problem.fill_null("no such file"))
    detail = joined(fault, " (", sheet.places(rows), ")")
    spread = pa.array(np.cumsum(left_out) - 1, mask=~left_out)
    return {"reason": reason.take(spread), "detail": detail.take(spread)}
