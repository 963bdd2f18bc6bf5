"""The three sources that have rows: list files, a table in memory, and a Beam pipeline's rows."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, is_dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.keys import META_PREFIX
from shardkit.options import PackOptions
from shardkit.sources.base import Inventory, check_count
from shardkit.sources.columns import flags
from shardkit.sources.containers.names import inside_archive
from shardkit.sources.folder_layout import inventory_of
from shardkit.sources.lists import files, paths
from shardkit.sources.lists.assembly import Rows, assemble, prepare, refuse_conflicts
from shardkit.sources.lists.cells import NO_TEXT, TEXT, Column, joined, matches
from shardkit.sources.lists.roles import Roles, find_path, find_roles, holds_paths, lookup, squeezed
from shardkit.sources.lists.sheet import SAMPLE_ROWS, Sheet, unnamed
from shardkit.storage import escape_name, is_remote, listing, open_store, relative_to
from shardkit.text import some

# The columns of an inventory report of Cloud Storage. Only it would have those of the first set.
_SURE_FIELDS = {
    "timecreated", "timedeleted", "storageclass", "etag", "retentionexpirationtime", "crc32c",
    "md5hash", "generation", "metageneration", "timestorageclassupdated",
}  # fmt: skip
_REPORT_FIELDS = _SURE_FIELDS | {
    "project", "bucket", "name", "location", "size", "updated", "contenttype", "contentencoding",
}  # fmt: skip


class _Source:
    options: PackOptions
    root: str
    members: pa.Table | None = None  # set where the images are in containers: their listing

    def signature(self) -> str:
        """Return nothing. Rows that are no file are compared when they have been planned."""
        return ""

    def parts(self, count: int) -> list[Any]:
        return []

    def list_part(self, part: Any) -> pa.Table:
        return paths.scan(open_store(self.root, self.options.access), part)

    def _list_here(self, rows: Rows) -> pa.Table:
        if self.members is not None:
            return self.members
        groups = paths.listing_parts(rows.paths, self.options, 16 if is_remote(self.root) else 1)
        return self.list_part([part for group in groups for part in group])


class ListSource(_Source):
    """Several files are one list. Only the first is read until the listing begins."""

    kind = "list"

    def __init__(self, locations: Sequence[str], options: PackOptions) -> None:
        self.files, self.options = sorted(set(locations)), options
        self._folders = [file.rpartition("/")[0] or "/" for file in self.files]
        steps = zip(*(folder.split("/") for folder in self._folders), strict=False)
        home: str | None = (
            "/".join(s[0] for s in takewhile(lambda s: len(set(s)) == 1, steps)) or "/"
        )
        if any(map(is_remote, self._folders)) and not is_remote(str(home)):
            home = None
        self._named = {_escaped((home and relative_to(f, home)) or f): f for f in self.files}
        self._sheet: Sheet | None = None  # these two save reading the files again
        self._rows: Rows | None = None

        start = self._first_list()
        self._is_report = _is_report(start, options, home)
        start = self._aligned(start)
        path = "name" if self._is_report else find_path(start, options)
        self._is_hugging_face = path == "file_name" and all(
            posixpath.basename(file).lower().startswith("metadata.") for file in self.files
        )
        self.root = _root(start, path, options, home)
        if len(self.files) == 1:  # otherwise, a column may first appear in a later file
            self._sheet = start
            self._roles(start)
        if not self._is_report and start.sample(path):
            self._prepare(start.keep(np.arange(len(start)) < SAMPLE_ROWS), Roles(path))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_sheet": None, "_rows": None}

    def signature(self) -> str:
        digest = xxhash.xxh3_128()
        with closing(files.contents(self._named, self.options)) as loaded:
            for content in loaded:
                digest.update(f"{posixpath.dirname(content.name)}\0{len(content.data)}\0".encode())
                digest.update(content.data)
        return digest.hexdigest()

    def parts(self, count: int) -> list[Any]:
        if self._is_report:
            return []
        self._rows = self._prepare(self._read())
        return paths.listing_parts(self._rows.paths, self.options, count)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        if self._is_report:
            return self._report_inventory(self._read(), known_meta)
        rows, self._rows = self._rows or self._prepare(self._read()), None
        found = pa.concat_tables([listing.SCHEMA.empty_table(), *listings])
        found = found if self.members is None else self.members
        return assemble(rows, found, self.options, known_meta)

    def _report_inventory(self, sheet: Sheet, known_meta: Mapping[str, str]) -> Inventory:
        """Treat a report as a folder, unless labels or other columns were joined to it."""
        roles, urls = self._roles(sheet), sheet.columns["name"].values
        inside = flags(pc.starts_with(urls, self.root + "/"))
        if not inside.any():
            raise UsageError(
                f"No object in {sheet.title} is under {self.root}. Give --image-root a gs:// "
                "prefix in the bucket that the report describes."
            )
        objects = sheet.keep(inside & ~flags(pc.ends_with(urls, "/")))  # folder placeholders
        names = pc.utf8_slice_codeunits(objects.columns["name"].values, len(self.root) + 1)
        found = _stated_listing(objects, names)
        if roles != Roles("name"):
            return assemble(self._prepare(sheet, roles), found, self.options, known_meta)
        inventory = inventory_of(found, self.options)
        if not inside.all():
            inventory.ignored["outside the image root"] = int((~inside).sum())
        return inventory

    def _first_list(self) -> Sheet:
        for position, (name, location) in enumerate(self._named.items()):
            if len(
                sheet := files.read_all({name: location}, self.options, alone=len(self.files) == 1)
            ):
                sheet.rows["file"] = position
                return replace(sheet, files=list(self._named))
        raise ShardkitError(f"There are no rows in {some(self._named, 2)}, so nothing to pack.")

    def _read(self) -> Sheet:
        sheet, self._sheet = self._sheet, None
        return sheet or self._aligned(files.read_all(self._named, self.options))

    def _aligned(self, sheet: Sheet) -> Sheet:
        return _with_urls(sheet) if self._is_report else _with_split_column(sheet)

    def _roles(self, sheet: Sheet) -> Roles:
        roles = find_roles(sheet, self.options, "name" if self._is_report else None)
        if not self._is_report or self.options.meta_columns is not None:
            return roles
        is_list = replace(roles, meta=()) != Roles("name")
        joined_on = (name for name in roles.meta if squeezed(name) not in _REPORT_FIELDS)
        return replace(roles, meta=tuple(joined_on) if is_list else ())

    def _prepare(self, sheet: Sheet, roles: Roles | None = None) -> Rows:
        starts = []
        if self._is_hugging_face or not self.options.image_root:
            starts = [_escaped(relative_to(folder, self.root) or "") for folder in self._folders]
        rows = prepare(sheet, roles or self._roles(sheet), self.root, self.options, starts)
        homes = [posixpath.basename(folder) for folder in self._folders]
        return rows._replace(homes=homes, homes_are_splits=self._is_hugging_face)


class TableSource(_Source):
    """A table in memory is read like a Parquet list in the working directory."""

    kind = "rows"

    def __init__(self, table: pa.Table, options: PackOptions, title: str = "the table") -> None:
        check_count(len(table))
        self.options, self._sheet = options, files.from_arrow(title, table)
        if not len(self._sheet):
            raise ShardkitError("The table has no rows, so there is nothing to pack.")
        self._roles = find_roles(self._sheet, options)
        self.root = _root(self._sheet, self._roles.path, options, os.getcwd())

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        rows = prepare(self._sheet, self._roles, self.root, self.options)
        return assemble(rows, self._list_here(rows), self.options, known_meta)


class RowsSource(_Source):
    """Takes the tables of `rows_table` in place of listings, in any order and grouping."""

    kind = "rows"

    def __init__(self, options: PackOptions) -> None:
        if not options.image_root:
            raise UsageError("Give image_root: the folder or gs:// prefix that holds the images.")
        self.options, self.root = options, options.image_root

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        batches = [pa.table({"path": pa.array([], TEXT)})]
        for batch in listings:
            batches.append(batch)
            check_count(sum(map(len, batches)))
        table = pa.concat_tables(batches, promote_options="default")
        if not len(table):
            raise ShardkitError("The pipeline gave no rows, so there is nothing to pack.")
        names = sorted(table.column_names)
        table = table.sort_by([(name, "ascending") for name in ["path", *names]])
        sheet, roles = self._with_roles({name: Column(table[name], "json") for name in names})
        rows = prepare(sheet, roles, self.root, self.options)
        stated = "size" in sheet.columns and not sheet.columns["size"].values.null_count
        found = _stated_listing(sheet, rows.paths.names) if stated else self._list_here(rows)
        return assemble(rows, found, self.options, known_meta)

    def _with_roles(self, columns: dict[str, Column]) -> tuple[Sheet, Roles]:
        """Find the roles among the fields. Other fields join the entries of `meta`."""
        options, numbers = self.options, np.arange(len(columns["path"].values))
        fields = {n: c for n, c in columns.items() if not n.startswith(META_PREFIX)}
        nested = {n: c for n, c in columns.items() if n.startswith(META_PREFIX)}
        if (group := options.group_column) and META_PREFIX + group in nested:
            fields[group] = _merged(group, nested.pop(META_PREFIX + group), fields.get(group))
        roles = find_roles(
            Sheet.of("", fields, numbers), replace(options, meta_columns=None), "path"
        )
        for name in sorted(set(roles.meta) - {"size", "generation"}):
            nested[META_PREFIX + name] = _merged(name, fields[name], nested.get(META_PREFIX + name))
        chosen = set(nested)
        if options.meta_columns is not None:
            chosen = {META_PREFIX + name for name in options.meta_columns}
            if unknown := sorted(chosen - {*nested, META_PREFIX + "none"}):
                name = unknown[0].removeprefix(META_PREFIX)
                raise UsageError(f"meta_columns: no row has {name!r}. Check its spelling.")
        meta = tuple(sorted(chosen.intersection(nested)))
        return Sheet.of("", fields | nested, numbers), replace(roles, meta=meta)


def rows_table(rows: Sequence[Any], options: PackOptions) -> pa.Table:
    """Return a batch of dicts, NamedTuples, dataclasses or beam.Rows as a table.

    Values stay JSON text, because a column's type can be told only from all the batches.
    """
    table = files.json_table([_flattened(row, options.path_column or "path") for row in rows])
    return table if rows else pa.table({"path": pa.array([], TEXT)})


def _fields(row: Any) -> dict[str, Any] | None:
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    if hasattr(row, "_asdict"):
        return dict(row._asdict())
    return asdict(row) if is_dataclass(row) and not isinstance(row, type) else None


def _flattened(row: Any, path_field: str) -> dict[str, Any]:
    if (fields := _fields(row)) is None:
        raise UsageError(
            f"A row must be a dict, a NamedTuple or a beam.Row, not {row!r:.100}. "
            'Map it to one such as {"path": "cat/1.jpg", "label": "cat"}.'
        )
    if isinstance(path := fields.pop(path_field, None), str | bytes | os.PathLike):
        try:
            path = os.fsencode(path).decode()
        except UnicodeDecodeError:
            path = _escaped(path)
    if not isinstance(path, str | int) or not str(path).strip():
        raise UsageError(
            f"A row has no {path_field!r}: {row!r:.200}. Give every row the path of its image, "
            "or name the field that holds it with path_column."
        )
    if (nested := _fields(fields.get("meta"))) is not None:
        # The prefix keeps these meta even when they are called `label` or `size`.
        del fields["meta"]
        fields |= {META_PREFIX + name: value for name, value in nested.items()}
    if "path" in fields:
        fields[META_PREFIX + "path"] = fields["path"]
    return fields | {"path": path}


def _merged(name: str, one: Column, other: Column | None) -> Column:
    if other and pc.any(pc.not_equal(one.values, other.values)).as_py():
        raise UsageError(f"A row has {name!r} both as a field and in its meta. Rename one.")
    return Column(pc.coalesce(one.values, other.values), "json") if other else one


def _escaped(path: Any) -> str:
    return escape_name(os.fsencode(path))


def _root(start: Sheet, column: str, options: PackOptions, home: str | None) -> str:
    """By default the bucket for gs:// URLs, since no later list can then fall outside the root."""
    first = "".join(start.text(column).drop_null()[:1].to_pylist())
    bucket = first.split("/")[2] if is_remote(first) else ""
    if not (root := options.image_root or (bucket and f"gs://{bucket}") or home):
        raise UsageError("The lists share no folder. Say where the images are with --image-root.")
    if not (is_remote(root) or os.path.isdir(root) or inside_archive(root, options.access)):
        raise UsageError(f"The image root {root} is not a folder. Check --image-root.")
    return root


