"""Several labels for an image, under --multi-label.

They are stored as the meta column `labels`, a sorted list of positions in the dataset's one list of
classes, and the record's single label is -1. Format 1 holds that, so any release reads it. An empty
list means none of the classes, and no list means that the image is unlabelled.

While planning, the candidates' column `labels` holds positions in their list of names instead.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format.keys import LABEL_SETS, META_PREFIX
from shardkit.planning.candidates import Candidates
from shardkit.sources import columns

NAMED = "labels"
STORED = META_PREFIX + LABEL_SETS
NO_CLASS = -2  # stands for an empty list, where -1 stands for no list


def adopt(found: Candidates, *, first_commit: bool) -> None:
    """Take the source's lists of names, or make a list of each single label."""
    if LABEL_SETS in found.meta:
        raise UsageError(
            f"--multi-label stores the labels as the meta column {LABEL_SETS}, and the source has "
            "another column of that name. Rename it, or leave it out with --meta-columns."
        )
    if NAMED in found.table.column_names:
        lists = found.table[NAMED].combine_chunks()
        rows, unlabelled = pc.list_parent_indices(lists).to_numpy(), columns.flags(lists.is_null())
        names, found.labels = columns.codes(lists.flatten())
    else:
        rows, names, unlabelled = np.arange(len(found)), found.label, found.label < 0
    if first_commit and unlabelled.all():
        raise UsageError("--multi-label was given, but no image has a label. Leave it out.")
    found.table = columns.with_column(found.table, NAMED, _lists(rows, names, unlabelled))
    found.label, found.meta = (
        np.full(len(found), -1, np.int32),
        {**found.meta, LABEL_SETS: "list<int>"},
    )


def labelled(found: Candidates, numbers: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return each image's label, given that of each name. Several go into their meta column."""
    if NAMED in found.table.column_names:
        _store(found, numbers)
    return numbers[found.label]


def _store(found: Candidates, numbers: NDArray[np.int32]) -> None:
    rows, names = pairs(found)
    lists = _lists(rows, numbers[names], columns.flags(found.table[NAMED].is_null()))
    found.table = columns.with_column(found.table, STORED, lists)


def pairs(found: Candidates) -> tuple[Any, NDArray[np.int32]]:
    """Return a row and a name's position for every label, and -1 for every unlabelled image.

    With single labels, the rows are a slice of all of them.
    """
    if NAMED not in found.table.column_names:
        return slice(None), found.label
    return spread(found.table[NAMED])


def of_row(found: Candidates, row: int) -> list[int]:
    if NAMED not in found.table.column_names:
        return [int(found.label[row])]
    return list(found.table[NAMED][row].as_py() or ())


def one_label_each(found: Candidates) -> Candidates:
    """Return the candidates with a row for every label, which is how the checks read them."""
    rows, names = pairs(found)
    if isinstance(rows, slice):
        return found
    table = found.table.select(["key"]).take(rows)
    return replace(
        found, table=table, split=found.split[rows], label=names, reason=found.reason[rows]
    )


def by_label(key_rows: pa.Table) -> pa.Table:
    """Return rows of a key table, each once for every label, or with NO_CLASS for an empty list."""
    rows, labels = spread(key_rows[STORED], empty=True)
    return columns.with_column(key_rows.drop_columns(STORED).take(rows), "label", pa.array(labels))


def spread(lists: Any, *, empty: bool = False) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Return a row and a value for every item, and -1 for every row without a list."""
    lists = lists.combine_chunks()
    lengths = pc.list_value_length(lists).fill_null(-1).to_numpy()
    bare = np.flatnonzero(lengths <= 0 if empty else lengths < 0)
    rows = np.concatenate([pc.list_parent_indices(lists).to_numpy(), bare])
    labels = np.concatenate([lists.flatten().to_numpy(), np.where(lengths[bare], -1, NO_CLASS)])
    return rows, labels.astype(np.int32)


def _lists(rows: Any, values: Any, unlabelled: NDArray[np.bool_]) -> pa.ListArray:
    """Return each row's values, sorted and each once. Negative ones are left out."""
    both = np.unique((rows[values >= 0].astype(np.int64) << 32) + values[values >= 0])
    offsets = np.append(0, np.bincount(both >> 32, minlength=len(unlabelled)).cumsum())
    items = pa.array(both & 0xFFFFFFFF)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=pa.array(unlabelled))
