"""What one part of a source holds, in counts, sums and a few examples. Tallies add up.

All that concerns a whole run is decided from the sum of its parts' tallies, so no task needs more
rows than those of its own part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add, or_
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.text import some

T = TypeVar("T", "Keys", int, Counter[str], set[int])

_EXAMPLES = 4  # one more than a message shows, so that it knows when to end in "..."


@dataclass(frozen=True)
class Keys:
    """Some images: how many they are, and the first few keys."""

    count: int = 0
    first: tuple[str, ...] = ()

    @classmethod
    def of(cls, keys: Sequence[str]) -> Keys:
        return cls(len(keys), tuple(sorted(keys)[:_EXAMPLES]))

    def __add__(self, other: Keys) -> Keys:
        return Keys(self.count + other.count, Keys.of(self.first + other.first).first)

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        return some(self.first)


class Sample(NamedTuple):
    key: str
    split: str
    labels: list[int]  # positions in the source's list of names


@dataclass(frozen=True, kw_only=True)
class Tally:
    # A row for each split, label and reason that occur together, with the first key and a count.
    # They are positions in the candidates' lists, which are the same in every part.
    census: pa.Table
    rows: int  # of the key table, apart from those that stand for no file
    to_pack: Counter[str]  # by split
    images: Counter[str]  # by split: those that the limit on skips is a share of
    skipped: dict[str, Counter[str]]  # by split and reason: new ones, left out without being read
    examples: list[tuple[str, str]]  # the key and reason of a few of these
    known: int  # images that earlier commits dealt with, and this one leaves alone
    samples: list[Sample]
    rare_extensions: set[str]
    unused_exclusions: Keys
    differences: dict[str, Keys] = field(default_factory=dict)  # see comparison.py
    stored_labels: dict[str, set[int]] = field(default_factory=dict)  # by split

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            census=census_of(pa.concat_tables([self.census, other.census]).sort_by("key")),
            rows=self.rows + other.rows,
            to_pack=self.to_pack + other.to_pack,
            images=self.images + other.images,
            skipped=_joined(self.skipped, other.skipped),
            examples=sorted(self.examples + other.examples)[:_EXAMPLES],
            known=self.known + other.known,
            samples=self.samples or other.samples,
            rare_extensions=self.rare_extensions | other.rare_extensions,
            unused_exclusions=self.unused_exclusions + other.unused_exclusions,
            differences=_joined(self.differences, other.differences),
            stored_labels=_joined(self.stored_labels, other.stored_labels),
        )

    def skip_counts(self) -> dict[str, dict[str, int]]:
        return {split: dict(sorted(n.items())) for split, n in sorted(self.skipped.items())}

    def example_lines(self) -> list[str]:
        return [f"{key}: {reason}" for key, reason in self.examples[:3]]


def _joined(one: Mapping[str, T], other: Mapping[str, T]) -> dict[str, T]:
    both = {**one, **other}
    for name in one.keys() & other.keys():
        join: Any = or_ if isinstance(one[name], set) else add
        both[name] = join(one[name], other[name])
    return both


def census_of(rows: pa.Table) -> pa.Table:
    """Return the first row of each split, label and reason, with the sum of their counts."""
    kind = kinds(rows[name].to_numpy() for name in ("split", "label", "reason"))
    first = lowest_of_each(kind, np.arange(len(rows)))
    counts = np.bincount(kind, rows["count"].to_numpy()).astype(np.int64)
    return rows.drop_columns("count").take(first).append_column("count", pa.array(counts))


def kinds(codes: Iterable[NDArray[Any]]) -> NDArray[np.int32]:
    """Number the combinations of these columns of small integers, as they first occur."""
    combined: Any = 0
    for column in codes:
        combined = combined * (int(column.max(initial=0)) + 2) + (column.astype(np.int64) + 1)
    return np.asarray(pc.dictionary_encode(pa.array(combined)).indices.to_numpy())


def lowest_of_each(kind: NDArray[np.int32], rank: NDArray[Any]) -> NDArray[np.intp]:
    """Return for each kind a row that has its lowest rank."""
    lowest = np.full(kind.max(initial=-1) + 1, rank.max(initial=0), rank.dtype)
    np.minimum.at(lowest, kind, rank)
    rows = np.flatnonzero(rank == lowest[kind])
    return rows[np.unique(kind[rows], return_index=True)[1]]
