"""`unpack`: records back as files."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow.compute as pc

from shardkit.errors import ShardkitError, UsageError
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
    list_file: str | None = None
    pack_options: dict[str, Any] | None = None  # with which `pack` reads that list back


class _File(NamedTuple):
    name: str
    renamed: bool
    data: bytes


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
    if listed is None or not result.ok:  # a row would give its label to the file in the way
        return result
    chosen = {split: None if keys is None else wanted for split, _ in selection}
    options = write_list(listed, store, manifest, chosen, partial(_file_name, by_split), access)
    return replace(result, list_file=listed, pack_options={"image_root": out, **options})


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
    for (split, number), keys in selection.items():
        shards = splits[split]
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
                yield _File(name, name != f"{split}/" * by_split + record.key, record.image)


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
                display.advance(1)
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
