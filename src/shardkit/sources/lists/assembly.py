"""From rows and the files that they name to an inventory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.format.meta import PREFIX
from shardkit.options import PackOptions
from shardkit.planning.labels import listed_classes
from shardkit.sources.base import Inventory
from shardkit.sources.columns import flags
from shardkit.sources.lists import splits
from shardkit.sources.lists.cells import TEXT, joined
from shardkit.sources.lists.false_labels import check_short_rows, without_totals
from shardkit.sources.lists.folder_labels import labels_from_folders
from shardkit.sources.lists.labels import read_labels
from shardkit.sources.lists.matching import match
from shardkit.sources.lists.meta_columns import read_meta
from shardkit.sources.lists.paths import Paths, resolve
from shardkit.sources.lists.repeats import first_mentions
from shardkit.sources.lists.roles import Roles
from shardkit.sources.lists.sheet import Sheet
from shardkit.storage import listing
from shardkit.text import counted, some


@dataclass(frozen=True)
class Rows:
    """A sheet whose columns are understood and whose paths lie under the root."""

    sheet: Sheet
    roles: Roles
    paths: Paths
    root: str
    warnings: tuple[str, ...]


def prepare(
    sheet: Sheet, roles: Roles, root: str, options: PackOptions, folders: Sequence[str] = ()
) -> Rows:
    has_path = flags(sheet.text(roles.path).is_valid())
    if not has_path.any():
        raise ShardkitError(
            f"Column {roles.path!r} of {sheet.title} is empty. Name the column of image paths "
            "with --path-column."
        )
    warnings: tuple[str, ...] = ()
    if not has_path.all():
        count, first = counted(int((~has_path).sum()), "row"), sheet.place(has_path.argmin())
        warnings = (f"Left out {count} without a path, starting with {first}.",)
        sheet = sheet.keep(has_path)
    paths = resolve(sheet, roles.path, root, root_given=bool(options.image_root), folders=folders)
    return Rows(sheet, roles, paths, root, warnings)


def assemble(
    rows: Rows,
    files: pa.Table,
    options: PackOptions,
    known_meta: Mapping[str, str],
    split_folders: Sequence[str] = (),
) -> Inventory:
    """Join rows to a listing. With `split_folders`, each list's own, folders name the splits."""
    sheet, roles, warnings = rows.sheet, rows.roles, list(rows.warnings)
    matches = match(sheet, roles.path, rows.paths, files, rows.root, options, warnings)
    found = matches.files
    keys = pc.coalesce(found["name"], rows.paths.names)
    columns: dict[str, Any] = {"key": keys}

    split = label = None
    if options.labels in ("top", "parent", "path"):
        label, split = labels_from_folders(keys, options, warnings)
    elif roles.label or options.label_pattern:
        label = read_labels(sheet, roles.label, keys, options, warnings)
    if roles.split:
        split = splits.read_splits(sheet, sheet.text(roles.split), warnings)
    elif split is not None:
        split = splits.read_splits(sheet, split, warnings)
    elif split_folders:
        named = splits.folder_splits(sheet, keys, split_folders)
        split = splits.read_splits(sheet, named, warnings)
    elif not (options.split or options.split_name):
        columns_left = () if options.split_column else roles.meta
        warnings += splits.unused_split_columns(sheet, columns_left) or splits.unused_splits(
            sheet, keys
        )
    if split is not None:
        columns["split"] = split

    if label is not None and roles.label and not options.labels:
        if found["name"].null_count:
            label = without_totals(label, sheet.text(roles.path), flags(found["name"].is_null()))
        warnings += check_short_rows(sheet, label, set(listed_classes(options) or ()))
    unlabelled = np.zeros(len(sheet), bool)
    if label is not None and label.null_count < len(label):
        columns["label"] = label
        unlabelled = splits.labelled_rows(label, split) & flags(label.is_null())
    elif not options.labels:
        warnings += _no_labels(rows, keys)
    if roles.group:
        columns["group"] = _groups(sheet, roles.group, keys, warnings)
    meta = read_meta(sheet, roles.meta, known_meta, warnings)
    columns |= {PREFIX + name: values for name, (_, values) in meta.items()}

    first = first_mentions(sheet, pa.table(columns))
    usable = flags(pc.and_(found["name"].is_valid(), found["problem"].is_null()))
    columns["size"] = pc.if_else(usable, found["size"], -1)
    columns["version"] = pc.if_else(usable, found["version"], 0)
    unlabelled &= usable & first
    if unlabelled.any():
        warnings.append(
            f"Skipping {counted(int(unlabelled.sum()), 'image')} without a label in a labelled "
            f"split: {some(sheet.places(np.flatnonzero(unlabelled)[:4]).to_pylist())}."
        )
    columns |= _reasons(sheet, found, usable, unlabelled)
    table = pa.table(columns)
    return Inventory(
        table if first.all() else table.filter(first),
        ignored={"not in the list": matches.unlisted} if matches.unlisted else {},
        meta={name: kind for name, (kind, _) in meta.items()},
        warnings=warnings,
    )


def _no_labels(rows: Rows, keys: Any) -> list[str]:
    """Say how to get labels, where there is anything that they might have come from."""
    ways = []
    if rows.roles.meta:
        ways.append(f"--label-column takes them from one of {some(rows.roles.meta, 5)}")
    if pc.any(pc.match_substring(keys[:1000], "/")).as_py():
        ways.append("--labels parent takes them from folders")
    if not ways:
        return []
    return [f"No image of {rows.sheet.title} has a label. {'; '.join(ways)}."]


def _groups(sheet: Sheet, column: str, keys: Any, warnings: list[str]) -> Any:
    # A spreadsheet writes patient 12 as 12.0 in one export and as 12 in the next.
    groups = pc.replace_substring_regex(sheet.text(column), r"^([0-9]+)\.0$", r"\1")
    if groups.null_count:
        warnings.append(
            f"Column {column!r} is empty in {counted(groups.null_count, 'row')}, starting with "
            f"{sheet.place(flags(groups.is_null()).argmax())}. Each is a group of its own."
        )
    return pc.coalesce(groups, keys)


def _reasons(
    sheet: Sheet, found: pa.Table, usable: NDArray[np.bool_], unlabelled: NDArray[np.bool_]
) -> dict[str, Any]:
    left_out = ~usable | unlabelled
    rows = np.flatnonzero(left_out)
    if not len(rows):
        return {}
    problem = found["problem"].take(rows).combine_chunks()
    there = flags(pc.not_equal(problem, listing.DANGLING_LINK))
    reason = pc.if_else(unlabelled[rows], "no_label", pc.if_else(there, "unreadable", "missing"))
    fault = pc.if_else(unlabelled[rows], "no label", problem.fill_null("no such file"))
    detail = joined(fault, " (", sheet.places(rows), ")")
    spread = pa.array(np.cumsum(left_out) - 1, mask=~left_out)
    return {"reason": reason.take(spread), "detail": detail.cast(TEXT).take(spread)}
