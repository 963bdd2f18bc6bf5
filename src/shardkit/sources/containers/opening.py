"""Which SOURCE arguments are containers, and finding a commit's images in them again."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from shardkit.errors import UsageError
from shardkit.format import tfds
from shardkit.options import PackOptions
from shardkit.sources import extensions
from shardkit.sources.base import Source
from shardkit.sources.containers.archives import Archives, ArchiveSource, ImagesInArchives
from shardkit.sources.containers.listing import Containers
from shardkit.sources.containers.members import Reading
from shardkit.sources.containers.names import format_of, inside_archive
from shardkit.sources.folder import glob_regex, is_file, is_glob
from shardkit.sources.lists import is_list_name
from shardkit.storage import WORK, Access, open_file, open_store, relative_to
from shardkit.text import some

if TYPE_CHECKING:
    from shardkit.sources.containers.records import RecordsSource

_NAMES_SEEN = 5000  # of a folder, to tell what a glob without an ending matches


def recognise(
    sources: Sequence[str], options: PackOptions, given: PackOptions
) -> ArchiveSource | RecordsSource | None:
    """Take archives, Parquet files that hold images, or TFRecords: one, several, or a glob."""
    if len(sources) == 1:
        sources = _tfds_files(sources[0], options.access) or sources
    places = [inside_archive(source, options.access) for source in sources]
    if found := [place for place in places if place and not is_list_name(place.path)]:
        if len(found) < len(sources):
            raise _mixed(sources)
        return ArchiveSource(sources, Archives.at(found, options), given)
    if any(places) or not all(_holds_records(source, options) for source in sources):
        return None
    containers = Containers.at(sources, Reading.of(options))
    kinds = {format_of(f) or (options.image_column and "tfrecord") for f in containers.files}
    if kinds not in ({"parquet"}, {"tfrecord"}):
        raise _mixed(list({format_of(file): file for file in containers.files}.values()))
    from shardkit.sources.containers import parquet, records  # they load the readers of lists

    if kinds == {"parquet"}:
        is_list = options.image_root and relative_to(containers.folder, options.image_root) is None
        if is_list or not parquet.has_images(containers.files[0], containers.reading):
            return None
    return records.RecordsSource(containers, options, given)


def _tfds_files(folder: str, access: Access) -> list[str]:
    """Return the records in a folder that TFDS made. For any other, return none."""
    store = open_store(folder, access)
    names = store.children() if store.stat(tfds.FEATURES) else []
    is_ours = {f"{WORK}/", "index/", "keys/"}.intersection(names)  # which has lost its manifest
    return [store.locate(n) for n in names if format_of(n) == "tfrecord" and not is_ours]


def with_image_root(source: Source, options: PackOptions) -> Source:
    """Return a source of rows such that it finds its images, if those are in archives."""
    inside = hasattr(source, "members") and inside_archive(source.root, options.access)
    return ImagesInArchives(source, Archives.at([inside], options)) if inside else source


def by_key(kind: str, sources: Sequence[str], root: str, options: PackOptions) -> pa.Table | None:
    """List a commit's containers again, with keys as names. Return None if it has plain files."""
    if kind in ("archive", "records") and (source := recognise(sources, options, PackOptions())):
        return source.by_key()
    if inside := inside_archive(root, options.access):
        archives = Archives.at([inside], options)
        return archives.tree([archives.containers.listing()])[0]
    return None


def _holds_records(source: str, options: PackOptions) -> bool:
    if not is_glob(source) or is_file(source, options.access):
        by_name = format_of(source) or (options.image_column and not is_list_name(source))
        return bool(by_name) and is_file(source, options.access)
    store, pattern = open_file(source, options.access)
    of_images = re.search(extensions.ending_in(*extensions.USUAL) + "$", pattern)
    if format_of(source) or "tfrec" in pattern:
        return True
    if of_images or is_list_name(pattern) or is_glob(store.url):
        return False
    matches = re.compile(glob_regex(pattern)).match  # such as train-*
    found = [name for name in store.children("", _NAMES_SEEN) if matches(name)]
    usual = all(format_of(name) in ("parquet", "tfrecord") for name in found)
    return bool(found) and (usual or bool(options.image_column))


def _mixed(files: Sequence[str]) -> UsageError:
    return UsageError(
        f"The source mixes kinds of files, as in {some(files)}. Give only archives, only Parquet "
        "files or only TFRecords, and add the others with --append."
    )
