"""`audit`: duplicates, leaks between splits, conflicting labels and tiny classes, from indexes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardkit.errors import ShardkitError
from shardkit.format.manifest import Manifest
from shardkit.progress import reporting
from shardkit.reading.manifests import load_manifest
from shardkit.sources import columns
from shardkit.sources.base import TRAINING
from shardkit.stages.job import Location
from shardkit.storage import Access, open_store
from shardkit.upkeep.duplicate_sets import REASONS, Flags, Numbers, Sets, split_ranks, to_drop
from shardkit.upkeep.index_rows import class_name, every_label, every_shard, read_index_rows
from shardkit.upkeep.outputs import checked_output, write_output

COLUMNS = ("key", "label", "content_hash", "group")
MAX_RECORDS = 100_000_000
SMALL_CLASS = 10

_EXAMPLES = 100
_MEMBERS = 10


@dataclass(frozen=True)
class Member:
    """A record that a finding is about: `dataset[split][position]`."""

    split: str
    position: int
    key: str
    class_name: str | None
    group: str | None


@dataclass(frozen=True)
class Finding:
    """How many images or groups have one fault, the records involved, and up to 100 examples."""

    count: int
    records: int
    examples: list[list[Member]]


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What `audit` found. It is `ok` unless an image or a group is in two splits."""

    ok: bool
    path: str
    version: int
    records: int
    leaks: Finding
    group_leaks: Finding
    conflicts: Finding
    duplicates: Finding
    small_classes: dict[str, int]  # records in `train`, or in all splits if it has no labels
    to_drop: int


def audit(
    dest: Location,
    *,
    write_exclude: Location | None = None,
    anonymous: bool = False,
    billing_project: str | None = None,
    progress: bool = False,
) -> Audit:
    """Find identical images, groups in two splits and very small classes. No shard is read.

    `write_exclude` names a file to fill with the records to drop, for `pack(..., exclude=FILE)`.
    """
    access = Access(anonymous, billing_project)
    store = open_store(dest, access)
    manifest = load_manifest(store)
    out = None if write_exclude is None else checked_output(write_exclude, store, manifest)
    records = sum(shard.records for shards in manifest.splits.values() for shard in shards)
    if records > MAX_RECORDS:
        raise ShardkitError(
            f"{store.url} has {records:,} records, and an audit holds up to {MAX_RECORDS:,} in "
            "memory. Query index/*.parquet with DuckDB instead."
        )
    with reporting(progress) as display:
        index_rows = read_index_rows(store, manifest, every_shard(manifest), COLUMNS, display)
        display.stage("Comparing")
        result, why = audit_rows(store.url, manifest, index_rows)
    if out:
        write_output(out, _exclusions(manifest, index_rows, why), access)
    return result


def audit_rows(path: str, manifest: Manifest, index_rows: pa.Table) -> tuple[Audit, Numbers]:
    """Return the findings, and for each row why to drop it: a position in REASONS, or -1."""
    ranks = split_ranks(list(manifest.splits))
    images = Sets.sharing(index_rows, "content_hash", ranks)
    groups = Sets.sharing(index_rows, "group", ranks)
    within = images.by_split()

    def finding(sets: Sets, flagged: Flags) -> Finding:
        return _finding(manifest, index_rows, sets.only(flagged))

    leaks, group_leaks = (finding(sets, sets.any(sets.outranked())) for sets in (images, groups))
    why = to_drop(len(index_rows), images, groups)
    result = Audit(
        ok=not (leaks.count or group_leaks.count),
        path=path,
        version=manifest.version,
        records=len(index_rows),
        leaks=leaks,
        group_leaks=group_leaks,
        conflicts=finding(images, images.in_conflict()),
        duplicates=finding(within, within.any(~within.first)),
        small_classes=_small_classes(manifest, index_rows),
        to_drop=int((why >= 0).sum()),
    )
    return result, why


def _finding(manifest: Manifest, index_rows: pa.Table, sets: Sets) -> Finding:
    bounds = np.append(np.flatnonzero(sets.first), len(sets.rows))
    splits, name = list(manifest.splits), partial(class_name, manifest)
    examples = []
    for number in np.argsort(-np.diff(bounds), kind="stable")[:_EXAMPLES]:
        one = sets.only(np.arange(bounds[number], bounds[number + 1]))
        rows = (index_rows.slice(row, 1).to_pylist()[0] for row in _examples_of(one))
        examples.append(
            [Member(splits[r["split"]], r["position"], r["key"], name(r), r["group"]) for r in rows]
        )
    return Finding(len(bounds) - 1, len(sets.rows), examples)


def _examples_of(one: Sets) -> list[int]:
    """Choose a few rows of a set, first those that bring another split or label."""
    firsts = [np.sort(np.unique(by, return_index=True)[1]) for by in (one.rank, one.label)]
    order = np.concatenate([*firsts, np.arange(min(len(one.rows), _MEMBERS))])
    return list(dict.fromkeys(one.rows[order].tolist()))[:_MEMBERS]


def _small_classes(manifest: Manifest, index_rows: pa.Table) -> dict[str, int]:
    (label, split), size = every_label(index_rows), len(manifest.classes)
    trains = np.array([name in TRAINING for name in manifest.splits])
    in_train = trains[split]
    overall = np.bincount(label[label >= 0], minlength=size)
    trained = np.bincount(label[in_train & (label >= 0)], minlength=size)
    counts = trained if trained.any() else overall
    # A class with no record anywhere is a placeholder, such as `background`.
    small = np.flatnonzero((overall > 0) & (counts < SMALL_CLASS))
    ranked = small[np.argsort(counts[small], kind="stable")]
    return {manifest.classes[number]: int(counts[number]) for number in ranked}


def _exclusions(manifest: Manifest, index_rows: pa.Table, why: Numbers) -> Iterator[bytes]:
    table = index_rows.select(["split", "key"]).append_column("why", pa.array(why)).filter(why >= 0)
    splits, quoted = list(manifest.splits), json.JSONEncoder().encode
    for part in columns.slices(table.sort_by([("split", "ascending"), ("key", "ascending")])):
        yield "".join(
            f'{{"key": {quoted(key)}, "split": "{splits[split]}", "reason": "{REASONS[code]}"}}\n'
            for split, key, code in zip(*part.to_pydict().values(), strict=True)
        ).encode()
