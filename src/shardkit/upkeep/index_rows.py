"""The rows of many shards' indexes as one table, a row per record."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.format.manifest import Manifest
from shardkit.planning import label_sets
from shardkit.progress import Progress
from shardkit.reading.key_tables import check_key_tables, commit_keys
from shardkit.reading.shards import Shards
from shardkit.sources.columns import codes, with_column
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead
from shardkit.upkeep.regrouping import Regroup, in_memory


def every_shard(manifest: Manifest) -> dict[str, Sequence[int]]:
    return {split: range(len(shards)) for split, shards in manifest.splits.items()}


def read_index_rows(
    store: Store,
    manifest: Manifest,
    chosen: Mapping[str, Sequence[int]],
    columns: Sequence[str],
    display: Progress,
) -> pa.Table:
    """Return `columns` of the chosen shards' indexes, and two more.

    `split` is a position in the manifest's splits, and `position` the record's place in that split.
    With --multi-label, `labels` has each record's list, and `label` numbers the distinct lists.
    """
    tables = index_tables(store, manifest, chosen, columns, display, in_memory)
    return with_lists_numbered(pa.concat_tables(tables))


def index_tables(
    store: Store,
    manifest: Manifest,
    chosen: Mapping[str, Sequence[int]],
    columns: Sequence[str],
    display: Progress,
    regroup: Regroup,
) -> Iterator[pa.Table]:
    """Yield the same rows in pieces, each of which still needs `with_lists_numbered`."""
    tables = _indexes(store, manifest, chosen, columns, display)
    if not manifest.multi_label:
        return tables
    stored = _stored_lists(store, manifest)
    return map(_with_label_lists, regroup(tables, "key"), regroup(stored, "key"))


def _indexes(
    store: Store,
    manifest: Manifest,
    chosen: Mapping[str, Sequence[int]],
    columns: Sequence[str],
    display: Progress,
) -> Iterator[pa.Table]:
    places = []
    for code, (split, entries) in enumerate(manifest.splits.items()):
        shards = Shards(store, manifest, split)
        starts = [0, *accumulate(entry.records for entry in entries)]
        places += [(shards, code, number, starts[number]) for number in chosen.get(split, ())]

    def read(place: tuple[Shards, int, int, int]) -> pa.Table:
        shards, code, number, start = place
        index = shards.table(number, columns)
        values = {name: _as_large_text(index[name]) for name in columns}
        split = np.full(len(index), code, np.int32)
        return pa.table({**values, "split": split, "position": start + np.arange(len(index))})

    display.stage("Reading indexes", len(places), "shards")
    with closing(map_ahead(read, places, threads=32 if store.remote else 4)) as indexes:
        for table in indexes:
            yield table
            display.advance(1)


def class_name(manifest: Manifest, row: Mapping[str, Any]) -> str | None:
    """Return the class of one row, or its classes with commas, or None if it is unlabelled."""
    if row["label"] < 0:
        return None
    return ", ".join(manifest.classes[n] for n in row.get("labels", [row["label"]]))


def every_label(index_rows: pa.Table) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the label and the split of each record, once for every label. -1 is no label."""
    label, split = (index_rows[name].to_numpy() for name in ("label", "split"))
    if "labels" not in index_rows.column_names:
        return label, split
    rows, label = label_sets.spread(index_rows["labels"], empty=True)
    return np.maximum(label, -1), split[rows]


def with_lists_numbered(rows: pa.Table) -> pa.Table:
    if "labels" not in rows.column_names:
        return rows
    spelled = pc.binary_join(rows["labels"].cast(pa.list_(pa.string())), ",")
    return with_column(rows, "label", pa.array(codes(spelled)[0]))


def _stored_lists(store: Store, manifest: Manifest) -> Iterator[pa.Table]:
    """Yield the records' lists of labels, which the key tables have and the indexes do not."""
    check_key_tables(store, manifest.commits)
    splits = pa.array(list(manifest.splits))
    for commit in manifest.commits:
        for batch in commit_keys(store, commit, ["key", "split", "shard", label_sets.STORED]):
            rows = batch.filter(batch["shard"].is_valid())
            yield with_column(rows, "split", pc.index_in(rows["split"], splits))


def _with_label_lists(rows: pa.Table, stored: pa.Table) -> pa.Table:
    def identity(table: pa.Table) -> Any:
        key, slash = table["key"], pa.scalar("/", table["key"].type)
        return pc.binary_join_element_wise(table["split"].cast(key.type), key, slash)

    at = pc.index_in(identity(rows), identity(stored))
    return rows.append_column("labels", stored[label_sets.STORED].take(at))


def _as_large_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow's ordinary string type holds only 2 GB a column, and the keys may be more."""
    return column.cast(pa.large_string()) if column.type == pa.string() else column
