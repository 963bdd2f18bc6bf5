"""A source's images in key order, each with its split and class, and marked if it is left out.

Sorting makes the plan independent of the order of the listing. Splits, labels and reasons are held
as small integers beside the table, since a source can have a hundred million rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from shardkit.errors import UsageError
from shardkit.format.index import MAX_GROUP_BYTES
from shardkit.format.keys import ANY_SPLIT, META_PREFIX
from shardkit.images import DEFAULT_MAX_BYTES
from shardkit.options import PackOptions
from shardkit.planning.recorded_options import recorded
from shardkit.planning.tally import Keys
from shardkit.sources import columns
from shardkit.sources.base import TRAINING, Inventory
from shardkit.text import counted, format_size, some

Mask = NDArray[np.bool_]

ORDER = "order"  # the column of the keys' seeded hashes, which give the shuffle and the parts
COUNT = "count"  # how many images a row stands for, where that is not one: see witnesses.py

# Never change it: an image must keep its split across releases. It is no likely --seed, because the
# same seed would tie an image's place in the shuffle to its split.
_SPLIT_SEED = 0x53504C4954


@dataclass
class Candidates:
    """Row n of `table` and item n of each array describe the same image.

    `split`, `label` and `reason` are positions in the lists beside them, or -1.
    """

    table: pa.Table
    split: NDArray[np.int32]
    splits: list[str]
    label: NDArray[np.int32]
    labels: list[str]
    reason: NDArray[np.int32]
    reasons: list[str]
    meta: dict[str, str]  # the type of each meta column
    details: dict[str, str] = field(default_factory=dict)  # by reason, for rows without a `detail`
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.split)

    def keys(self, rows: Mask, limit: int = 4) -> list[str]:
        return list(self.table["key"].take(np.flatnonzero(rows)[:limit]).to_pylist())

    def counts(self) -> NDArray[np.int64]:
        """Return how many images each row stands for."""
        if COUNT not in self.table.column_names:
            return np.broadcast_to(np.int64(1), len(self))
        return np.asarray(self.table[COUNT].fill_null(1).to_numpy())

    def few(self, rows: Mask) -> Keys:
        return Keys(int(self.counts()[rows].sum()), tuple(self.keys(rows)))

    def leave_out(self, rows: Mask, reason: str, detail: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)
        self.reason[rows] = self.reasons.index(reason)
        self.details[reason] = detail

    def left_out_as(self, reason: str) -> Mask:
        return np.asarray(
            self.reason == (self.reasons.index(reason) if reason in self.reasons else -2)
        )

    def keep(self, rows: Mask) -> None:
        if not rows.all():
            self.table = self.table.filter(rows)
            self.split, self.label = self.split[rows], self.label[rows]
            self.reason = self.reason[rows]

    def fingerprint(self) -> str:
        """Digest what the source says of each image, apart from the state of its file."""
        digest = xxhash.xxh3_128(repr((self.splits, self.labels)).encode())
        digest.update(self.split.tobytes() + self.label.tobytes())
        # Of an image that came as bytes, `version` is the hash.
        content = ["version"] if "holder" in self.table.column_names else []
        for name in sorted(self.table.column_names):
            if name in ("key", "group", "labels", *content) or name.startswith(META_PREFIX):
                for part in columns.slices(self.table[name]):
                    digest.update(repr((name, part.to_pylist())).encode())
        return digest.hexdigest()


def candidates_of(inventory: Inventory, options: PackOptions) -> Candidates:
    """Take over the inventory's table, so that each column is freed as soon as it is sorted."""
    table, inventory.table = inventory.table, None
    if options.group_pattern:
        table = columns.with_column(table, "group", _groups(table, options))
    if "group" in table.column_names:
        _refuse_long_groups(table)
    named = {}
    for name in ("split", "label", "reason"):
        absent = np.full(len(table), -1, np.int32), list[str]()
        named[name] = columns.codes(table[name]) if name in table.column_names else absent
    table = table.drop_columns([name for name in named if name in table.column_names])
    named["split"] = _splits(table, *named["split"], options)

    unsorted = dict(zip(table.column_names, table.columns, strict=True))
    del table
    unsorted["key"] = in_one_piece(unsorted["key"])
    order = _key_order(unsorted["key"], named["split"][0])
    ordered = {name: in_one_piece(unsorted.pop(name)).take(order) for name in list(unsorted)}
    (split, splits), (label, labels), (reason, reasons) = (
        (numbers[order], names) for numbers, names in named.values()
    )
    table = with_order(pa.table(ordered), options)
    found = Candidates(table, split, splits, label, labels, reason, reasons, inventory.meta)
    found.warnings = list(inventory.warnings)
    _refuse_repeated_keys(found)
    _leave_out_unplaced(found, options)
    _leave_out_unlabelled(found, options)
    limit = options.max_image_bytes or DEFAULT_MAX_BYTES
    found.leave_out(
        (found.table["size"].to_numpy() > limit) & (found.reason < 0),
        "too_large",
        f"the file is over {format_size(limit)}; raise --max-image-bytes to pack it",
    )
    return found


def with_order(table: pa.Table, options: PackOptions) -> pa.Table:
    if ORDER in table.column_names:
        return table
    digests = columns.hashes(table["key"], recorded(options)["seed"])
    return table.append_column(ORDER, pa.array(digests))


