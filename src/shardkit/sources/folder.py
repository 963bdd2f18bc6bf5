"""A folder, a bucket prefix or a glob as the source.

A glob is its fixed folder with a filter on the listing. It may use `*`, `?`, `[abc]`, `{jpg,png}`
and `**`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.reading.manifests import check_not_lost
from shardkit.sources.base import LIST_OPTIONS, SPLIT_FOLDERS, TRAINING, Inventory, refuse_options
from shardkit.sources.columns import with_column
from shardkit.sources.folder_layout import OTHER_CASE, Answers, inventory_of
from shardkit.sources.folder_pieces import FolderReader, outline_of
from shardkit.storage import (
    WORK,
    Access,
    Store,
    escape_name,
    listing,
    open_file,
    open_store,
    relative_to,
    unescape_name,
)
from shardkit.storage.threads import bundles

_ROWS_PER_TABLE = 250_000

_EITHER = r"\{[^/{}]*,[^/{}]*\}"
_MAGIC = re.compile(r"[*?]|\[[^/]+\]|" + _EITHER)
_TOKEN = re.compile(rf"(?<![^/])\*\*(?:/|$)|\*+|\?|\[[!^]?\]?[^\]/]*\]|{_EITHER}|.", re.DOTALL)


def recognise(
    sources: Sequence[str], options: PackOptions, given: PackOptions
) -> FolderSource | None:
    """Take one folder that holds anything, whatever its name looks like."""
    if len(sources) > 1 or not (
        children := open_store(sources[0], options.access).children("", 16)
    ):
        return None
    if WORK + "/" in children:
        check_not_lost(open_store(sources[0], options.access))
        raise ShardkitError(f"{sources[0]} is an unfinished dataset. Finish packing it first.")
    refuse_options(given, (*LIST_OPTIONS, "meta_columns"), "folder")
    return FolderSource(sources[0], options)


def recognise_glob(
    sources: Sequence[str], options: PackOptions, given: PackOptions
) -> FolderSource | None:
    """Take one pattern, unless a file or folder has that very name."""
    first, access = sources[0], options.access
    if len(sources) > 1 or not is_glob(first) or is_file(first, access) or os.path.isdir(first):
        return None
    folder, pattern = _fixed_part(first, access)
    refuse_options(given, (*LIST_OPTIONS, "meta_columns"), "glob")
    return FolderSource(folder, options, pattern)


@dataclass(frozen=True)
class FolderSource:
    location: str
    options: PackOptions
    pattern: str | None = None  # relative to the location
    large = False  # only its listing can tell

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
        return pa.concat_tables([listing.SCHEMA.empty_table(), *self.scan(part)])

    def scan(self, part: Any) -> Iterator[pa.Table]:
        for batches in bundles(self._store.scan(part), len, _ROWS_PER_TABLE, _ROWS_PER_TABLE):
            yield self._matching(pa.Table.from_batches(batches, listing.SCHEMA).combine_chunks())

    def _matching(self, table: pa.Table) -> pa.Table:
        if not self.pattern:
            return table
        below = pc.utf8_slice_codeunits(table["name"], len(self._escaped) + bool(self._escaped))
        regex, problem = glob_regex(escape_name(os.fsencode(self.pattern))), table["problem"]
        exact = pc.match_substring_regex(below, regex)
        almost = pc.and_not(pc.match_substring_regex(below, regex, ignore_case=True), exact)
        keep = pc.or_(exact, almost)
        if "/" in self.pattern:  # an unreadable folder or a dead link may hide matches
            unread = pc.equal(problem, listing.UNREADABLE_FOLDER)
            dangling = pc.equal(problem, listing.DANGLING_LINK)
            folder_like = pc.and_not(dangling, pc.match_substring_regex(below, r"\.[^/]*$"))
            keep = pc.or_(keep, pc.or_(unread, folder_like).fill_null(False))
        return with_column(table, "problem", pc.if_else(almost, OTHER_CASE, problem)).filter(keep)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        return self._checked(inventory_of(listings, self.options, self._escaped))

    def outline(self, listing: pa.Table) -> pa.Table:
        return outline_of(listing, self.options, self._escaped)

    def reader(self, outline: pa.Table, known_meta: Mapping[str, str]) -> FolderReader:
        answers: Answers = {}
        found = self._checked(inventory_of(outline, self.options, self._escaped, answers))
        return FolderReader(self.options, self._escaped, answers, replace(found, table=None))

    def _checked(self, found: Inventory) -> Inventory:
        if self.options.split_map and "--split-map" not in found.roles.get("split", ""):
            raise UsageError(f"--split-map names no folder in {self.location}. Correct it.")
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


def matching_files(location: str, access: Access, what: str) -> list[str]:
    """Return the file at `location`, or else the files that it matches as a glob."""
    if is_file(location, access):
        return [location]
    if not is_glob(location):
        raise ShardkitError(f"The {what} {location} does not exist.")
    folder, pattern = _fixed_part(location, access)
    store = open_store(folder, access)
    if "/" in pattern:
        batches = (batch for part in store.scan_parts("", 1) for batch in store.scan(part))
        names = (os.fsdecode(unescape_name(n)) for b in batches for n in b["name"].to_pylist())
    else:
        names = (name for name in store.children())
    matches = re.compile(glob_regex(pattern)).match
    found = sorted(store.locate(n) for n in names if matches(n) and "/." not in "/" + n)
    if not found:
        raise ShardkitError(f"No file matches {location}.")
    return found


def is_file(location: str, access: Access) -> bool:
    store, name = open_file(location, access)
    return bool(name) and store.stat(name) is not None


def is_glob(text: str) -> bool:
    return _MAGIC.search(text) is not None


def _fixed_part(location: str, access: Access) -> tuple[str, str]:
    """Divide a glob into the folder to list and the pattern below it."""
    parts = location.split("/")
    first = next(number for number, part in enumerate(parts) if is_glob(part))
    folder, pattern = "/".join(parts[:first]) or "/", "/".join(parts[first:])
    # A folder that really has brackets in its name is not a pattern.
    while "/" in pattern and is_glob(pattern.partition("/")[2]):
        head, _, rest = pattern.partition("/")
        if not open_store(f"{folder}/{head}", access).children("", 1):
            break
        folder, pattern = f"{folder}/{head}", rest
    if not open_store(folder, access).children("", 1):
        raise ShardkitError(nothing_at(folder, access))
    return folder, pattern


def nothing_at(location: str, access: Access) -> str:
    """Say why a location that should be a folder of images is not."""
    if is_file(location, access):
        return f"{location} is a file, not a folder."
    if os.path.isdir(location):
        return f"The source {location} is empty."
    return f"The source {location} does not exist."


def glob_regex(pattern: str) -> str:
    """Return an expression, for Python and for Arrow, that matches whole names."""
    expression = f"(?s)^{_translated(pattern)}$"
    try:
        re.compile(expression)
    except re.error as error:
        raise UsageError(f"{pattern} is not a valid glob: {error.msg}.") from None
    return expression


def _translated(pattern: str) -> str:
    return _TOKEN.sub(lambda match: _translate(match[0]), pattern)


def _translate(token: str) -> str:
    fixed = {"**/": "(?:.*/)?", "**": ".*", "?": "[^/]"}
    if token in fixed:
        return fixed[token]
    if token[0] == "*":
        return "[^/]*"
    if token[0] == "{" and len(token) > 1:
        return f"(?:{'|'.join(map(_translated, token[1:-1].split(',')))})"
    if len(token) > 2 and token not in ("[!]", "[^]"):
        negated = token[1] in "!^"
        members = re.sub(r"(?<=.)\\-(?=.)", "-", re.escape(token[1 + negated : -1]))
        return f"[^/{members}]" if negated else f"[{members}]"
    return re.escape(token)
