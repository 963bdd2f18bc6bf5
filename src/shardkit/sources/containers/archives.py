"""Archives as the source, and as the image root of a list.

An archive is read as the folder that unpacking it would give, and several as if all were unpacked
into one folder. `photos.zip/train` is a folder inside.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources import columns
from shardkit.sources.base import SPLIT_FOLDERS, Inventory, refuse_options
from shardkit.sources.containers import names, webdataset
from shardkit.sources.containers.listing import Containers
from shardkit.sources.containers.members import (
    Reading,
    as_folder,
    replaced,
    rivals,
    rows_of,
    with_places,
)
from shardkit.sources.folder import FolderSource
from shardkit.storage import escape_name, relative_to
from shardkit.text import some

_TEXT = pa.large_string()


@dataclass(frozen=True)
class Archives:
    """Archives, or the same folder in each of them, as one tree of files."""

    containers: Containers
    path: str  # of that folder
    options: PackOptions

    @classmethod
    def at(cls, places: Sequence[names.Inside], options: PackOptions) -> Archives:
        if len(paths := sorted({place.path for place in places})) > 1:
            raise UsageError(
                f"The sources name different folders in their archives: {some(map(repr, paths))}. "
                "Pack one, and add the others with --append."
            )
        containers = Containers.at([place.archive for place in places], Reading.of(options))
        return cls(containers, escape_name(os.fsencode(paths[0])), options)

    def tree(self, listings: Iterable[pa.Table]) -> tuple[pa.Table, int]:
        """Return the members by their names in the tree, and how many repeats were dropped."""
        members = self.containers.joined(listings)
        if self.path:
            below = members.filter(pc.starts_with(members["name"], self.path + "/"))
            if not len(below):
                raise self._no_such_folder(members["name"])
            members = replaced(below, "name", _without(below["name"], self.path))
        if self.options.archive_folders:
            folders = pa.array(map(names.without_ending, self.containers.names()), _TEXT)
            members = replaced(members, "name", _under(folders.take(members["file"]), members))
        unique = self._without_repeats(members)
        return unique, len(members) - len(unique)

    def _without_repeats(self, members: pa.Table) -> pa.Table:
        """Keep one of the members that share a name. Raise if it matters which."""
        hashes = np.sort(columns.hashes(members["name"], 0))  # far less memory than a hash table
        if (hashes[1:] != hashes[:-1]).all():
            return members
        first = pc.index_in(members["name"], members["name"]).to_numpy()
        is_first = first == np.arange(len(first))
        matters = names.is_image(members["name"], self.options)
        matters |= webdataset.are_side_files(members, matters)
        if pair := rivals(members, np.where(matters, first, np.arange(len(first)))):
            name = members["name"][pair[0]].as_py()
            one, other = (self.containers.files[members["file"][row].as_py()] for row in pair)
            if one == other:
                raise ShardkitError(
                    f"{one} holds two different files named {name}, and only one can have that "
                    "key. Unpack it, which keeps the later one, and give the folder."
                )
            raise UsageError(
                f"{one} and {other} hold different files named {name}. To keep both, give "
                "--archive-folders, which takes each archive as a folder of its name. That makes "
                "it a class, unless there are .cls files or you give --labels."
            )
        return members.filter(is_first)

    def _no_such_folder(self, files: Any) -> ShardkitError:
        folders = pc.list_element(pc.split_pattern(files, "/", max_splits=1), 0).unique()
        return ShardkitError(
            f"There is no folder {self.path} in {some(self.containers.files, 2)}. At the top lie "
            f"{some(sorted(folders[:1000].to_pylist()), 8) or 'no files'}."
        )


class ArchiveSource:
    kind = "archive"

    def __init__(self, sources: Sequence[str], archives: Archives, given: PackOptions) -> None:
        self._archives, self._given = archives, given
        self.options = options = archives.options
        refuse_options(self._given, ("path_column", "columns", "loose_paths"), "whole archive")
        self.containers = containers = archives.containers
        self._alone = len(sources) == 1 and relative_to(sources[0], containers.files[0]) is not None
        self.root = options.image_root or (sources[0] if self._alone else containers.folder)
        self.signature = containers.signature
        self.parts, self.list_part = containers.parts, containers.list_part

        # Where the files would lie if they were unpacked, which is what a folder's rules go by.
        as_one = self._alone and not options.archive_folders
        self._folder = names.as_unpacked(sources[0] if as_one else containers.folder)
        self._image_root = names.as_unpacked(options.image_root or self._folder)
        if (above := relative_to(self._folder, self._image_root)) is None:
            raise UsageError(f"{sources[0]} lies outside --image-root {self.root}.")
        self._above = escape_name(os.fsencode(above))

    def by_key(self) -> pa.Table:
        """List the members in this process, with their keys as names."""
        return self._keyed(self._archives.tree([self.containers.listing()])[0])[0]

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        members, repeats = self._archives.tree(listings)
        members, wrapper = self._keyed(members)
        options, files = self.options, self.containers.names()
        samples = webdataset.Samples.among(members, options, known_meta)
        if samples:
            members = samples.members
        else:
            refuse_options(self._given, webdataset.OPTIONS, "plain archive")
        if samples and samples.have_labels:
            options = replace(options, labels="none", label_pattern=None)
        folder = FolderSource(self._folder, replace(options, image_root=self._image_root))
        found = folder.inventory([as_folder(members)], known_meta)
        rows = rows_of(found.table)
        if len(rows):
            self._name_splits(found, members["file"], rows)
            if samples:
                samples.describe(found, rows, files, known_meta)
        found.table = with_places(found.table, members, rows)

        found.from_folders = not (samples and samples.have_labels)
        found.ignored |= samples.passed_over if samples else {}
        found.ignored |= {"repeated": repeats} if repeats else {}
        if wrapper:
            found.roles["path"] = f"the names under {wrapper}/, which wraps all the images"
        if len(files) > 1 and not (samples or "label" in found.roles or options.labels):
            found.warnings.append(
                "The images have no labels. If each archive is a class, give --archive-folders."
            )
        if options.dry_run:
            self.containers.add_forecast(found)
        return found

    def _keyed(self, members: pa.Table) -> tuple[pa.Table, str]:
        """Return the members with their keys as names, and the folder that wrapped them."""
        wrapper, options = "", self.options
        exact = self._archives.path or options.archive_folders or options.labels in ("top", "path")
        if self._alone and not exact and (wrapper := _wrapper(members["name"], options)):
            inside = pc.starts_with(members["name"], wrapper + "/")
            keys = pc.if_else(inside, _without(members["name"], wrapper), members["name"])
            members = replaced(members, "name", keys)
        if self._above:
            members = replaced(members, "name", _under(pa.scalar(self._above, _TEXT), members))
        return members, wrapper

    def _name_splits(self, found: Inventory, file: Any, rows: Any) -> None:
        """Where no folder names a split, archives such as `val-0007.tar` in a glob do."""
        containers, options = self.containers, self.options
        are_classes = options.archive_folders and "label" in found.roles
        if self._alone or are_classes or "split" in found.roles or options.split_name:
            return
        if splits := names.splits_named(containers.names(), ""):
            split = pa.array(splits).dictionary_encode().take(file.take(rows))
            found.table = columns.with_column(found.table, "split", split)
            found.roles["split"] = "the names of the archives"
            # The rules for folders have just warned that these names were not read as splits.
            found.warnings[:] = [text for text in found.warnings if "--split-map" not in text]


class ImagesInArchives:
    """A list, a table or a pipeline's rows, with an image root that is in archives."""

    def __init__(self, source: Any, archives: Archives) -> None:
        """`source` finds its files in the listing that it is given as `members`."""
        self._source, self._archives = source, archives
        self.kind, self.root = source.kind, source.root
        self.containers, self.list_part = archives.containers, archives.containers.list_part
        self.fit_to = getattr(source, "fit_to", None)

    def signature(self) -> str:
        return f"{self._source.signature()} {self.containers.signature()}"

    def parts(self, count: int) -> list[Any]:
        # Rows have no list stage: they take the place of its tables.
        return [] if self.kind == "rows" else self.containers.parts(count)

    def inventory(self, listings: Iterable[pa.Table], known_meta: Mapping[str, str]) -> Inventory:
        containers, of_rows = self.containers, self.kind == "rows"
        members = self._archives.tree([containers.listing()] if of_rows else listings)[0]
        self._source.members = as_folder(members)
        try:
            found: Inventory = self._source.inventory(listings if of_rows else [], known_meta)
        finally:
            self._source.members = None
        found.table = with_places(
            found.table, members, pc.index_in(found.table["key"], members["name"])
        )
        if self._archives.options.dry_run:
            containers.add_forecast(found)
        return found


def _wrapper(files: Any, options: PackOptions) -> str:
    """Return `photos` for photos/cat/1.jpg and photos/dog/2.jpg, but no class and no split."""
    images = files if (are := names.is_image(files, options)).all() else files.filter(are)
    if not len(images):
        return ""
    shared = names.shared_steps(pc.min_max(images).as_py().values())
    depths = pc.count_substring(images, "/").to_numpy() if shared else [0]
    steps: list[str] = []
    for step in shared[: max(int(np.median(depths)) - 1, 0)]:
        if step.lower() in {*SPLIT_FOLDERS, *(options.split_map or ())}:
            break
        steps.append(step)
    return "/".join(steps)


def _without(files: Any, folder: str) -> Any:
    return pc.utf8_slice_codeunits(files, len(folder) + 1)


def _under(folders: Any, members: pa.Table) -> Any:
    return pc.binary_join_element_wise(folders, members["name"], pa.scalar("/", _TEXT))
