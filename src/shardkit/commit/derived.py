"""The files that follow from the manifest and the key tables: skipped.jsonl, and those for TFDS."""

from __future__ import annotations

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.commit.work_files import folder_of, new_id
from shardkit.format import layout
from shardkit.format.keys import NOT_IN_SOURCE
from shardkit.format.manifest import KeyTable, Manifest
from shardkit.format.tfds import tfds_files
from shardkit.reading.key_tables import key_batches
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead

LeftOut = dict[tuple[str, str], tuple[str, str]]
"""The reason and detail of each (key, split)."""


def left_out(store: Store, key_tables: Mapping[str, KeyTable]) -> LeftOut:
    """Return the images that these key tables, oldest first, considered and never packed."""
    result: LeftOut = {}
    for name, table in key_tables.items():
        earlier = sorted(key for key, _ in result)
        for rows in key_batches(store, name, table, ["key", "split", "reason", "detail"]):
            first, last = rows["key"][0].as_py(), rows["key"][-1].as_py()
            maybe = earlier[bisect_left(earlier, first) : bisect_right(earlier, last)]
            again = pc.is_in(rows["key"], pa.array(maybe, pa.large_string()))
            for row in rows.filter(pc.or_(again, rows["reason"].is_valid())).to_pylist():
                if row["reason"] is None:
                    result.pop((row["key"], row["split"]), None)
                elif row["detail"] != NOT_IN_SOURCE:
                    result[row["key"], row["split"]] = row["reason"], row["detail"]
    return result


def derived_files(store: Store, manifest: Manifest) -> Iterator[tuple[str, bytes]]:
    images = left_out(store, manifest.key_tables) if manifest.commits[-1].left_out else {}
    lines = (
        json.dumps({"key": key, "split": split, "reason": reason, "detail": detail}) + "\n"
        for (key, split), (reason, detail) in sorted(images.items())
    )
    yield layout.SKIPPED, "".join(lines).encode()
    yield from tfds_files(manifest).items()


def write_derived(store: Store, manifest: Manifest) -> None:
    """Replace each of the files atomically."""
    folder = folder_of(new_id(manifest.version))

    def staged(file: tuple[str, bytes]) -> tuple[str, str]:
        name, data = file
        with store.writer(f"{folder}/{name}") as write:
            write(data)
        return f"{folder}/{name}", name

    files = list(derived_files(store, manifest))
    moves = list(map_ahead(staged, files, threads=len(files) if store.remote else 1))
    store.move(moves, overwrite=True)
    store.delete_tree(folder)
