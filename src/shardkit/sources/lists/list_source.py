"""A source whose images are named by list files."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

import pyarrow as pa
import xxhash

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources.base import Inventory
from shardkit.sources.lists import reports, scanning
from shardkit.sources.lists.assembly import Rows, assemble, prepare
from shardkit.sources.lists.files import contents, read_all, read_start
from shardkit.sources.lists.formats import format_of
from shardkit.sources.lists.roles import Roles, align_vertex, find_path, find_roles
from shardkit.sources.lists.sheet import Sheet
from shardkit.sources.tree import inventory_of
from shardkit.storage import Store, is_remote, listing, open_store, relative_to
from shardkit.storage.names import escape_name


class ListSource:
    """Reads only the first rows until the listing begins. Several files are one list."""

    kind = "list"

    def __init__(self, files: Sequence[str], options: PackOptions) -> None:
        self.files = sorted(set(files))
        self.options = options
        self._folders = [file.rpartition("/")[0] or "/" for file in self.files]
        home = _common_folder(self._folders)
        self._named = {_text((home and relative_to(f, home)) or f): f for f in self.files}
        self._rows: Rows | None = None

        start = self._first_rows()
        self._is_report = reports.is_report(start) and options.path_column in (None, "name")
        start = self._normalised(start)
        path = reports.URL if self._is_report else find_path(start, options)
        self._is_hugging_face = path == "file_name" and all(
            posixpath.basename(file).lower().startswith("metadata.") for file in self.files
        )
        self.root = options.image_root or _default_root(start, path, home)
        if not is_remote(self.root) and not os.path.isdir(self.root):
            raise UsageError(f"The image root {self.root} is not a folder. Check --image-root.")
        # Other columns may first appear in a later file, or on a later line of JSON.
        if len(self.files) == 1 and format_of(self.files[0]) != "json":
            self._roles(start)
        if not self._is_report and start.text(path).null_count < len(start):
            self._prepare(start, Roles(path))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_rows": None}

    def signature(self) -> str:
        digest = xxhash.xxh3_128()
        with closing(contents(self._named, self.options)) as loaded:
            for content in loaded:
                folder = posixpath.dirname(content.name)
                digest.update(f"{folder}\0{len(content.data)}\0".encode())
                digest.update(content.data)
        return digest.hexdigest()

    def parts(self, count: int) -> list[Any]:
        if self._is_report:
            return []
        sheet = self._read()
        self._rows = self._prepare(sheet, self._roles(sheet))  # saves `inventory` a second read
        return scanning.divide(self._store(), scanning.folders_of(self._rows.paths.names), count)

    def list_part(self, part: Any) -> pa.Table:
        return scanning.scan(self._store(), part)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        if self._is_report:
            return self._report_inventory(known_meta)
        files = pa.concat_tables([listing.SCHEMA.empty_table(), *listings])
        rows, self._rows = self._rows, None
        if rows is None:
            sheet = self._read()
            rows = self._prepare(sheet, self._roles(sheet))
        split_folders = self._folders if self._is_hugging_face else ()
        return assemble(rows, files, self.options, known_meta, split_folders)

    def _report_inventory(self, known_meta: Mapping[str, str]) -> Inventory:
        """Treat a report as a folder, unless labels or other columns were joined to it."""
        sheet = self._read()
        roles = self._roles(sheet)
        files, elsewhere = reports.objects_under(sheet, self.root)
        if roles.label or roles.split or roles.group or roles.meta:
            return assemble(self._prepare(sheet, roles), files, self.options, known_meta)
        inventory = inventory_of(files, self.options)
        if elsewhere:
            inventory.ignored["outside the image root"] = elsewhere
        return inventory

    def _store(self) -> Store:
        return open_store(self.root, self.options.access)

    def _first_rows(self) -> Sheet:
        for position, (name, location) in enumerate(self._named.items()):
            if len(sheet := read_start(name, location, self.options)):
                return replace(sheet, files=list(self._named), origins=sheet.origins + position)
        # Only a row too long for the part that was read can still turn up.
        if len(sheet := read_all(self._named, self.options)):
            return sheet
        raise ShardkitError(f"There are no rows in {sheet.title}, so there is nothing to pack.")

    def _read(self) -> Sheet:
        return self._normalised(read_all(self._named, self.options))

    def _normalised(self, sheet: Sheet) -> Sheet:
        return reports.with_urls(sheet) if self._is_report else align_vertex(sheet)

    def _roles(self, sheet: Sheet) -> Roles:
        if not self._is_report:
            return find_roles(sheet, self.options)
        roles = find_roles(sheet, self.options, reports.URL)
        if self.options.meta_columns is None and not (roles.label or roles.split or roles.group):
            return replace(roles, meta=())
        hidden = reports.own_columns(sheet) if self.options.meta_columns is None else set()
        return replace(roles, meta=tuple(name for name in roles.meta if name not in hidden))

    def _prepare(self, sheet: Sheet, roles: Roles) -> Rows:
        folders = []
        if self._is_hugging_face or not self.options.image_root:
            folders = [_text(relative_to(folder, self.root) or "") for folder in self._folders]
        return prepare(sheet, roles, self.root, self.options, folders)


def _text(path: str) -> str:
    return escape_name(os.fsencode(path))


def _common_folder(folders: list[str]) -> str | None:
    steps = zip(*(folder.split("/") for folder in folders), strict=False)
    common = "/".join(step[0] for step in takewhile(lambda step: len(set(step)) == 1, steps))
    if not any(map(is_remote, folders)):
        return common or "/"
    return common if is_remote(common) else None


def _default_root(start: Sheet, column: str, home: str | None) -> str:
    """Return the bucket for gs:// URLs, since no later list can then fall outside the root."""
    for path in start.text(column).drop_null()[:1].to_pylist():
        if is_remote(path) and (bucket := path.split("/")[2]):
            return f"gs://{bucket}"
    if home is None:
        raise UsageError("The lists share no folder. Say where the images are with --image-root.")
    return home
