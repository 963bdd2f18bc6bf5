"""The audit's arithmetic: sets of records that share an image or a group, and which to drop.

It is all done on arrays, since an audit holds millions of records at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Numbers = NDArray[Any]

REASONS = ("group_leak", "leak", "conflict", "duplicate")


def split_ranks(splits: Sequence[str]) -> Numbers:
    """Rank splits by how much their records are worth keeping: test first, train last."""
    ranked = sorted(splits, key=lambda s: (s.startswith("train"), not s.startswith("test"), s))
    place = {split: rank for rank, split in enumerate(ranked)}
    return np.array([place[split] for split in splits], np.int32)


class Sets:
    """Records that share a value with another, each set's together and its best record first.

    Each array has an item per record: its row in the table, a number for the shared value, its
    split's rank and its label. The best has the lowest rank, then a label, then the first key.
    """

    def __init__(self, rows: Numbers, value: Numbers, rank: Numbers, label: Numbers) -> None:
        self.rows, self.value, self.rank, self.label = rows, value, rank, label

    @classmethod
    def sharing(cls, index_rows: pa.Table, column: str, ranks: Numbers) -> Sets:
        """Find the rows whose value in `column` is not null and occurs more than once."""
        encoded = pc.dictionary_encode(index_rows[column])
        value = np.concatenate([part.indices.fill_null(-1).to_numpy() for part in encoded.chunks])
        counts = np.bincount(value + 1)
        counts[0] = 0
        rows = np.flatnonzero(counts[value + 1] > 1)
        rank, label = (
            ranks[index_rows["split"].to_numpy()[rows]],
            index_rows["label"].to_numpy()[rows],
        )
        by = {"value": value[rows], "rank": rank, "bare": label < 0}
        table = pa.table({**by, "key": index_rows["key"].take(rows)})
        order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
        return cls(rows, value[rows], rank, label).only(order.to_numpy())

    def only(self, chosen: Numbers) -> Sets:
        return Sets(self.rows[chosen], self.value[chosen], self.rank[chosen], self.label[chosen])

    def by_split(self) -> Sets:
        """Divide each set into one for each of its splits."""
        changes = _changes(self.value) | _changes(self.rank)
        return Sets(self.rows, np.cumsum(changes), self.rank, self.label)

    @cached_property
    def first(self) -> Flags:
        """Flag the best record of each set."""
        return _changes(self.value)

    @cached_property
    def _number(self) -> Numbers:
        return np.cumsum(self.first) - 1

    def any(self, flags: Flags) -> Flags:
        """Say for each row whether any row of its set is flagged."""
        return (np.bincount(self._number, flags) > 0)[self._number]

    def outranked(self) -> Flags:
        """Flag the rows outside their set's best split."""
        return np.asarray(self.rank != self.rank[self.first][self._number])

    def in_conflict(self) -> Flags:
        """Flag the rows of sets that have two labels. An unlabelled record conflicts with none."""
        highest = np.maximum.reduceat(self.label, np.flatnonzero(self.first))
        return self.any((self.label >= 0) & (self.label != highest[self._number]))


def _changes(values: Numbers) -> Flags:
    return np.asarray(np.diff(values, prepend=-1) != 0)


def to_drop(outside_group: Flags, images: Sets) -> Numbers:
    """Return for each row the position in REASONS of why to drop it, or -1 to keep it.

    `outside_group` flags those that are not in the best split of their group. Each step looks only
    at what the earlier ones left, so no image loses its last copy by accident.
    """
    why = np.where(outside_group, REASONS.index("group_leak"), -1).astype(np.int8)
    for reason, flagged in (
        ("leak", Sets.outranked),
        ("conflict", Sets.in_conflict),
        ("duplicate", lambda sets: ~sets.first),
    ):
        images = images.only(why[images.rows] < 0)
        why[images.rows[flagged(images)]] = REASONS.index(reason)
    return why
