"""Step 3: rows and the files that they name become an inventory, with one row for each image."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError
from shardkit.format.keys import META_PREFIX
from shardkit.options import PackOptions
from shardkit.sources.base import Inventory
from shardkit.sources.columns import codes, flags
from shardkit.sources.folder_layout import read_folders
from shardkit.sources.lists import cells, labels, splits
from shardkit.sources.lists.cells import TEXT, Column, Mask, Numbers, all_match, joined, matches
from shardkit.sources.lists.paths import Paths, match, parents
from shardkit.sources.lists.roles import Roles, columns_named, squeezed
from shardkit.sources.lists.sheet import Sheet
from shardkit.storage import listing
from shardkit.text import counted, some

_NUMERIC = r"[-+]?\p{Nd}+(?:[.,\p{Zs}]\p{Nd}+)*(?:[eE][-+]\d+)?"
_THOUSANDS = r"0|-?[1-9][0-9]{0,2}(\.[0-9]{3})*"


def assemble(
    paths: Paths,
    roles: Roles,
    files: pa.Table,
    known_meta: Mapping[str, str],
    homes: Sequence[str] = (),
    homes_are_splits: bool = False,
) -> Inventory:
    """`files` is a listing, and `homes` has the name of each list's folder."""
    sheet, options = paths.sheet, paths.options
    found, unlisted = match(paths, files)
    keys, absent = pc.coalesce(found["name"], paths.names), flags(found["name"].is_null())
    first = cells.positions(keys, keys)  # for each row, the first that has its key
    is_first = first == np.arange(len(sheet))
    origins = {"path": f"column {roles.path!r}, under {paths.root}"}

    label, split, split_origin = None, None, "the folders in the paths"
    if options.labels in ("top", "parent", "path"):
        split, names, said = read_folders(parents(keys), "", options, sheet.warnings)
        label = labels.Labels(np.arange(len(sheet)), names, said.get("label", ""))
        split = split.cast(TEXT) if split.null_count < len(split) else None
    elif roles.labels or options.label_pattern:
        label = labels.read_labels(sheet, roles.labels, keys, options)
    if label and (label.classes or label.names.null_count < len(label.names)):
        origins["label"] = label.origin
    else:
        label = None
        if options.multi_label or not options.labels:
            labels.point_out_labels(sheet, roles, keys, options)

    if roles.split:
        split, split_origin = sheet.text(roles.split), f"column {roles.split!r}"
    elif options.split_map:
        split = splits.by_place(sheet, keys, options.split_map)
        split_origin = "the names of lists or folders"
    elif split is None and homes_are_splits:
        split = splits.by_split_folder(sheet, keys, homes)
    split = None if split is None else splits.read_splits(sheet, split, roles.split, options)
    columns: dict[str, Any] = {"key": keys}
    if split is not None:
        columns["split"], origins["split"] = split, split_origin
    elif not options.split_name:
        splits.warn_of_unread_splits(sheet, roles, keys, homes, options)

    usable, unlabelled = ~absent & flags(found["problem"].is_null()), np.zeros(len(sheet), bool)
    if label:
        in_split, names = np.zeros(len(sheet)) if split is None else codes(split)[0], label.names
        if options.multi_label:
            names = _label_sets(sheet, label, first, in_split)
        elif len(roles.labels) == 1:
            names = labels.without_false_labels(paths, names, absent)
        columns["labels" if options.multi_label else "label"] = names
        has_label = flags(names.is_valid())
        unlabelled = np.isin(in_split, np.unique(in_split[has_label])) & ~has_label & usable
    if label and not options.labels:
        short = "Took the last columns to be empty in {rows} with fewer cells than the header"
        sheet.warn_of(sheet.rows["short"], short)
    if roles.group:
        groups, origins["group"] = cells.whole(sheet.text(roles.group)), f"column {roles.group!r}"
        sheet.warn_of(flags(groups.is_null()), "The group is blank, and so its own, in {rows}")
        columns["group"] = pc.coalesce(groups, keys)
    kinds, meta = _meta(sheet, roles.meta, first, options, known_meta)
    columns |= meta
    refuse_conflicts(sheet, {n: values for n, values in columns.items() if n != "labels"}, first)

    columns["size"] = pc.if_else(usable, found["size"], -1)
    columns["version"] = pc.if_else(usable, found["version"], 0)
    table = pa.table(columns | _reasons(sheet, found["problem"], ~usable, unlabelled & is_first))
    table = table if is_first.all() else table.filter(is_first)
    ignored = {"not in the list": unlisted} if unlisted else {}
    classes = label.classes if label else None
    return Inventory(table, ignored, kinds, classes, sheet.warnings, roles=origins)


