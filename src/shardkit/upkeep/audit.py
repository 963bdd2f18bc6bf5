"""`audit`: duplicates, leaks between splits, conflicting labels and tiny classes, from indexes."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from shardkit.errors import ShardkitError
from shardkit.format.manifest import Manifest
from shardkit.progress import Progress, reporting
from shardkit.reading.manifests import load_manifest
from shardkit.sources import columns
from shardkit.sources.base import TRAINING
from shardkit.stages.job import Location
from shardkit.storage import Access, open_store
from shardkit.upkeep.duplicate_sets import REASONS, Flags, Numbers, Sets, split_ranks, to_drop
from shardkit.upkeep.index_rows import (
    class_name,
    every_label,
    every_shard,
    index_tables,
    with_lists_numbered,
)
from shardkit.upkeep.outputs import checked_output, write_output
from shardkit.upkeep.regrouping import Regroup, in_memory, regrouping

COLUMNS = ("key", "label", "content_hash", "group")
MAX_RECORDS = 4_000_000_000  # in a thousand parts
SMALL_CLASS = 10

_FAULTS = ("leaks", "group_leaks", "conflicts", "duplicates")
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
            f"{store.url} has {records:,} records, and an audit takes up to {MAX_RECORDS:,}. "
            "Query index/*.parquet with DuckDB instead."
        )
    with reporting(progress) as display, regrouping(records) as regroup:
        auditor = _Auditor(manifest, regroup, display)
        tables = index_tables(store, manifest, every_shard(manifest), COLUMNS, display, regroup)
        judged = auditor.judge(tables, records)
        if out:
            lines = (text for part in judged for text in _exclusions(manifest, *part))
            write_output(out, lines, access)
        else:
            deque(judged, maxlen=0)
    return auditor.result(store.url)


def audit_rows(path: str, manifest: Manifest, index_rows: pa.Table) -> tuple[Audit, Numbers]:
    """Return the findings, and for each row why to drop it: a position in REASONS, or -1."""
    auditor = _Auditor(manifest, in_memory, Progress())
    [(_, why)] = auditor.judge([index_rows], len(index_rows))
    return auditor.result(path), why


class _Fault:
    """The sets of records that have one fault, added up over the parts."""

    def __init__(self, manifest: Manifest) -> None:
        self._splits, self._name = list(manifest.splits), partial(class_name, manifest)
        self._count = self._records = 0
        self._largest: list[tuple[int, list[Member]]] = []

    def add(self, index_rows: pa.Table, sets: Sets, flagged: Flags) -> None:
        sets = sets.only(flagged)
        bounds = np.append(np.flatnonzero(sets.first), len(sets.rows))
        for number in np.argsort(-np.diff(bounds), kind="stable")[:_EXAMPLES]:
            one = sets.only(np.arange(bounds[number], bounds[number + 1]))
            rows = (index_rows.slice(row, 1).to_pylist()[0] for row in _examples_of(one))
            members = [
                Member(self._splits[r["split"]], r["position"], r["key"], self._name(r), r["group"])
                for r in rows
            ]
            self._largest.append((len(one.rows), members))
        self._largest = sorted(self._largest, key=lambda example: -example[0])[:_EXAMPLES]
        self._count += len(bounds) - 1
        self._records += len(sets.rows)

    def finding(self) -> Finding:
        return Finding(self._count, self._records, [members for _, members in self._largest])


class _Auditor:
    """Takes the records a part at a time: first those of one group together, then of one image."""

    def __init__(self, manifest: Manifest, regroup: Regroup, display: Progress) -> None:
        self._manifest, self._regroup, self._display = manifest, regroup, display
        self._ranks = split_ranks(list(manifest.splits))
        self._faults = {name: _Fault(manifest) for name in _FAULTS}
        self._records = self._to_drop = 0
        self._by_class = np.zeros((2, len(manifest.classes)), np.int64)  # overall, and in train

    def judge(self, tables: Iterable[pa.Table], records: int) -> Iterator[tuple[pa.Table, Numbers]]:
        """Yield each part's rows, and why to drop them. `result` is ready after the last."""
        marked = map(self._judge_groups, filter(len, self._regroup(tables, "group")))
        for rows in filter(len, self._regroup(marked, "content_hash")):
            if not self._records:
                self._display.stage("Comparing", records, "records")
            yield rows, self._judge_images(with_lists_numbered(rows))
            self._display.advance(len(rows))

    def _judge_groups(self, rows: pa.Table) -> pa.Table:
        rows = with_lists_numbered(rows)
        groups = Sets.sharing(rows, "group", self._ranks)
        self._faults["group_leaks"].add(rows, groups, groups.any(groups.outranked()))
        outside = np.zeros(len(rows), bool)
        outside[groups.rows[groups.outranked()]] = True
        return rows.append_column("outside_group", pa.array(outside))

    def _judge_images(self, rows: pa.Table) -> Numbers:
        images = Sets.sharing(rows, "content_hash", self._ranks)
        within = images.by_split()
        self._faults["leaks"].add(rows, images, images.any(images.outranked()))
        self._faults["conflicts"].add(rows, images, images.in_conflict())
        self._faults["duplicates"].add(rows, within, within.any(~within.first))
        label, split = every_label(rows)
        trains = np.array([name in TRAINING for name in self._manifest.splits])[split]
        for counts, counted in zip(self._by_class, (True, trains), strict=True):
            counts += np.bincount(label[counted & (label >= 0)], minlength=len(counts))
        why = to_drop(columns.flags(rows["outside_group"]), images)
        self._records += len(rows)
        self._to_drop += int((why >= 0).sum())
        return why

    def result(self, path: str) -> Audit:
        found = {name: fault.finding() for name, fault in self._faults.items()}
        return Audit(
            ok=not (found["leaks"].count or found["group_leaks"].count),
            path=path,
            version=self._manifest.version,
            records=self._records,
            small_classes=_small_classes(self._manifest, *self._by_class),
            to_drop=self._to_drop,
            **found,
        )


def _examples_of(one: Sets) -> list[int]:
    """Choose a few rows of a set, first those that bring another split or label."""
    firsts = [np.sort(np.unique(by, return_index=True)[1]) for by in (one.rank, one.label)]
    order = np.concatenate([*firsts, np.arange(min(len(one.rows), _MEMBERS))])
    return list(dict.fromkeys(one.rows[order].tolist()))[:_MEMBERS]


def _small_classes(manifest: Manifest, overall: Numbers, trained: Numbers) -> dict[str, int]:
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
