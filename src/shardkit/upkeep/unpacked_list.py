"""The list that `unpack --list` writes, and the options with which `pack` reads it back.

It is JSON Lines, which keeps the types of meta columns. The classes go into a second file, because
the rows alone would not give their order, nor those without an image.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.dataset.contents import Stored
from shardkit.errors import UsageError
from shardkit.format.annotation_columns import BYTES
from shardkit.format.keys import LABEL_SETS, META_PREFIX
from shardkit.format.manifest import Manifest
from shardkit.reading.shards import Shards
from shardkit.sources.columns import slices
from shardkit.stages.job import Location
from shardkit.storage import Access, Store
from shardkit.upkeep.outputs import checked_output, write_output

_ENDING = ".jsonl"


def checked_list(location: Location, store: Store, manifest: Manifest) -> str:
    path = checked_output(location, store, manifest)
    if not path.endswith(_ENDING):
        raise UsageError(f"The list is JSON Lines, so give it a name that ends in {_ENDING}.")
    return path


def write_list(
    path: str,
    store: Store,
    manifest: Manifest,
    chosen: Mapping[str, Sequence[str] | None],
    file_name: Callable[[str, str, bool], str],
    access: Access,
) -> dict[str, Any]:
    """Write a row for each chosen key of each split, or for all. Return the options for `pack`.

    `file_name` takes a record's split and key, and whether its image was converted.
    """
    splits = {split: Stored(Shards(store, manifest, split)) for split in chosen}
    multi_label = any(stored.multi_label for stored in splits.values())
    meta = {n: kind for n, kind in manifest.meta.items() if n != LABEL_SETS or not multi_label}
    meta = {name: kind for name, kind in meta.items() if kind != BYTES}  # those are files
    titles = {role: _unused(role, meta) for role in ("path", "label", "split", "group")}
    used = {"path", "split"}

    def line(split: str, row: dict[str, Any]) -> bytes:
        name = file_name(split, row["key"], row["note"] is not None)
        label: Any = manifest.classes[row["label"]] if row["label"] >= 0 else None
        if multi_label and (labels := row[META_PREFIX + LABEL_SETS]) is not None:
            label = [manifest.classes[number] for number in labels]
        roles = {"path": name, "label": label, "split": split, "group": row["group"]}
        given = {role: value for role, value in roles.items() if value is not None}
        used.update(given)
        values = {titles[role]: value for role, value in given.items()}
        for column, kind in meta.items():
            value = row[META_PREFIX + column]
            values[column] = json.loads(value) if kind == "json" and value else value
        return json.dumps(values, ensure_ascii=False).encode() + b"\n"

    def lines() -> Iterator[bytes]:
        columns = ["key", "label", "group", "note", *(META_PREFIX + name for name in manifest.meta)]
        for split, keys in chosen.items():
            table = splits[split].table(columns)
            if keys is not None:
                table = table.filter(pc.is_in(table["key"], pa.array(keys, pa.large_string())))
            for rows in slices(table):
                yield b"".join(line(split, row) for row in rows.to_pylist())

    write_output(path, lines(), access)
    options: dict[str, Any] = {f"{role}_column": titles[role] for role in titles if role in used}
    options["meta_columns"] = ",".join(meta) or "none"
    if "label" in used:
        options["classes"] = path.removesuffix(_ENDING) + ".classes.txt"
        write_output(
            options["classes"], [f"{name}\n".encode() for name in manifest.classes], access
        )
        options |= {"multi_label": True} if multi_label else {}
    else:
        options["labels"] = "none"
    if manifest.commits[0].options.get("orientation") == "keep":
        options["orientation"] = "keep"
    return options


def _unused(title: str, meta: Mapping[str, str]) -> str:
    while title in map(str.lower, meta):
        title = "record_" + title
    return title