def _with_split_column(sheet: Sheet) -> Sheet:
    """Line up Vertex AI's `[split,]uri,label` rows, of which only some may have the split."""
    arrays = [column.values for column in sheet.columns.values()]
    if sheet.header or len(arrays) < 2:
        return sheet
    short, long = (flags(matches(array, r"\s*gs://.*")) for array in arrays[:2])
    if not (short.any() and (long & ~short).any()):
        return sheet
    moved = zip([NO_TEXT, *arrays], [*arrays, NO_TEXT], strict=True)
    columns = {unnamed(n): Column(pc.if_else(short, *pair), "text") for n, pair in enumerate(moved)}
    return replace(sheet, columns=columns)


def _is_report(start: Sheet, options: PackOptions, home: str | None) -> bool:
    """Tell an inventory report from a shop's list, whose bucket and size are those of a product."""
    bucket, name, size = (lookup(start, title) for title in ("bucket", "name", "size"))
    if not (bucket and name and size) or options.path_column not in (None, "name"):
        return False
    if options.image_root:
        return is_remote(options.image_root)
    if _SURE_FIELDS.intersection(map(squeezed, start.columns)):
        return True
    here = any(os.path.exists(f"{home}/{path}") for path in start.sample(name))
    others = [title for title in start.columns if title != name and holds_paths(start, title)]
    is_file = any("." in path or "/" in path for path in start.sample(name))
    return is_file and not here and not others and len(set(start.sample(bucket))) == 1


