"""The files that follow from the manifest and the key tables: skipped.jsonl, and those for TFDS."""

from __future__ import annotations

import heapq
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.commit.work_files import folder_of, new_id
from shardkit.format import layout
from shardkit.format.keys import NOT_IN_SOURCE
from shardkit.format.manifest import KeyTable, Manifest
from shardkit.format.tfds import tfds_files
from shardkit.reading.key_tables import key_batches, left_out_rows
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead

_AT_ONCE = 1_000_000  # images left out: about 400 MB
_LINES_PER_WRITE = 10_000

KeyTables = Mapping[str, KeyTable]
"""The parts of one commit's key table, by the names that they have now."""


class LeftOut(NamedTuple):
    key: str
    split: str
    commit: int  # the position of the last one that left it out
    reason: str
    detail: str


def left_out(store: Store, commits: Sequence[KeyTables]) -> Iterator[LeftOut]:
    """Yield, by key and split, the images that these commits considered and never packed."""

    def rows_of(commit: int, name: str) -> Iterator[LeftOut]:
        for rows in left_out_rows(store, name, commits[commit][name]):
            for key, split, reason, detail in zip(*rows.to_pydict().values(), strict=True):
                if detail != NOT_IN_SOURCE:
                    yield LeftOut(key, split, commit, reason, detail)

    tables = (rows_of(commit, name) for commit, parts in enumerate(commits) for name in parts)
    merged = heapq.merge(*tables, key=lambda image: image[:3])
    latest = (list(tries)[-1] for _, tries in groupby(merged, lambda image: image[:2]))
    while images := list(islice(latest, _AT_ONCE)):
        packed = _packed_later(store, commits, images)
        yield from (image for image in images if packed.get(image[:2], -1) < image.commit)


def _packed_later(
    store: Store, commits: Sequence[KeyTables], images: Sequence[LeftOut]
) -> dict[tuple[str, str], int]:
    """Return the commit of each of these images that an append has packed after all."""
    packed = {}
    for commit in range(min(image.commit for image in images) + 1, len(commits)):
        earlier = [image.key for image in images if image.commit < commit]
        wanted = pa.array(earlier, pa.large_string())
        for name, table in commits[commit].items():
            for rows in key_batches(store, name, table, ["key", "split", "shard"]):
                first, last = rows["key"][0].as_py(), rows["key"][-1].as_py()
                maybe = wanted[bisect_left(earlier, first) : bisect_right(earlier, last)]
                again = pc.and_(pc.is_in(rows["key"], maybe), rows["shard"].is_valid())
                for row in rows.filter(again).to_pylist():
                    packed[row["key"], row["split"]] = commit
    return packed


def derived_files(store: Store, manifest: Manifest) -> dict[str, Iterable[bytes]]:
    """Return each file's content in pieces. The key tables are read as the pieces are taken."""
    small = {name: [data] for name, data in tfds_files(manifest).items()}
    return {layout.SKIPPED: _skipped_lines(store, manifest), **small}


def _skipped_lines(store: Store, manifest: Manifest) -> Iterator[bytes]:
    commits = manifest.commits if manifest.commits[-1].left_out else []
    lines = (
        json.dumps({"key": key, "split": split, "reason": reason, "detail": detail}) + "\n"
        for key, split, _, reason, detail in left_out(store, [c.key_tables for c in commits])
    )
    while text := "".join(islice(lines, _LINES_PER_WRITE)):
        yield text.encode()


def write_derived(store: Store, manifest: Manifest) -> None:
    """Replace each of the files atomically."""
    folder = folder_of(new_id(manifest.version))

    def staged(file: tuple[str, Iterable[bytes]]) -> tuple[str, str]:
        name, pieces = file
        with store.writer(f"{folder}/{name}") as write:
            for piece in pieces:
                write(piece)
        return f"{folder}/{name}", name

    files = derived_files(store, manifest).items()
    moves = list(map_ahead(staged, files, threads=len(files) if store.remote else 1))
    store.move(moves, overwrite=True)
    store.delete_tree(folder)
