"""`unpack`: records back as files.

With attachments, the images go into a folder `images`, and each attachment into one of its name.
"""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.dataset.contents import Stored
from shardkit.errors import ShardkitError, UsageError
from shardkit.format.annotation_columns import attachments
from shardkit.format.keys import META_PREFIX
from shardkit.format.manifest import Manifest
from shardkit.progress import Progress, reporting
from shardkit.reading.index import Block, Index
from shardkit.reading.key_tables import KeyFinder
from shardkit.reading.manifests import load_manifest
from shardkit.reading.shards import Shards
from shardkit.stages.job import Location
from shardkit.storage import Access, Store, canonical, is_remote, open_store
from shardkit.storage.threads import map_ahead
from shardkit.text import some
from shardkit.upkeep.index_rows import every_shard, read_index_rows
from shardkit.upkeep.outputs import check_apart
from shardkit.upkeep.safe_folder import Result, folder_writer, safe_name
from shardkit.upkeep.unpacked_list import checked_list, write_list

_JPEG_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif")
_NAMED = 100

Selection = dict[tuple[str, int], list[str] | None]
"""By split and shard number: some keys, or None for all."""


@dataclass(frozen=True, kw_only=True)
class Unpacked:
    """What `unpack` did. It is `ok` if every record asked for is now a file."""

    ok: bool
    folder: str
    by_split: bool  # a key is in two splits, so each split has a folder
    written: int
    present: int  # the file was there already, with the same bytes
    renamed: int  # of those two, the files whose name is not their key
    blocked: int
    blocked_names: list[str]  # the first hundred
    folders: list[str] = field(default_factory=list)  # with attachments: the images', then theirs
    list_file: str | None = None
    pack_options: dict[str, Any] | None = None  # with which `pack` reads that list back


class _File(NamedTuple):
    name: str
    renamed: bool
    data: bytes
    is_image: bool = True


def unpack(
    dest: Location,
    folder: Location,
    *,
    keys: str | Iterable[str] | None = None,
    split: str | None = None,
    list_file: Location | None = None,
    anonymous: bool = False,
    billing_project: str | None = None,
    progress: bool = False,
) -> Unpacked:
    """Write each record's image to `folder`/key: all records, or those of `keys` or `split`.

    Nothing is written outside `folder` or over an existing file, whatever a key holds. The
    exception is `list_file`, which gets the files' labels, splits and meta once all are there.
    """
    access, out = Access(anonymous, billing_project), canonical(folder)
    store = open_store(dest, access)
    manifest = load_manifest(store)
    check_apart(out, store, manifest)
    listed = None if list_file is None else checked_list(list_file, store, manifest)
    if split is not None and split not in manifest.splits:
        raise UsageError(f"{store.url} has no split {split}. It has: {some(manifest.splits, 20)}.")
    splits = list(manifest.splits) if split is None else [split]
    with reporting(progress) as display:
        selection: Selection
        if keys is None:
            selection = {(s, n): None for s in splits for n in range(len(manifest.splits[s]))}
            total = sum(shard.records for s in splits for shard in manifest.splits[s])
            by_split = len(splits) > 1 and _keys_repeat(store, manifest, display)
        else:
            wanted = list(dict.fromkeys([keys] if isinstance(keys, str) else keys))
            selection = _find(store, manifest, splits, wanted)
            total = sum(len(found or ()) for found in selection.values())
            by_split = total > len(wanted)
        display.stage("Unpacking", total, "records")
        with closing(_files(store, manifest, selection, by_split)) as files:
            result = _write(files, out, access, by_split, display)
    images, attached = _folders(manifest)
    result = replace(result, folders=[images.rstrip("/"), *attached.values()] if attached else [])
    if listed is None or not result.ok:  # a row would give its label to the file in the way
        return result
    chosen = {split: None if keys is None else wanted for split, _ in selection}
    options = write_list(listed, store, manifest, chosen, partial(_file_name, by_split), access)
    if attached := {n: its for n, its in attached.items() if _has_files(f"{out}/{its}", access)}:
        options["attach"] = ",".join(f"{name}={out}/{its}" for name, its in attached.items())
        options["attach_optional"] = True  # or a record that had none would be refused
    root = f"{out}/{images}".rstrip("/")
    return replace(result, list_file=listed, pack_options={"image_root": root, **options})


def _folders(manifest: Manifest) -> tuple[str, dict[str, str]]:
    """Return what goes before an image's name, and the folder of each attachment."""
    attached = {name: safe_name(name) for name in attachments(manifest.meta)}
    images = "images"
    while images in map(str.lower, attached):
        images += "_"
    return f"{images}/" * bool(attached), attached


