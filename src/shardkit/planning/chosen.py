"""The images of one part that a commit will hold: dealt into shards, and as its key table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.format import keys
from shardkit.planning import balance, label_sets, levelling
from shardkit.planning.balance import Numbers
from shardkit.planning.candidates import ORDER, Candidates, Mask
from shardkit.sources import columns
from shardkit.sources.base import Exclusions


class PlannedShard(NamedTuple):
    """A shard, or as much of it as lies in this part."""

    split: str
    number: int
    rows: NDArray[np.int32]  # of the candidates, in stored order
    bytes: int  # estimated


@dataclass
class Chosen:
    found: Candidates
    retry: Mask  # an earlier commit skipped it
    exclusions: Exclusions  # those that name no image, kept for images that come later
    shuffle: NDArray[np.int32]  # all rows, in the order of their hashes
    label: NDArray[np.int32] = field(init=False)
    shards: list[PlannedShard] = field(default_factory=list)

    def number_labels(self, numbers: NDArray[np.int32]) -> None:
        """Give each image its label, from the label of each of the source's names."""
        self.label = label_sets.labelled(self.found, numbers)

    def weights(self, classes: list[str], resize: int | None) -> dict[str, Numbers]:
        """Estimate the records' bytes, by split and in shuffled order."""
        sizes = balance.record_sizes(self.found, classes, self.label, resize)
        return {split: sizes[rows] for split, rows in self._shuffled.items()}

    def deal(self, weights: Mapping[str, Numbers], shares: Mapping[str, levelling.Share]) -> None:
        for split, rows in self._shuffled.items():
            shard = levelling.shards_of(weights[split], shares[split])
            by_shard, counts = np.argsort(shard, kind="stable"), np.bincount(shard)
            numbers = np.flatnonzero(counts)
            groups = np.split(by_shard, np.cumsum(counts[numbers])[:-1])
            self.shards += [
                PlannedShard(split, number, rows[group], int(weights[split][group].sum()))
                for number, group in zip(numbers.tolist(), groups, strict=True)
            ]

    def rows_to_write(self, rows: NDArray[np.int32]) -> pa.Table:
        """Return all that the writer needs to know of these rows of a shard."""
        table, ours = self.found.table, ("detail", ORDER, label_sets.NAMED)
        table = table.select([name for name in table.column_names if name not in ours]).take(rows)
        plain = [
            field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
            for field in table.schema
        ]
        table = table.cast(pa.schema(plain)).append_column("label", pa.array(self.label[rows]))
        return table.append_column("retry", pa.array(self.retry[rows]))

    def key_table(self) -> Iterator[pa.Table]:
        """Yield the row groups of the key table, as it will be if the writer skips no image."""
        shard = np.full(len(self.found), -1, np.int32)
        for planned in self.shards:
            shard[planned.rows] = planned.number
        schema = keys.schema(self.found.meta)
        waiting = _exclusion_rows(self.exclusions, schema)
        for start in range(0, len(shard), keys.ROWS_PER_GROUP):
            at = slice(start, start + keys.ROWS_PER_GROUP)
            rows = _key_rows(self.found, at, self.label[at], shard[at], schema)
            if len(waiting):  # merge in those that sort before the end of this group
                due = pc.less_equal(waiting["key"], rows["key"][-1])
                rows = pa.concat_tables([rows, waiting.filter(due)]).sort_by("key")
                waiting = waiting.filter(pc.invert(due))
            yield rows
        if len(waiting):
            yield waiting

    @cached_property
    def _shuffled(self) -> dict[str, NDArray[np.int32]]:
        """The rows to pack, by split and in stored order."""
        found, order = self.found, self.shuffle
        live = np.where(found.reason < 0, found.split, -1)[order]
        by_split = {split: order[live == code] for code, split in enumerate(found.splits)}
        return {split: rows for split, rows in by_split.items() if len(rows)}


def _key_rows(
    found: Candidates,
    at: slice,
    label: NDArray[np.int32],
    shard: NDArray[np.int32],
    schema: pa.Schema,
) -> pa.Table:
    table = found.table[at]
    values = dict(zip(table.column_names, table.columns, strict=True))
    values.setdefault("path", values["key"])
    values["split"] = columns.named(found.split[at], found.splits)
    values["label"] = pa.array(label)
    values["shard"] = pa.array(shard, mask=shard < 0)
    values["reason"] = columns.named(found.reason[at], found.reasons)
    text = pa.large_string()
    usual = pa.array([found.details.get(reason) for reason in found.reasons], text)
    usual = usual.take(values["reason"].indices)
    values["detail"] = (
        pc.coalesce(values["detail"].cast(text), usual) if "detail" in values else usual
    )
    arrays = [values.get(name, pa.nulls(len(table))) for name in schema.names]
    return pa.table(arrays, names=schema.names).cast(schema)


def _exclusion_rows(exclusions: Exclusions, schema: pa.Schema) -> pa.Table:
    no_file = {"label": -1, "size": -1, "version": 0}
    values = {"reason": keys.EXCLUDED, "detail": keys.NOT_IN_SOURCE, **no_file}
    ordered = sorted((key, split) for split, key in exclusions)
    return pa.Table.from_pylist([{"key": k, "split": s, **values} for k, s in ordered], schema)
