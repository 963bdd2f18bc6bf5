"""A commit's key table made again from its shards, skipped.jsonl and the source's listing."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardkit.commit.derived import left_out
from shardkit.errors import DamagedDataset, NotFound
from shardkit.format import keys, layout
from shardkit.format.manifest import KeyTable, Manifest
from shardkit.format.meta import PREFIX
from shardkit.reading.shards import Shards
from shardkit.storage import Store
from shardkit.upkeep.origins import Origin
from shardkit.upkeep.workshop import Prevented, Workshop
from shardkit.writing.sinks import write_key_table


def rebuild_keys(
    workshop: Workshop, manifest: Manifest, origin: Origin, damaged: Collection[str]
) -> KeyTable:
    """Install the table, whose checksum the caller must record if it is a new one.

    The sizes and versions that the source's files have today are kept only if the manifest's
    checksum proves that they are those of the pack. `damaged` names the tables not to be read.
    """
    store, commit = workshop.store, origin.commit
    then = manifest.at(commit.version)
    name, schema = layout.keys_name(commit.version), keys.schema(then.meta)
    try:
        packed = pa.concat_tables(_packed(store, then, origin, schema))
    except DamagedDataset as error:
        raise Prevented(
            "it is made from its commit's shards and indexes, one of which is damaged"
        ) from error
    skipped = _left_out(store, manifest, damaged)
    table = pa.concat_tables([packed, _skipped_rows(skipped, packed, origin, schema)])
    table = table.sort_by([("key", "ascending"), ("split", "ascending")])

    def drafted(table: pa.Table) -> tuple[str, KeyTable]:
        draft, size = workshop.new_name(), keys.ROWS_PER_GROUP
        groups = (table.slice(at, size) for at in range(0, len(table), size))
        return draft, write_key_table(store, draft, schema, groups)

    draft, checksum = drafted(table)
    if checksum != commit.keys:
        at = schema.get_field_index("version")
        draft, checksum = drafted(table.set_column(at, "version", pa.repeat(0, len(table))))
        lost = ["the versions of the source's files, so an append compares their content"]
        if commit.kind == "dataset":
            lost.append("the records' places in the source, which a repair of its shards needs")
        if commit.options.get("exclude"):
            lost.append("exclusions of keys that the source did not have, so give --exclude again")
        workshop.warnings.append(f"{name} finds every record again. It lost {'; '.join(lost)}.")
    workshop.install(draft, name)
    return checksum


def _packed(
    store: Store, manifest: Manifest, origin: Origin, schema: pa.Schema
) -> Iterator[pa.Table]:
    # JSON is wanted as the text that was stored.
    as_text = {name: "string" if kind == "json" else kind for name, kind in manifest.meta.items()}
    for split in manifest.splits:
        shards = Shards(store, replace(manifest, meta=as_text), split)
        for number in manifest.added(origin.commit.version, split):
            index = shards.table(number, ["group", "note"])
            rows = index.select(["key", "label", "group", "image_length", "note"]).to_pylist()
            for row, stat in zip(rows, origin.stats(index["key"].to_pylist()), strict=True):
                size = stat.size if row.pop("note") and stat else row["image_length"]
                row.update(split=split, shard=number, path=row["key"], size=size)
                row["version"] = stat.version if stat else 0
            if manifest.meta:
                blocks = shards.read(shards.load_index(number).blocks(shards.block_bytes))
                records = (record for block in blocks for record in block)
                for row, record in zip(rows, records, strict=True):
                    row.update({PREFIX + name: value for name, value in record.meta.items()})
            yield pa.Table.from_pylist(rows, schema)


def _left_out(store: Store, manifest: Manifest, damaged: Collection[str]) -> list[dict[str, Any]]:
    """Return the lines of skipped.jsonl that no sound key table accounts for."""
    if not (expected := manifest.commits[-1].left_out):
        return []
    fields = ("key", "split", "reason", "detail")
    try:
        lines = map(json.loads, store.read(layout.SKIPPED).splitlines())
        rows = [{name: str(line[name]) for name in fields} for line in lines]
    except (NotFound, ValueError, KeyError, TypeError):
        rows = []
    if Counter(row["reason"] for row in rows) != expected:
        # Forgetting them would let an append pack what was excluded.
        raise Prevented(
            f"{layout.SKIPPED}, the only other list of what was left out, is damaged too. Restore "
            "one of the two from a copy"
        )
    sound = {name: table for name, table in manifest.key_tables.items() if name not in damaged}
    known = left_out(store, sound)
    return [row for row in rows if (row["key"], row["split"]) not in known]


def _skipped_rows(
    rows: list[dict[str, Any]], packed: pa.Table, origin: Origin, schema: pa.Schema
) -> pa.Table:
    """Such a row's label serves only to notice a changed source, so its neighbours' will do."""
    labels = defaultdict(list)
    if rows:
        folders = pc.replace_substring_regex(packed["key"], "[^/]*$", "", max_replacements=1)
        pairs = pa.table({"folder": folders, "label": packed["label"]})
        distinct = pairs.group_by(["folder", "label"], use_threads=False).aggregate([])
        for pair in distinct.to_pylist():
            labels[pair["folder"]].append(pair["label"])
    for row, stat in zip(rows, origin.stats([row["key"] for row in rows]), strict=True):
        near = labels[row["key"][: row["key"].rfind("/") + 1]]
        size, version = stat or (-1, 0)
        row.update(path=row["key"], label=near[0] if len(near) == 1 else -1)
        row.update(size=size, version=version)
    return pa.Table.from_pylist(rows, schema)
