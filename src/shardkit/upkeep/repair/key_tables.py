"""A commit's key table made again from its shards, skipped.jsonl, other key tables and the source.

The hard part is the `version` of each source file, by which an append knows that the file is
unchanged. Today's version may be written only with proof that the file is still the one that was
packed. The cheap proof is that the whole table comes out with the checksum in the manifest. Failing
that, each file is read and compared with its record.

A table in parts is rebuilt a part at a time, from the rows whose keys belong to that part.
"""

from __future__ import annotations

import io
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.commit.derived import KeyTables, left_out
from shardkit.errors import DamagedDataset, NotFound
from shardkit.format import keys, layout
from shardkit.format.manifest import Commit, KeyTable, Manifest
from shardkit.planning.candidates import Mask
from shardkit.reading.key_tables import commit_keys
from shardkit.reading.shards import Shards
from shardkit.sources import columns
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead
from shardkit.text import counted
from shardkit.upkeep.repair.attachments import as_cells, with_side_files
from shardkit.upkeep.repair.source import CommitSource
from shardkit.upkeep.repair.staging import CannotRebuild, Staging
from shardkit.writing.annotating import without_versions
from shardkit.writing.sinks import write_key_table

Rows = dict[tuple[str, str], dict[str, Any]]
"""Rows of a key table, by key and split."""

InPart = Callable[[Any], Mask]
"""Says which keys of a column belong to the part that is being rebuilt."""

_THREADS = 4


def rebuild_keys(
    staging: Staging, manifest: Manifest, source: CommitSource, part: int, damaged: Collection[str]
) -> KeyTable:
    """Install one part of the table, whose checksum the caller must record if it is a new one.

    `damaged` names the key tables that must not be read.
    """
    store, commit = staging.store, source.commit
    then = manifest.at(commit.version)
    name, schema = list(commit.key_tables)[part], keys.schema(then.meta)
    sound = [
        {other: table for other, table in c.key_tables.items() if other not in damaged}
        for c in manifest.commits
    ]

    def ours(names: Any) -> Mask:
        digests = columns.hashes(names, commit.options["seed"])
        return np.asarray(keys.part_of(digests, len(commit.keys)) == part)

    try:
        shards = dict(_shard_rows(store, then, source, schema, ours))
    except DamagedDataset as error:
        raise CannotRebuild(
            "it is made from its commit's shards and indexes, one of which is damaged"
        ) from error
    packed = with_side_files(pa.concat_tables([schema.empty_table(), *shards.values()]), source)
    skipped = _described(_skipped_only_here(store, manifest, sound, ours), packed, source)

    def staged(packed: pa.Table, skipped: Rows) -> tuple[str, KeyTable]:
        table = pa.concat_tables([packed, pa.Table.from_pylist(list(skipped.values()), schema)])
        table = table.sort_by([("key", "ascending"), ("split", "ascending")])
        file, size = staging.new_name(), keys.ROWS_PER_GROUP
        groups = (table.slice(at, size) for at in range(0, len(table), size))
        return file, write_key_table(store, file, schema, groups)

    whole = [c for c in manifest.commits if c.key_tables.keys().isdisjoint(damaged)]
    for shared in _skipped_elsewhere_too(store, whole, commit, packed, ours):
        file, checksum = staged(packed, shared | skipped)
        if checksum == commit.keys[part]:
            break
    else:
        proven = map_ahead(
            lambda place: _with_proven_versions(store, then, place, shards[place], source),
            shards,
            threads=_THREADS,
        )
        packed = pa.concat_tables([schema.empty_table(), *proven])
        packed = without_versions(with_side_files(packed, source))
        file, checksum = staged(packed, {at: row | {"version": 0} for at, row in skipped.items()})
        if lost := _losses(commit, packed):
            staging.warnings.append(f"{name} finds every record again. It lost {'; '.join(lost)}.")
    staging.install(file, name)
    return checksum


def _losses(commit: Commit, packed: pa.Table) -> list[str]:
    lost = []
    if unproven := pc.sum(pc.equal(packed["version"], 0)).as_py():
        files = counted(unproven, "source file")
        lost.append(f"the versions of {files}, so an append compares their content")
    if commit.kind == "dataset":
        lost.append("the records' places in the source, which a repair of its shards needs")
    if commit.options.get("exclude"):
        lost.append("exclusions of keys that the source did not have, so give --exclude again")
    return lost


