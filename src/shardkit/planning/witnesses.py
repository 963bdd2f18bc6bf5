"""A few rows that stand for a whole source, so that each of its parts reads labels alike.

Some rules look at all images: is a split labelled, is -1 a class, are two names twins? Their
answers depend only on which kinds of image there are. So each part is planned together with one
image of every kind in the source, its witness, and comes to the same answers as the whole source
would. A part without a cat still knows the class, and gives the dog the same number.

A witness has the column `count`: how many images it stands for.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.errors import UsageError
from shardkit.images import DEFAULT_MAX_BYTES
from shardkit.options import PackOptions
from shardkit.planning import label_sets
from shardkit.planning.candidates import COUNT, ORDER, hash_split, units
from shardkit.planning.labels import MAX_CLASSES
from shardkit.planning.tally import kinds, lowest_of_each
from shardkit.sources import columns
from shardkit.sources.base import Exclusions


def witnesses_of(
    rows: pa.Table, options: PackOptions, exclusions: Sequence[Exclusions]
) -> pa.Table:
    """Return witnesses of these rows of an inventory, which may be witnesses themselves.

    The lowest hash of its kind is chosen, so they do not depend on how the source was listed.
    """
    order, kind = rows[ORDER].to_numpy(), kinds(_traits(rows, options, exclusions))
    chosen = lowest_of_each(kind, order)
    counts = np.zeros(len(rows), np.int64)
    counts[chosen] = np.bincount(
        kind, rows[COUNT].to_numpy() if COUNT in rows.schema.names else None
    )
    if label_sets.NAMED in rows.column_names:  # every name needs a witness, which counts for none
        lists = rows[label_sets.NAMED].combine_chunks()
        of_name = pc.list_parent_indices(lists).to_numpy()
        pair = kinds([kind[of_name], columns.codes(lists.flatten())[0]])
        chosen = np.union1d(chosen, of_name[lowest_of_each(pair, order[of_name])])
    witnesses = columns.with_column(rows.take(chosen), COUNT, pa.array(counts[chosen]))
    if len(witnesses) > MAX_CLASSES and len(pc.unique(_names(witnesses))) > MAX_CLASSES + 1:
        raise UsageError(
            f"There would be more than {MAX_CLASSES:,} classes, which is the limit. Check --labels "
            "and --label-pattern."
        )
    return witnesses


def _names(rows: pa.Table) -> Any:
    if label_sets.NAMED in rows.column_names:
        return pc.list_flatten(rows[label_sets.NAMED])
    return rows["label"] if "label" in rows.column_names else pa.array([], pa.string())


def _traits(
    rows: pa.Table, options: PackOptions, exclusions: Sequence[Exclusions]
) -> Iterator[Any]:
    """Yield, as a number for each row, all that decides its split, its label and its fate."""
    for name in ("split", "label", "reason"):
        if name in rows.column_names:
            yield columns.codes(rows[name])[0]
    yield rows["size"].to_numpy() > (options.max_image_bytes or DEFAULT_MAX_BYTES)
    if label_sets.NAMED in rows.column_names:
        yield columns.flags(rows[label_sets.NAMED].is_null())
    if options.split:
        grouped_by = "group" if options.group_column else "key"
        if options.group_pattern and grouped_by in rows.column_names:
            groups = columns.extract(rows[grouped_by], options.group_pattern)
            rows = columns.with_column(rows, "group", groups)
        yield hash_split(units(rows), options.split)
    for entries in filter(None, exclusions):
        splits: dict[str, str] = {}
        for split, key in sorted(entries):
            splits[key] = f"{splits.get(key, '')}{split},"
        at = pc.index_in(rows["key"], pa.array(list(splits), pa.large_string()))
        yield columns.codes(pa.array(splits.values()).take(at))[0]
