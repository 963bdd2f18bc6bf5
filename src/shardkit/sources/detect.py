"""Which kind of source a SOURCE argument is."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.layout import MANIFEST
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions, flag
from shardkit.sources.base import Source
from shardkit.sources.folder import FolderSource
from shardkit.sources.globs import glob_regex, is_glob, split_glob
from shardkit.sources.lists import is_list_name
from shardkit.storage import Access, open_file, open_store
from shardkit.storage.base import WORK
from shardkit.storage.names import unescape_name

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|7z|rar|tar\.\w+)$", re.IGNORECASE)
_TFRECORD = re.compile(r"\.tfrec(ords?)?\b|-\d{5}-of-\d{5}$", re.IGNORECASE)
_FOR_LISTS = ("path_column", "label_column", "split_column", "group_column", "encoding")


def source_dataset(sources: Sequence[str], access: Access) -> Manifest | None:
    """Return the manifest if the source is a shardkit dataset, and not just has such a file."""
    if len(sources) != 1 or is_list_name(sources[0]):
        return None
    store = open_store(sources[0], access)
    if store.stat(MANIFEST) is None:
        return None
    data = store.read(MANIFEST)
    ours = b'"shardkit"' in data or store.children("keys", 1) == ["00001.parquet"]
    return Manifest.decode(data, store.locate(MANIFEST)) if ours else None


def refuse_misplaced(given: PackOptions, kind: str) -> None:
    """An option that this kind of source would ignore is a mistake."""
    misplaced = {
        "folder": (*_FOR_LISTS, "meta_columns"),
        "glob": (*_FOR_LISTS, "meta_columns"),
        "dataset": (
            *_FOR_LISTS,
            "image_root",
            "extensions",
            *["labels"] * (given.labels != "none"),
        ),
    }
    for option in misplaced.get(kind, ()):
        if getattr(given, option) is not None:
            raise UsageError(f"{flag(option)} does not apply when the source is a {kind}.")


def open_source(sources: Sequence[str], options: PackOptions, dataset: Manifest | None) -> Source:
    """Return the source for canonical locations. With none, the rows come from a Beam pipeline."""
    if not sources:
        from shardkit.sources.lists import RowsSource

        return RowsSource(options)
    if dataset:
        from shardkit.sources.dataset import DatasetSource

        return DatasetSource(sources[0], options, dataset.id, dataset.version)
    first, access = sources[0], options.access
    if len(sources) == 1 and (children := open_store(first, access).children("", 16)):
        if WORK + "/" in children:
            raise ShardkitError(f"{first} is an unfinished dataset. Finish packing it first.")
        return FolderSource(first, options)
    if all(is_list_name(source) for source in sources):
        from shardkit.sources.lists import ListSource

        return ListSource([file for source in sources for file in _files(source, access)], options)
    if len(sources) > 1:
        raise UsageError(
            f"There are {len(sources):,} sources, and only list files can be given together. Put "
            "a glob in quotes, so that the shell does not expand it; add folders with --append."
        )
    if _is_file(first, access) or os.path.isdir(first) or not is_glob(first):
        raise ShardkitError(_not_a_source(first, access))
    folder, pattern = _fixed_part(first, access)
    return FolderSource(folder, options, pattern)


def advice_on(names: Sequence[str]) -> str:
    """Say what to do about files that hold images in a form that is not read."""
    if any(_ARCHIVE.search(name) for name in names):
        return " Archives are not read: unpack them and give the folder."
    if any(_TFRECORD.search(name) for name in names):
        return " TFRecords are read only as a whole shardkit dataset: give the original images."
    return ""


def _is_file(location: str, access: Access) -> bool:
    store, name = open_file(location, access)
    return bool(name) and store.stat(name) is not None


def _not_a_source(location: str, access: Access) -> str:
    if _is_file(location, access):
        usual = " Give a folder of images, a glob, or a CSV, TSV, JSON Lines, Parquet or text list."
        return f"{location} is a file, and no list of images.{advice_on([location]) or usual}"
    if os.path.isdir(location):
        return f"The source {location} is empty."
    return f"The source {location} does not exist."


def _fixed_part(location: str, access: Access) -> tuple[str, str]:
    folder, pattern = split_glob(location)
    # A folder that really has brackets in its name is not a pattern.
    while "/" in pattern and is_glob(pattern.partition("/")[2]):
        head, _, rest = pattern.partition("/")
        if not open_store(f"{folder}/{head}", access).children("", 1):
            break
        folder, pattern = f"{folder}/{head}", rest
    if not open_store(folder, access).children("", 1):
        raise ShardkitError(_not_a_source(folder, access))
    return folder, pattern


def _files(location: str, access: Access) -> list[str]:
    """Return a list file, or those that a glob of them matches."""
    if _is_file(location, access):
        return [location]
    if not is_glob(location):
        raise ShardkitError(f"The list {location} does not exist.")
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