def _shard_rows(
    store: Store, manifest: Manifest, source: CommitSource, schema: pa.Schema, ours: InPart
) -> Iterator[tuple[tuple[str, int], pa.Table]]:
    """Yield each shard's place and rows, with the sizes and versions that the files have today."""
    # JSON is wanted as the text that was stored.
    as_text = {name: "string" if kind == "json" else kind for name, kind in manifest.meta.items()}
    for split in manifest.splits:
        shards = Shards(store, replace(manifest, meta=as_text), split)
        for number in manifest.added(source.commit.version, split):
            index = shards.table(number, ["group", "note"])
            if not (wanted := ours(index["key"])).any():
                continue
            index = index.filter(wanted)
            rows = index.select(["key", "label", "group", "image_length", "note"]).to_pylist()
            for row, stat in zip(rows, source.stats(index["key"].to_pylist()), strict=True):
                size = stat.size if row.pop("note") and stat else row["image_length"]
                row.update(split=split, shard=number, path=row["key"], size=size)
                row["version"] = stat.version if stat else 0
            if manifest.meta:
                blocks = shards.read(shards.load_index(number).blocks(shards.block_bytes))
                records = (record for block in blocks for record in block)
                for row, record in zip(rows, compress(records, wanted), strict=True):
                    row.update(as_cells(record.meta))
            yield (split, number), pa.Table.from_pylist(rows, schema)


def _with_proven_versions(
    store: Store, manifest: Manifest, place: tuple[str, int], rows: pa.Table, source: CommitSource
) -> pa.Table:
    """Set the version to 0, for unknown, where the file no longer gives the stored image."""
    index = Shards(store, manifest, place[0]).table(place[1], ["content_hash", "note"])
    index = index.filter(pc.is_in(index["key"].cast(pa.large_string()), rows["key"]))
    versions = pc.if_else(pa.array(source.still_gives(rows, index)), rows["version"], 0)
    return rows.set_column(rows.schema.get_field_index("version"), "version", versions)


def _skipped_only_here(
    store: Store, manifest: Manifest, sound: Sequence[KeyTables], ours: InPart
) -> Rows:
    """Return this part's lines of skipped.jsonl that no sound key table accounts for."""
    if not (expected := manifest.commits[-1].left_out):
        return {}
    fields = ("key", "split", "reason", "detail")
    rows: Rows = {}
    reasons: Counter[str] = Counter()
    try:
        with io.TextIOWrapper(store.open(layout.SKIPPED), "utf-8") as file:
            while lines := list(map(json.loads, islice(file, keys.ROWS_PER_GROUP))):
                batch = [{name: str(line[name]) for name in fields} for line in lines]
                reasons.update(row["reason"] for row in batch)
                wanted = ours(pa.array([row["key"] for row in batch]))
                rows.update((_id(row), row) for row in compress(batch, wanted))
    except (NotFound, ValueError, KeyError, TypeError):
        reasons.clear()
    if reasons != expected:
        # Forgetting them would let an append pack what was excluded.
        raise CannotRebuild(
            f"{layout.SKIPPED}, the only other list of what was left out, is damaged too. Restore "
            "one of the two from a copy"
        )
    # The reason counts too: this commit may have excluded what an earlier one only skipped.
    for key, split, _, *why in left_out(store, sound):
        if (row := rows.get((key, split))) and [row["reason"], row["detail"]] == why:
            del rows[key, split]
    return rows


def _skipped_elsewhere_too(
    store: Store, sound: Collection[Commit], commit: Commit, packed: pa.Table, ours: InPart
) -> Iterator[Rows]:
    """Yield guesses at which skipped rows of other tables this one had too. A checksum decides.

    An append tries again the files that were skipped before, so a file that fails each time has the
    same row in the table of every commit that saw it.
    """
    yield {}
    same_root = [other for other in sound if other.root == commit.root]
    earlier = [other for other in same_root if other.version < commit.version]
    later = [other for other in same_root if other.version > commit.version]
    for neighbour in earlier[-1:] + later[:1]:
        rows: Rows = {}
        for group in commit_keys(store, neighbour):
            # The reason is null for a packed image, which the filter drops too.
            failed = group.filter(pc.not_equal(group["reason"], keys.EXCLUDED))
            rows.update((_id(row), row) for row in failed.filter(ours(failed["key"])).to_pylist())
        mended = pc.is_in(packed["key"], pa.array([key for key, _ in rows], pa.large_string()))
        for row in packed.filter(mended).to_pylist():
            rows.pop(_id(row), None)
        if rows:
            yield rows


def _described(skipped: Rows, packed: pa.Table, source: CommitSource) -> Rows:
    """Add what skipped.jsonl does not say: each file's size and version today, and a label.

    The label serves only to notice a changed source, so that of the folder's other images will do.
    """
    labels = defaultdict(list)
    if skipped:
        folders = pc.replace_substring_regex(packed["key"], "[^/]*$", "", max_replacements=1)
        pairs = pa.table({"folder": folders, "label": packed["label"]})
        distinct = pairs.group_by(["folder", "label"], use_threads=False).aggregate([])
        for pair in distinct.to_pylist():
            labels[pair["folder"]].append(pair["label"])
    stats = source.stats([key for key, _ in skipped])
    for row, stat in zip(skipped.values(), stats, strict=True):
        near = labels[row["key"][: row["key"].rfind("/") + 1]]
        size, version = stat or (-1, 0)
        row.update(path=row["key"], label=near[0] if len(near) == 1 else -1)
        row.update(size=size, version=version)
    return skipped


def _id(row: Mapping[str, Any]) -> tuple[str, str]:
    return row["key"], row["split"]