def _has_files(folder: str, access: Access) -> bool:
    return bool(open_store(folder, access).children("", 1))


def _keys_repeat(store: Store, manifest: Manifest, display: Progress) -> bool:
    keys = read_index_rows(store, manifest, every_shard(manifest), ["key"], display)["key"]
    return bool(pc.count_distinct(keys).as_py() < len(keys))


def _find(store: Store, manifest: Manifest, splits: Sequence[str], keys: list[str]) -> Selection:
    found: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    absent = set(keys)
    for split in splits:
        finder = KeyFinder(store, manifest.commits, split)
        for key in sorted(keys):  # so that each row group is read once
            if (number := finder.shard_of(key)) is not None:
                found[split, number].append(key)
                absent.discard(key)
    if absent:
        raise ShardkitError(
            f"{store.url} has no record with the key {some(sorted(absent))}, so nothing was "
            "written. A key is a file's path under the source, and skipped.jsonl lists those that "
            "were left out."
        )
    return dict(found)


def _files(
    store: Store, manifest: Manifest, selection: Selection, by_split: bool
) -> Generator[_File]:
    splits = {split: Shards(store, manifest, split) for split in manifest.splits}
    images, attached = _folders(manifest)
    sources = lru_cache(1)(lambda split: _side_file_names(splits[split], list(attached)))
    for (split, number), keys in selection.items():
        shards = splits[split]
        side_files = sources(split)(number) if attached else {}
        table = shards.table(number, ["note"])
        index, converted = Index(number, table), table.filter(table["note"].is_valid())
        notes = set(converted["key"].to_pylist())
        blocks = index.blocks(shards.block_bytes)
        if keys is not None:
            rows = sorted(shards.row_of(number, key) for key in keys)
            blocks = (Block(index, row, row + 1) for row in rows)
        with closing(shards.read(blocks)) as runs:
            for record in (record for run in runs for record in run):
                name = _file_name(by_split, split, record.key, record.key in notes)
                renamed = name != f"{split}/" * by_split + record.key
                yield _File(images + name, renamed, record.image)
                for column in (its for its in attached if its in record.meta):
                    its = _side_file_name(name, record.key, side_files[record.key][column])
                    yield _File(f"{attached[column]}/{its}", False, record.meta[column], False)


def _side_file_names(shards: Shards, names: list[str]) -> Callable[[int], dict[str, Any]]:
    """Return a function that gives a shard's side files as they were named, by key and column."""
    table = Stored(shards).table(["key", *(META_PREFIX + name for name in names)])
    paths = pa.table({name: pc.struct_field(table[META_PREFIX + name], "path") for name in names})
    starts = [0, *accumulate(entry.records for entry in shards.entries)]

    def of_shard(number: int) -> dict[str, Any]:
        rows = slice(starts[number], starts[number + 1])
        return dict(zip(table["key"][rows].to_pylist(), paths[rows].to_pylist(), strict=True))

    return of_shard


def _side_file_name(image: str, key: str, packed_as: str | None) -> str:
    """Return the image's name with the side file's extension: 1.png, or 1.jpg.png if it was so."""
    stem, extension = posixpath.splitext(packed_as or "")
    if posixpath.basename(stem) != posixpath.basename(key):
        image = posixpath.splitext(image)[0]
    return safe_name(image + (extension or ".bin"))


def _file_name(by_split: bool, split: str, key: str, converted: bool) -> str:
    # A converted image is a JPEG now, whatever its key says.
    misleading = converted and not key.lower().endswith(_JPEG_ENDINGS)
    return f"{split}/" * by_split + safe_name(key + ".jpg" * misleading)


def _write(
    files: Iterable[_File], folder: str, access: Access, by_split: bool, display: Progress
) -> Unpacked:
    counts, blocked, renamed = Counter[Result](), list[str](), 0
    with folder_writer(folder, access) as put:

        def place(file: _File) -> tuple[_File, Result]:
            return file, put(file.name, file.data)

        remote = is_remote(folder)
        results = map_ahead(place, files, threads=32) if remote else (place(f) for f in files)
        with closing(results):
            for file, result in results:
                counts[result] += 1
                renamed += file.renamed and result != "blocked"
                if result == "blocked" and len(blocked) < _NAMED:
                    blocked.append(file.name)
                display.advance(int(file.is_image))
    return Unpacked(
        ok=not blocked,
        folder=folder,
        by_split=by_split,
        written=counts["written"],
        present=counts["present"],
        renamed=renamed,
        blocked=counts["blocked"],
        blocked_names=blocked,
    )
