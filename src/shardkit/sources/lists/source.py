"""The three sources that have rows: list files, a table in memory, and a Beam pipeline's rows."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, is_dataclass, replace
from itertools import chain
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
from shardkit.sources.lists.assembly import assemble, refuse_conflicts
from shardkit.sources.lists.cells import NO_TEXT, TEXT, Column, joined, matches, positions
from shardkit.sources.lists.roles import Roles, find_path, find_roles, holds_paths, lookup, squeezed
from shardkit.sources.lists.sheet import SAMPLE_ROWS, Lacking, Sheet, unnamed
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


class ListSource:
    """Several files are one list. Only the first is read until the listing begins."""

    kind = "list"
    members: pa.Table | None = None  # set where the images are in containers: their listing

    def __init__(self, locations: Sequence[str], options: PackOptions) -> None:
        self.files, self.options = sorted(set(locations)), options
        self._folders = [file.rpartition("/")[0] or "/" for file in self.files]
        shared = "/".join(os.path.commonprefix([f.split("/") for f in self._folders])) or "/"  # noqa: RUF071
        home = None if any(map(is_remote, self._folders)) and not is_remote(shared) else shared
        self._named = {_escaped((home and relative_to(f, home)) or f): f for f in self.files}

        alone = len(self.files) == 1  # otherwise, a column may first appear in a later file
        start = next(filter(len, (self._file(n, alone) for n in range(len(self.files)))), None)
        if start is None:
            raise ShardkitError(f"There are no rows in {some(self._named, 2)}, so nothing to pack.")
        self.first_file, self.first_rows = self.files[start.rows["file"][0]], len(start)
        self._is_report = _is_report(start, options, home)
        start = self._aligned(start)
        path = "name" if self._is_report else find_path(start, options)
        self._is_hugging_face = path == "file_name" and all(
            posixpath.basename(file).lower().startswith("metadata.") for file in self.files
        )
        self.root = _root(start, path, options, home)
        # Bad flags and paths are refused here, before any machine is started.
        roles = self._roles(start) if alone or self._is_report else None
        self.is_plain_report = self._is_report and roles == Roles("name")
        if not self._is_report and start.sample(path):
            self._resolve(start.keep(np.arange(len(start)) < SAMPLE_ROWS), path)
        self._sheet = start if alone else None  # these two save reading the files again
        self._rows: tuple[paths.Paths, Roles] | None = None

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
        return paths.listing_parts(self._rows[0], count)

    def list_part(self, part: Any) -> pa.Table:
        return paths.scan(open_store(self.root, self.options.access), part)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        if self._is_report:
            return self._report_inventory(self._read(), known_meta)
        rows, self._rows = self._rows or self._prepare(self._read()), None
        found = pa.concat_tables([listing.SCHEMA.empty_table(), *listings])
        return self._assemble(*rows, found if self.members is None else self.members, known_meta)

    def file_inventory(
        self,
        position: int,
        known_meta: Mapping[str, str],
        find: Callable[[Any], pa.Table],
        lacking: Lacking,
    ) -> Inventory | None:
        """Take one of the files by itself, unless it is empty. `find` lists the names in it.

        What it lacks, and other files may have, is added to `lacking`.
        """
        if not len(sheet := self._aligned(replace(self._file(position), lacking=lacking))):
            return None
        named, roles = self._prepare(sheet)
        found = _objects(sheet, self.root)[0] if self._is_report else find(named.names)
        return self._assemble(named, roles, found, known_meta)

    def report_listing(self, position: int) -> tuple[pa.Table, int]:
        """Return the listing in one file of a report, and how many objects are outside the root."""
        if not len(sheet := self._aligned(self._file(position))):
            return listing.SCHEMA.empty_table(), 0
        if self._roles(sheet) != Roles("name"):
            raise UsageError(
                f"{self.files[position]} has labels or splits, and {self.first_file} has none. "
                "Give all files of the report the same columns."
            )
        return _objects(sheet, self.root)

    def _report_inventory(self, sheet: Sheet, known_meta: Mapping[str, str]) -> Inventory:
        """Treat a report as a folder, unless labels or other columns were joined to it."""
        found, outside = _objects(sheet, self.root)
        if outside == len(sheet):
            raise UsageError(
                f"No object in {sheet.title} is under {self.root}. Give --image-root a gs:// "
                "prefix in the bucket that the report describes."
            )
        if self._roles(sheet) != Roles("name"):
            return self._assemble(*self._prepare(sheet), found, known_meta)
        inventory = inventory_of(found, self.options)
        inventory.ignored |= {"outside the image root": outside} if outside else {}
        return inventory

    def _file(self, position: int, alone: bool = True) -> Sheet:
        names = list(self._named)
        sheet = files.read_all({names[position]: self.files[position]}, self.options, alone=alone)
        sheet.rows["file"] = position
        return replace(sheet, files=names)

    def _read(self) -> Sheet:
        sheet, self._sheet = self._sheet, None
        return sheet or self._aligned(files.read_all(self._named, self.options))

    def _aligned(self, sheet: Sheet) -> Sheet:
        return _with_urls(sheet) if self._is_report and len(sheet) else _with_split_column(sheet)

    def _roles(self, sheet: Sheet) -> Roles:
        roles = find_roles(sheet, self.options, "name" if self._is_report else None)
        if not self._is_report or self.options.meta_columns is not None:
            return roles
        is_list = replace(roles, meta=()) != Roles("name")
        joined_on = (name for name in roles.meta if squeezed(name) not in _REPORT_FIELDS)
        return replace(roles, meta=tuple(joined_on) if is_list else ())

    def _resolve(self, sheet: Sheet, column: str) -> paths.Paths:
        starts = []
        if self._is_hugging_face or not self.options.image_root:
            starts = [_escaped(relative_to(folder, self.root) or "") for folder in self._folders]
        return paths.resolve(sheet, column, self.root, self.options, starts)

    def _prepare(self, sheet: Sheet) -> tuple[paths.Paths, Roles]:
        roles = self._roles(sheet)
        return self._resolve(sheet, roles.path), roles

    def _assemble(self, named: paths.Paths, roles: Roles, found: Any, meta: Any) -> Inventory:
        homes = [posixpath.basename(folder) for folder in self._folders]
        return assemble(named, roles, found, meta, homes, self._is_hugging_face)


class _Rows:
    """Rows that are in no file. Their folders are listed when the inventory is taken."""

    kind = "rows"
    members: pa.Table | None = None  # as for a list

    def signature(self) -> str:
        """Return nothing. Such rows are compared when they have been planned."""
        return ""

    def parts(self, count: int) -> list[Any]:
        return []

    def list_part(self, part: Any) -> pa.Table:
        return listing.SCHEMA.empty_table()

    def _listing(self, named: paths.Paths) -> pa.Table:
        if self.members is not None:
            return self.members
        groups = paths.listing_parts(named, 16 if is_remote(named.root) else 1)
        return paths.scan(open_store(named.root, named.options.access), chain(*groups))


class TableSource(_Rows):
    """A table in memory is read like a Parquet list in the working directory."""

    def __init__(self, table: pa.Table, options: PackOptions, title: str = "the table") -> None:
        check_count(len(table))
        self.options, self._sheet = options, files.from_arrow(title, table)
        if not len(self._sheet):
            raise ShardkitError("The table has no rows, so there is nothing to pack.")
        self._roles = find_roles(self._sheet, options)
        self.root = _root(self._sheet, self._roles.path, options, os.getcwd())

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        named = paths.resolve(self._sheet, self._roles.path, self.root, self.options)
        return assemble(named, self._roles, self._listing(named), known_meta)


class RowsSource(_Rows):
    """Takes the tables of `rows_table` in place of listings, in any order and grouping."""

    def __init__(self, options: PackOptions) -> None:
        if not options.image_root:
            raise UsageError("Give image_root: the folder or gs:// prefix that holds the images.")
        self.options, self.root = options, options.image_root

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        batches = [rows_table([], self.options)]
        for batch in listings:
            batches.append(batch)
            check_count(sum(map(len, batches)))
        if not len(table := pa.concat_tables(batches, promote_options="default")):
            raise ShardkitError("The pipeline gave no rows, so there is nothing to pack.")
        names = sorted(table.column_names)
        table = table.sort_by([(name, "ascending") for name in ["path", *names]])
        sheet, roles = self._with_roles({name: Column(table[name], "json") for name in names})
        named = paths.resolve(sheet, "path", self.root, self.options)
        stated = "size" in names and not table["size"].null_count
        found = _stated_listing(sheet, named.names) if stated else self._listing(named)
        return assemble(named, roles, found, known_meta)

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


def fields_of(row: Any) -> dict[str, Any] | None:
    if isinstance(row, Mapping):
        return {str(name): value for name, value in row.items()}
    if hasattr(row, "_asdict"):
        return dict(row._asdict())
    return asdict(row) if is_dataclass(row) and not isinstance(row, type) else None


def _flattened(row: Any, path_field: str) -> dict[str, Any]:
    if (fields := fields_of(row)) is None:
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
    if (nested := fields_of(fields.get("meta"))) is not None:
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
    first = "".join(start.sample(column)[:1] or start.text(column).drop_null()[:1].to_pylist())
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


def _objects(report: Sheet, root: str) -> tuple[pa.Table, int]:
    """Return the listing of a report's objects under the root, and how many others it has."""
    urls = report.columns["name"].values
    inside = flags(pc.starts_with(urls, root + "/"))
    objects = report.keep(inside & ~flags(pc.ends_with(urls, "/")))  # folder placeholders
    names = pc.utf8_slice_codeunits(objects.columns["name"].values, len(root) + 1)
    return _stated_listing(objects, names), int((~inside).sum())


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
    refuse_conflicts(sheet, columns, first := positions(names, names))
    return table.filter(first == np.arange(len(first)))
