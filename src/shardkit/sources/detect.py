"""Which kind of source a SOURCE argument is, and what to say if it is none.

Each kind has a function `recognise(sources, options, given)`, which returns its `Source`, or None
to let the next kind try. `options` are those in force, and `given` only those that the user gave.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.layout import MANIFEST
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions, flag
from shardkit.reading.manifests import find_manifest
from shardkit.sources import extensions, folder
from shardkit.sources.base import DATASET_OPTIONS, Source, refuse_options
from shardkit.sources.containers import opening
from shardkit.sources.containers.members import SCHEMA
from shardkit.sources.containers.names import format_of, list_files
from shardkit.sources.containers.spool import Spool
from shardkit.sources.lists import is_list_name
from shardkit.storage import Access, open_store
from shardkit.text import commonest

_UNREAD_ARCHIVE = re.compile(r"\.(7z|rar|zst|lz4|z01|001)$", re.IGNORECASE)


def _recognise_coco(
    sources: Sequence[str], options: PackOptions, given: PackOptions
) -> Source | None:
    if not all(source.lower().endswith((".json", ".json.gz")) for source in sources):
        return None
    from shardkit.sources.annotations import coco

    return coco.recognise(sources, options, given)


def _recognise_lists(sources: Sequence[str], options: PackOptions, _: PackOptions) -> Source | None:
    if not all(map(is_list_name, sources)):
        return None
    from shardkit.sources.lists.source import ListSource  # a folder need not load the readers

    return ListSource(list_files(sources, options.access), options)


# The first to answer wins. A folder may have any name, and a glob may match any files.
_KINDS: tuple[Callable[[Sequence[str], PackOptions, PackOptions], Source | None], ...] = (
    opening.recognise,
    folder.recognise,
    _recognise_coco,
    _recognise_lists,
    folder.recognise_glob,
)


def source_datasets(sources: Sequence[str], access: Access) -> dict[str, Manifest]:
    """Return each source's manifest if all are shardkit datasets, and otherwise nothing.

    This is asked before the other kinds, because a repack inherits options from its source.
    """
    found: dict[str, Manifest] = {}
    for source in sources:
        if is_list_name(source) or not (manifest := _manifest_of(source, access)):
            if found:
                raise UsageError(
                    f"{sources[0]} is a dataset and {source} is not. Only datasets are merged; add "
                    "other images with --append."
                )
            break
        found[source] = manifest
    return found


def _manifest_of(source: str, access: Access) -> Manifest | None:
    """Return None for a folder that just has a file of the manifest's name."""
    store = open_store(source, access)
    if store.stat(MANIFEST) is None:
        return None
    data = store.read(MANIFEST)
    ours = b'"shardkit"' in data or store.children("keys", 1) == ["00001.parquet"]
    return find_manifest(store) if ours else None


def open_source(
    sources: Sequence[str],
    options: PackOptions,
    given: PackOptions,
    table: Any = None,
    spool: Spool | None = None,
) -> Source:
    """Return the source for canonical locations. With none, a table or a pipeline has the rows."""
    for name in DATASET_OPTIONS:
        if getattr(given, name) is not None:
            raise UsageError(f"{flag(name)} needs a dataset as the source. Pack the images first.")
    source = _of_files(sources, options, given) if sources else _of_rows(options, table)
    source = opening.with_image_root(source, options)
    if containers := getattr(source, "containers", None):
        containers.spool = spool
    elif sources:
        refuse_options(given, ("archive_folders", "image_column"), source.kind)
    return source


def _of_rows(options: PackOptions, table: Any) -> Source:
    from shardkit.sources.containers.rows import BytesSource
    from shardkit.sources.lists.source import RowsSource, TableSource

    if table is None:
        return RowsSource(options) if options.image_root else BytesSource(options, None)
    return BytesSource(options, table) if table.schema == SCHEMA else TableSource(table, options)


def _of_files(sources: Sequence[str], options: PackOptions, given: PackOptions) -> Source:
    for recognise in _KINDS:
        if source := recognise(sources, options, given):
            return source
    if len(sources) > 1:
        raise UsageError(
            f"There are {len(sources):,} sources, and only list files can be given together, or "
            "only datasets, archives or files of records. Put a glob in quotes, so that the shell "
            "does not expand it; add folders with --append."
        )
    if folder.is_file(first := sources[0], options.access):
        usual = (
            " Give a folder of images, a glob, a zip or tar, or a CSV, TSV, JSON, Parquet or text "
            "list. For TFRecords of any name, give --image-column."
        )
        advice = _advice_on([os.path.splitext(first)[1].removesuffix(".gz")]) or usual
        raise ShardkitError(f"{first} is a file, and no list of images.{advice}")
    raise ShardkitError(folder.nothing_at(first, options.access))


def no_images(sources: Sequence[str], kind: str, ignored: Mapping[str, int]) -> ShardkitError:
    """Explain a source that was listed and has no image, but perhaps `ignored` files."""
    message = f"There are no images in {' '.join(sources) or 'the rows'}"
    if not ignored:
        hint = " To take all that is in a folder, end the glob with /**."
        return ShardkitError(f"{message}.{hint * (kind == 'glob')}")
    known = ", ".join(extensions.USUAL + extensions.RARE)
    usual = f" Images are known by the extensions {known}; --extensions names more."
    advice = _advice_on(list(ignored)) or usual
    if kind == "archive" and any(map(format_of, ignored)):
        advice = " Such files are not read inside an archive: unpack it, and give those."
    return ShardkitError(f"{message}, only other files: {commonest(ignored)}.{advice}")


def _advice_on(names: Sequence[str]) -> str:
    """Say what to do about files that may hold images."""
    for name in names:
        if _UNREAD_ARCHIVE.search(name):
            return " Of archives, only zip and tar are read: unpack it and give the folder."
        if format_of(name) or format_of(f".tar{name}"):
            return f" To read the images in such files, give a quoted glob: 'FOLDER/*{name}'."
    return ""