def named_rows(
    found: Candidates, entries: set[tuple[str, str]]
) -> tuple[Mask, set[tuple[str, str]]]:
    """Return the images that (split, key) entries name, and the entries that name none."""
    keys = pa.array([key for _, key in entries], pa.large_string())
    rows = np.flatnonzero(columns.flags(pc.is_in(found.table["key"], keys)))
    hit, unused = np.zeros(len(found), bool), set(entries)
    for row, key in zip(rows, found.table["key"].take(rows).to_pylist(), strict=True):
        if matching := {(found.splits[found.split[row]], key), (ANY_SPLIT, key)} & entries:
            hit[row] = True
            unused -= matching
    return hit, unused


def in_one_piece(column: Any) -> pa.Array:
    """Return a column in one piece, and give the memory of earlier copies back to the system."""
    if isinstance(column, pa.ChunkedArray):
        column = column.unify_dictionaries()
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    pa.default_memory_pool().release_unused()
    return column


def _key_order(keys: pa.Array, split: NDArray[np.int32]) -> NDArray[np.uint64]:
    by = [("key", "ascending"), ("split", "ascending")]
    return np.asarray(pc.sort_indices(pa.table({"key": keys, "split": split}), sort_keys=by))


def _refuse_long_groups(table: pa.Table) -> None:
    long = pc.greater(pc.binary_length(table["group"].cast(pa.large_string())), MAX_GROUP_BYTES)
    if keys := table["key"].filter(long)[:4].to_pylist():
        raise UsageError(
            f"The group of {some(keys)} is longer than {MAX_GROUP_BYTES:,} bytes. Give "
            "--group-column a column of ids."
        )


def _groups(table: pa.Table, options: PackOptions) -> pa.ChunkedArray:
    assert options.group_pattern
    texts = table["group" if options.group_column else "key"]
    groups = columns.extract(texts, options.group_pattern)
    if unmatched := texts.filter(groups.is_null()).drop_null()[:4].to_pylist():
        raise UsageError(
            f"--group-pattern finds no group in {some(unmatched)}. Every image needs one, or "
            "related images could land in different splits."
        )
    return groups


def _splits(
    table: pa.Table, split: NDArray[np.int32], names: list[str], options: PackOptions
) -> tuple[NDArray[np.int32], list[str]]:
    """Apply --split-name or --split to the splits that the source gave."""
    if options.split_name or not names:
        split, names = np.zeros(len(table), np.int32), [options.split_name or "train"]
    if not options.split:
        return split, names
    training = [number for number, name in enumerate(names) if name in TRAINING]
    clash = sorted(set(names) & set(options.split) - set(TRAINING))
    if not training or (clash and not options.append):
        raise UsageError(
            f"--split divides the training images, but the source has its own split "
            f"{some(clash or names)}. Leave --split out, or name only splits that the source lacks."
        )
    if options.stratify:  # which divides them once the labels are final
        return split, names
    dealt = hash_split(units(table), options.split) + len(names)
    split = np.where(np.isin(split, training), dealt, split)
    return columns.codes(columns.named(split, [*names, *options.split]))


def units(table: pa.Table) -> Any:
    """Return what --split deals out for each row: its group, or else its key."""
    if "group" in table.column_names:
        return pc.coalesce(table["group"].cast(pa.large_string()), table["key"])
    return table["key"]


def split_hashes(texts: Any) -> NDArray[np.uint64]:
    return columns.hashes(texts, _SPLIT_SEED)


def hash_split(texts: Any, shares: Mapping[str, float]) -> NDArray[np.intp]:
    """Return each text's position in `shares`. It depends on nothing else, so it never changes."""
    fraction = (split_hashes(texts) >> np.uint64(11)) / 2.0**53
    return np.cumsum(list(shares.values()))[:-1].searchsorted(fraction, side="right")


def _refuse_repeated_keys(found: Candidates) -> None:
    keys = found.table["key"]
    if len(found) > 1:
        repeated = columns.flags(pc.equal(keys[:-1], keys[1:])) & (np.diff(found.split) == 0)
        if repeated.any():
            raise UsageError(
                f"One split would hold {some(found.keys(repeated))} twice. Keep the source's "
                "splits apart, without --split-name."
            )


def _leave_out_unplaced(found: Candidates, options: PackOptions) -> None:
    loose = found.split < 0
    if loose.any():
        found.split[loose] = next((n for n, s in enumerate(found.splits) if s in TRAINING), 0)
        found.leave_out(loose, "no_split", "it is in none of the source's splits")
        found.warnings.append(
            f"Skipped {counted(found.few(loose).count, 'image')} outside the splits "
            f"{some(found.splits)}: {some(found.keys(loose))}."
        )


def _leave_out_unlabelled(found: Candidates, options: PackOptions) -> None:
    """In a labelled split, a record without a label would train as class -1."""
    has_labels = found.labels or "labels" in found.table.column_names
    if options.label_pattern and not has_labels and not options.append:
        keys = some(found.keys(np.ones(len(found), bool)))
        raise UsageError(f"--label-pattern matches nothing. The keys look like {keys}.")
    labelled = np.zeros(len(found.splits), bool)
    labelled[found.split[found.label >= 0]] = True
    loose = labelled[found.split] & (found.label < 0) & (found.reason < 0)
    if loose.any():
        why = "--label-pattern finds no label" if options.label_pattern else "not in a class folder"
        found.leave_out(loose, "no_label", why)
        found.warnings.append(
            f"Skipped {counted(found.few(loose).count, 'image')} without a label beside labelled "
            f"ones ({why}): {some(found.keys(loose))}."
        )
