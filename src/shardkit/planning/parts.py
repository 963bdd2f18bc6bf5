"""Dividing a source's rows into parts by their hashes, and the form in which the rows travel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import ShardkitError
from shardkit.format.keys import BUCKETS, META_PREFIX, part_of
from shardkit.planning.balance import shuffled
from shardkit.planning.candidates import COUNT, ORDER, Candidates, Mask, in_one_piece
from shardkit.planning.chosen import Chosen
from shardkit.sources import columns
from shardkit.sources.base import Exclusions

_CODES = ("split", "label", "reason")


class Part(NamedTuple):
    number: int
    of: int
    seed: int

    def holds(self, keys: Any) -> Mask:
        return np.asarray(part_of(columns.hashes(keys, self.seed), self.of) == self.number)

    def strangers(self, rows: pa.Table) -> pa.Table:
        """Return the rows that belong to other parts."""
        return rows.filter(part_of(rows[ORDER].to_numpy(), self.of) != self.number)


def part_count(images: int, part_images: int) -> int:
    """Return the fewest parts of whole buckets that hold about `part_images` each, or fewer."""
    return -(-BUCKETS // max(1, BUCKETS * part_images // images))


def by_bucket(digests: NDArray[np.uint64]) -> dict[int, NDArray[np.intp]]:
    """Return the rows of each bucket that has any."""
    bucket = part_of(digests, BUCKETS).astype(np.uint8)
    rows = np.split(np.argsort(bucket, kind="stable"), np.bincount(bucket).cumsum()[:-1])
    return {number: its for number, its in enumerate(rows) if len(its)}


def with_names_coded(rows: pa.Table) -> pa.Table:
    """Give the columns of names one type, whatever the source, with only the names in use."""
    for name in (*_CODES, "detail"):
        if name in rows.column_names:
            given = rows[name].combine_chunks().dictionary_encode()
            used = given.indices.dictionary_encode()
            names = given.dictionary.take(used.dictionary).cast(pa.string())
            coded = pa.DictionaryArray.from_arrays(used.indices, names)
            rows = rows.set_column(rows.column_names.index(name), name, coded)
    return rows


def without_repeats(rows: pa.Table) -> pa.Table:
    """Keep one row of a key that several pieces of a source name. Raise unless they agree."""
    digests = rows[ORDER].to_numpy()
    ordered = np.sort(digests)
    if not len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        return rows
    suspects = np.flatnonzero(np.isin(digests, repeated))
    # Sorted by detail too, so that the row which stays does not depend on the order of the pieces.
    by = [name for name in ("key", "detail") if name in rows.column_names]
    texts = pa.table({name: rows[name].take(suspects).cast(pa.large_string()) for name in by})
    suspects = suspects[pc.sort_indices(texts, [(name, "ascending") for name in by]).to_numpy()]
    keys = rows["key"].take(suspects)
    again = np.flatnonzero(columns.flags(pc.equal(keys[:-1], keys[1:])))
    compared = rows.drop_columns([n for n in ("detail", COUNT) if n in rows.column_names])
    for at in columns.slices(pa.array(again)):
        first, second = (compared.take(suspects[at.to_numpy() + n]).to_pylist() for n in (0, 1))
        for one, other in zip(first, second, strict=True):
            _refuse_conflict(one, other)
    keep = np.ones(len(rows), bool)
    keep[suspects[again + 1]] = False
    return rows.filter(keep)


def _refuse_conflict(one: dict[str, Any], other: dict[str, Any]) -> None:
    for name in one:
        if repr(one[name]) != repr(other[name]):  # as text, since NaN does not equal itself
            values = " and ".join(sorted(f"{row[name]!r:.80}" for row in (one, other)))
            raise ShardkitError(
                f"{one['key']} is listed twice with different values: its "
                f"{name.removeprefix(META_PREFIX)} is {values}. Keep one row for each image, or "
                "put all rows of an image in one file."
            )


class Packed(NamedTuple):
    """All of a `Chosen` that is not a column."""

    found: Candidates  # of no rows
    exclusions: Exclusions


def pack(chosen: Chosen) -> tuple[Packed, pa.Table]:
    found = chosen.found
    rows = found.table.drop_columns(ORDER)
    arrays = {name: getattr(found, name) for name in _CODES}
    for name, values in (arrays | {"retry": chosen.retry, "shuffle": chosen.shuffle}).items():
        rows = rows.append_column(name, pa.array(values))
    none = np.zeros(0, np.int32)
    bare = replace(found, table=None, split=none, label=none, reason=none, labels=[], warnings=[])
    return Packed(bare, chosen.exclusions), rows


def unpack(packed: Packed, tables: Iterable[pa.Table]) -> Chosen:
    rows = pa.concat_tables(tables)
    loose = dict(zip(rows.column_names, rows.columns, strict=True))
    del rows
    split, label, reason, retry, shuffle = (
        loose.pop(name).to_numpy() for name in (*_CODES, "retry", "shuffle")
    )
    table = pa.table({name: in_one_piece(loose.pop(name)) for name in list(loose)})
    found = replace(packed.found, table=table, split=split, label=label, reason=reason)
    return Chosen(found, retry, packed.exclusions, shuffle)


def united(packed: Sequence[Packed], rows: pa.Table, seed: int) -> Chosen:
    """Return what is left of all parts, as if the source had been one."""
    # The parts have the same reasons, but for a last one that only an earlier --exclude gives.
    found = max((one.found for one in packed), key=lambda found: len(found.reasons))
    exclusions = set().union(*(one.exclusions for one in packed))
    rows = rows.sort_by([("key", "ascending"), ("split", "ascending")])
    shuffle = pa.array(shuffled(columns.hashes(rows["key"], seed)))
    return unpack(Packed(found, exclusions), [columns.with_column(rows, "shuffle", shuffle)])
