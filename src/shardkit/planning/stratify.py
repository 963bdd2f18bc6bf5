"""--split with --stratify: the same shares in every class, however small the class is.

A hash of the key alone leaves a class of ten images without any in a tenth, one time in three. Here
each class is dealt out by count, in the order of those hashes. What is dealt is a group, or an
image without one, and it counts for its rarest class.

A count depends on the other images, so an append cannot work it out afresh. Whatever an earlier
commit has placed stays where it is, and the new images fill up the splits that are short.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.format.keys import NOT_IN_SOURCE
from shardkit.planning.candidates import Candidates, hash_split, split_hashes, units
from shardkit.sources import columns
from shardkit.sources.base import TRAINING
from shardkit.text import some

Counts = NDArray[np.int64]


def divide(
    found: Candidates,
    rows: Any,
    labels: NDArray[np.int32],
    stored: Sequence[pa.Table],
    shares: Mapping[str, float],
) -> None:
    """Deal out the training images. The image `rows[n]` has the label `labels[n]`.

    `stored` are rows of the key tables, one for each label of an image.
    """
    names, rows = list(shares), np.arange(len(found))[rows]
    divided = np.isin(found.split, [n for n, name in enumerate(found.splits) if name in TRAINING])
    counted = divided & (found.reason < 0)
    old = [batch.filter(_placed(batch, names)) for batch in stored]
    texts = [units(table) for table in (found.table, *old)]
    coded = pc.dictionary_encode(pa.concat_arrays([text.combine_chunks() for text in texts]))
    unit, old_unit = np.split(coded.indices.to_numpy(), [len(found)])

    def of_old(values: Any) -> Any:
        return np.concatenate([np.zeros(0, int), *(values(batch).to_numpy() for batch in old)])

    place = np.full(len(coded.dictionary), -1)
    place[old_unit] = of_old(lambda batch: pc.index_in(batch["split"], pa.array(names)))
    packed = of_old(lambda batch: batch["shard"].is_valid()).astype(bool)
    fresh = counted[rows] & (place[unit[rows]] < 0)
    members = np.concatenate([unit[rows[fresh]], old_unit[packed]])
    classes = np.concatenate([labels[fresh], of_old(lambda batch: batch["label"])[packed]])
    stratum = _rarest(len(place), members, classes)

    active = np.union1d(unit[counted], old_unit[packed])
    hashes = split_hashes(coded.dictionary.take(active))
    active = active[np.lexsort((hashes, stratum[active]))]
    # What rounding has kept from each split so far, so that not every class rounds the same way.
    owed, share = np.zeros(len(names)), np.array(list(shares.values()))
    for peers in np.split(active, np.flatnonzero(np.diff(stratum[active])) + 1):
        new = peers[place[peers] < 0]
        held = np.bincount(place[peers] + 1, minlength=len(names) + 1)[1:]
        more = allot(len(new), held, shares, owed)
        place[new] = np.repeat(np.arange(len(names)), more)
        owed += share * len(peers) - held - more
    if empty := [name for n, name in enumerate(names) if len(active) and n not in place]:
        found.warnings.append(f"There are too few images or groups to put any in {some(empty)}.")
    left_out = np.flatnonzero(place < 0)  # they only need a split to be named in
    place[left_out] = hash_split(coded.dictionary.take(left_out), shares)
    split = np.where(divided, place[unit] + len(found.splits), found.split)
    found.split, found.splits = columns.codes(columns.named(split, [*found.splits, *names]))


def allot(count: int, held: Counts, shares: Mapping[str, float], owed: Any = 0) -> Counts:
    """Return how many of `count` more each split gets. No split stays empty if it can be helped."""
    share = np.array(list(shares.values()))
    due = share * (held.sum() + count)
    total = np.maximum(held, np.floor(due + 1e-9).astype(np.int64))
    if held.sum() + count >= len(share):
        total = np.maximum(total, 1)
    elif count:  # the class is at least in the largest split, which is the one that trains
        total[share.argmax()] = max(total[share.argmax()], 1)
    while (missing := held.sum() + count - total.sum()) != 0:
        if missing > 0:
            total[np.where(total < due, due - total + owed, -np.inf).argmax()] += 1
        else:  # take from the fullest split, and its last one only if no other has any to give
            total[
                np.where(total > held, total - due + total.sum() * (total > 1), -np.inf).argmax()
            ] -= 1
    return np.asarray(total - held)


def _placed(key_rows: pa.Table, splits: list[str]) -> NDArray[np.bool_]:
    no_file = columns.flags(pc.equal(key_rows["detail"], NOT_IN_SOURCE))
    return columns.flags(pc.is_in(key_rows["split"], pa.array(splits))) & ~no_file


def _rarest(count: int, members: Any, classes: Any) -> Counts:
    """Return a number for the rarest class of each unit. Those without a label share the last."""
    members, classes = members[classes >= 0], classes[classes >= 0]
    rank = np.bincount(classes).argsort(kind="stable").argsort()
    rarest = np.full(count, len(rank), np.int64)
    np.minimum.at(rarest, members, rank[classes])
    return rarest
