"""A folder, a bucket prefix or a glob as the source."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import UsageError
from shardkit.options import PackOptions
from shardkit.sources.base import Inventory
from shardkit.sources.columns import with_column
from shardkit.sources.folders import SPLIT_FOLDERS, TRAINING
from shardkit.sources.globs import glob_regex
from shardkit.sources.tree import OTHER_CASE, inventory_of
from shardkit.storage import Store, listing, open_store, relative_to
from shardkit.storage.names import escape_name


@dataclass(frozen=True)
class FolderSource:
    location: str
    options: PackOptions
    pattern: str | None = None  # relative to the location

    def __post_init__(self) -> None:
        if relative_to(self.location, self.root) is None:
            raise UsageError(f"{self.location} lies outside --image-root {self.root}.")

    @property
    def kind(self) -> str:
        return "glob" if self.pattern else "folder"

    @property
    def root(self) -> str:
        return self.options.image_root or self.location

    def signature(self) -> str:
        return ""

    def parts(self, count: int) -> list[Any]:
        return self._store.scan_parts(self._folder, count)

    def list_part(self, part: Any) -> pa.Table:
        table = pa.Table.from_batches(self._store.scan(part), listing.SCHEMA)
        if not self.pattern:
            return table
        below = pc.utf8_slice_codeunits(table["name"], len(self._escaped) + bool(self._escaped))
        regex, problem = glob_regex(escape_name(os.fsencode(self.pattern))), table["problem"]
        exact = pc.match_substring_regex(below, regex)
        almost = pc.and_not(pc.match_substring_regex(below, regex, ignore_case=True), exact)
        keep = pc.or_(exact, almost)
        if "/" in self.pattern:  # either may hide files that match
            unread = pc.equal(problem, listing.UNREADABLE_FOLDER)
            dangling = pc.equal(problem, listing.DANGLING_LINK)
            folder_like = pc.and_not(dangling, pc.match_substring_regex(below, r"\.[^/]*$"))
            keep = pc.or_(keep, pc.or_(unread, folder_like).fill_null(False))
        return with_column(table, "problem", pc.if_else(almost, OTHER_CASE, problem)).filter(keep)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        found = inventory_of(listings, self.options, self._escaped)
        own, above = (path.rpartition("/")[2].lower() for path in (self.location, self.root))
        name = own if own in SPLIT_FOLDERS else above
        unsplit = found.table["split"].null_count == len(found.table)
        options = self.options
        if name not in SPLIT_FOLDERS or name in TRAINING or not unsplit or options.split_name:
            return found
        if options.append and not options.split:
            raise UsageError(
                f"The source folder is named {name}, but its images would join the split train. "
                f"Say which you mean: --split-name {name} or --split-name train."
            )
        if options.append:
            found.warnings.append(f"--split divided the folder {name}: see --split-name.")
        elif not options.split:
            found.warnings.append(f"The folder {name} became the split train: see --split-name.")
        return found

    @property
    def _store(self) -> Store:
        return open_store(self.root, self.options.access)

    @property
    def _folder(self) -> str:
        return relative_to(self.location, self.root) or ""

    @property
    def _escaped(self) -> str:
        return escape_name(os.fsencode(self._folder))