def _with_urls(sheet: Sheet) -> Sheet:
    """Return the live objects of a report, with whole URLs in the column `name`."""
    if deleted := lookup(sheet, "timeDeleted"):
        sheet = sheet.keep(flags(sheet.text(deleted).is_null()))
    bucket, name = str(lookup(sheet, "bucket")), str(lookup(sheet, "name"))
    urls = joined("gs://", sheet.text(bucket), "/", sheet.columns[name].as_text(name))
    others = {title: column for title, column in sheet.columns.items() if title != name}
    return replace(sheet, columns={"name": Column(urls, "text"), **others})


def _stated_listing(sheet: Sheet, names: Any) -> pa.Table:
    """Return the listing that the `size` and `generation` columns give for these names."""
    # As `escape_name` does: only a backslash that would read as an escape changes.
    if pc.any(pc.match_substring(names, "\\x")).as_py():
        names = pc.replace_substring_regex(names, r"\\(x(?:5c|[89a-f][0-9a-f]))", r"\\x5c\1")
    columns = {"key": names}
    for title, blank in (("size", ""), ("generation", "0")):
        name = lookup(sheet, title)
        values = sheet.text(name).fill_null(blank) if name else pa.repeat(blank, len(sheet))
        if not (good := flags(matches(values, "[0-9]{1,18}|[1-8][0-9]{18}"))).all():
            row = int(good.argmin())
            raise ShardkitError(
                f"The {name} in {sheet.place(row)} is {values[row].as_py()!r}, not a whole number. "
                "It must be the file's own, as its listing gives it."
            )
        columns[title] = values.cast(pa.int64())
    table = pa.table([*columns.values(), pa.nulls(len(sheet), pa.string())], schema=listing.SCHEMA)
    return table.filter(refuse_conflicts(sheet, columns))