def _label_sets(sheet: Sheet, label: labels.Labels, first: Numbers, split: Any) -> pa.ListArray:
    """Return each image's classes, at its first row. An image without a label has no list."""
    numbers, names = codes(label.names)
    pairs = np.unique(first[label.rows[numbers >= 0]] * len(names) + numbers[numbers >= 0])
    counts = np.bincount(pairs // max(len(names), 1), minlength=len(first))
    if label.answered is None:
        labelled = np.isin(split, split[counts > 0])
        blank = labelled & (counts[first] == 0)
        sheet.warn_of(blank, "Took a blank label to mean none of the classes in {rows}")
    else:  # none of the classes is written as zeros, so a blank row says nothing
        labelled = np.isin(first, first[label.answered])
    offsets = pa.array(np.append(0, counts.cumsum()), pa.int32())
    values = pa.array(names, TEXT).take(pairs % max(len(names), 1))
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(~labelled))


def _meta(
    sheet: Sheet, titles: Sequence[str], first: Any, options: PackOptions, known: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the kinds and the values of meta columns. The dataset's own keep their kind."""
    spellings, kinds, columns = {name.lower(): name for name in known}, dict[str, str](), {}
    asked = {c for n in options.list_columns or () for c in columns_named(sheet, n, "list_columns")}
    commas = _has_decimal_commas(sheet)
    for title in titles:
        column, name = sheet.column(title), title.removeprefix(META_PREFIX)
        name = spellings.get(name, name) if column.form == "text" else name  # lower-cased before
        if column.empty:
            continue
        if name in kinds:
            raise ShardkitError(f"{sheet.title} has two columns for meta/{name}. Rename one.")
        kind, caption = known.get(name), squeezed(name) in ("caption", "captions")
        as_texts = (kind, column.form) == ("list<string>", "text")
        if title in asked or (caption and (as_texts or _differing(column.values, first).any())):
            column = _gathered(column, first, name, as_text=caption or as_texts)
        if kind:
            values = _as_known(sheet, column, name, kind)
        else:
            kind, values = column.narrowest(name)
            if column.form == "text" and _unclear_number(sheet, title, kind, commas):
                kind, values = "string", column.values
        kinds[name], columns[META_PREFIX + name] = kind, values
    return kinds, columns


def _has_decimal_commas(sheet: Sheet) -> bool:
    """Tell whether a column has numbers such as 0,5 or 1.234,5, which 1,234.5 is not."""
    texts = (name for name, column in sheet.columns.items() if column.form == "text")
    return sheet.separator != "," and any(
        all_match(sample, _NUMERIC) and not all_match(sample, r"[^,]*(,[0-9]{3})*(\.[0-9]+)?")
        for sample in filter(None, map(sheet.sample, texts))
    )


def _unclear_number(sheet: Sheet, name: str, kind: str, commas: bool) -> bool:
    """Warn of a cell that may not be the number that it seems. Return whether to store text."""
    sample, as_text = sheet.text(name, 1000).drop_null(), kind == "string" or commas
    if kind == "float" and sheet.separator != "," and all_match(sheet.text(name), _THOUSANDS):
        plain, why = "[^.]*", "may be in thousands" + ", as the list has decimal commas" * commas
    elif kind == "string" and 2 * flags(matches(sample, _NUMERIC)).sum() > len(sample):
        plain, why = f"[0-9]+|{cells.FLOAT}", "is not a plain number such as 1234.5"
    else:
        return False
    if (row := pc.index(matches(text := sheet.text(name), plain), False).as_py()) >= 0:
        how = "is stored as text, because" if as_text else "is read with decimal points, though"
        sheet.warn(f"Column {name!r} {how} {text[row].as_py()[:80]!r} in {sheet.place(row)} {why}.")
    return as_text


def _gathered(column: Column, first: Numbers, name: str, *, as_text: bool) -> Column:
    """Return for each row the values of all rows of its image, in their order."""
    as_written = as_text and column.form == "text"
    kind, values = ("string", column.values) if as_written else column.narrowest(name)
    offsets = pa.array(np.append(0, np.bincount(first, minlength=len(first)).cumsum()), pa.int64())
    ordered = values.take(np.argsort(first, kind="stable")).combine_chunks()
    if kind != "json":
        lists = pa.LargeListArray.from_arrays(offsets, ordered)
        return Column(pa.chunked_array([lists]), "typed").take(first)
    lists = pa.LargeListArray.from_arrays(offsets, ordered.fill_null("null"))
    items = pc.binary_join(lists, pa.scalar(",", TEXT))
    return Column(pa.chunked_array([joined("[", items, "]")]), "json").take(first)


def _as_known(sheet: Sheet, column: Column, name: str, kind: str) -> pa.ChunkedArray:
    if kind == "int" and column.form != "typed":
        column = Column(cells.whole(column.values), column.form)
    if (values := column.as_kind(kind, name)) is not None:
        return values
    ends = range(1, len(sheet) + 1)
    row = bisect_left(ends, True, key=lambda n: column.take(slice(n)).as_kind(kind, name) is None)
    raise ShardkitError(
        f"The dataset stores meta column {name!r} as {kind}, but {sheet.place(row)} has "
        f"{column.values[row].as_py()!r}. Correct it, rename the column, or leave it out with "
        "--meta-columns."
    )


def _texts(values: Any, rows: Any) -> Any:
    if pa.types.is_dictionary(values.type):
        return values.take(rows).cast(TEXT)
    return Column(values.take(rows), "typed").as_text("")


def _differing(values: Any, first: Numbers) -> Mask:
    differs, repeats = np.zeros(len(first), bool), np.flatnonzero(first != np.arange(len(first)))
    if len(repeats):
        one, other = _texts(values, first[repeats]), _texts(values, repeats)
        differs[repeats] = ~flags(pc.equal(one, other)) & flags(pc.coalesce(one, other).is_valid())
    return differs


def refuse_conflicts(sheet: Sheet, columns: Mapping[str, Any], first: Numbers) -> None:
    """Raise if a row has other values than the `first` row with its key."""
    differing = {name: rows for name, c in columns.items() if (rows := _differing(c, first)).any()}
    for name, rows in differing.items():
        row = int(rows.argmax())
        texts = _texts(columns[name], [first[row], row]).to_pylist()
        one, other = ("empty" if text is None else repr(text[:80]) for text in texts)
        lists = ",".join(n.removeprefix(META_PREFIX) for n in differing if META_PREFIX in n)
        ways = ["--multi-label keeps all its labels"] * ("label" in differing)
        ways += [f"--list-columns '{lists}' keeps every value, in lists"] * bool(lists)
        ways += ["--meta-columns can leave a column out"] * bool(lists)
        raise ShardkitError(
            f"{columns['key'][row].as_py()} is listed twice with different values: its "
            f"{name.removeprefix(META_PREFIX)} is {one} in {sheet.place(first[row])} and {other} "
            f"in {sheet.place(row)}. {'; '.join(['Keep one row for each image', *ways])}."
        )


def _reasons(sheet: Sheet, problems: Any, unusable: Mask, unlabelled: Mask) -> dict[str, Any]:
    """Return the columns that say why images are left out, if any are."""
    if not len(rows := np.flatnonzero(left_out := unusable | unlabelled)):
        return {}
    if unlabelled.any():
        sheet.warn(
            f"Skipping {counted(int(unlabelled.sum()), 'image')} without a label in a labelled "
            f"split: {some(map(sheet.place, np.flatnonzero(unlabelled)))}."
        )
    problem = problems.take(rows).combine_chunks()
    there = flags(pc.not_equal(problem, listing.DANGLING_LINK))
    reason = pc.if_else(unlabelled[rows], "no_label", pc.if_else(there, "unreadable", "missing"))
    fault = pc.if_else(unlabelled[rows], "no label", problem.fill_null("no such file"))
    detail = joined(fault, " (", sheet.places(rows), ")")
    spread = pa.array(np.cumsum(left_out) - 1, mask=~left_out)
    return {"reason": reason.take(spread), "detail": detail.take(spread)}
