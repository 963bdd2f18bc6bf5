"""The rows of many shards' indexes as one table, a row per record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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
    tables = []
    with closing(map_ahead(read, places, threads=32 if store.remote else 4)) as indexes:
        for table in indexes:
            tables.append(table)
            display.advance(1)
    rows = pa.concat_tables(tables)
    return _with_label_lists(store, manifest, rows) if manifest.multi_label else rows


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


def _with_label_lists(store: Store, manifest: Manifest, rows: pa.Table) -> pa.Table:
    """Add the lists of labels, which the key tables have and the indexes do not."""
    check_key_tables(store, manifest.commits)
    wanted = ["key", "split", "shard", label_sets.STORED]
    stored = pa.concat_tables(
        batch.filter(batch["shard"].is_valid())
        for commit in manifest.commits
        for batch in commit_keys(store, commit, wanted)
    )

    def identity(split: Any, key: Any) -> Any:
        return pc.binary_join_element_wise(split.cast(key.type), key, pa.scalar("/", key.type))

    numbers = pc.index_in(stored["split"], pa.array(list(manifest.splits)))
    at = pc.index_in(identity(rows["split"], rows["key"]), identity(numbers, stored["key"]))
    lists = stored[label_sets.STORED].take(at)
    spelled = pc.binary_join(lists.cast(pa.list_(pa.string())), ",")
    return with_column(rows, "label", pa.array(codes(spelled)[0])).append_column("labels", lists)


def _as_large_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow's ordinary string type holds only 2 GB a column, and the keys may be more."""
    return column.cast(pa.large_string()) if column.type == pa.string() else column
