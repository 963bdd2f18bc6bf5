"""The commit stage: check the receipts, decide to commit or to abort, and carry the decision out.

This module works out what the commit holds. `commit/protocol.py` makes it happen exactly once.
"""

from __future__ import annotations

import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardkit.commit.derived import left_out
from shardkit.commit.protocol import CommitProtocol, State
from shardkit.commit.work_files import (
    PendingCommit,
    Plan,
    Receipt,
    attempts_folder,
    folder_of,
    receipt_name,
    unique,
)
from shardkit.errors import (
    Conflict,
    DamagedDataset,
    NotFound,
    ShardkitError,
    StorageError,
)
from shardkit.format import annotation_columns, keys, layout
from shardkit.format.manifest import Commit, KeyTable, Manifest, Shard
from shardkit.planning import label_sets
from shardkit.planning.class_checks import LABEL_COLUMNS, classes_lost_to_skips
from shardkit.planning.selection import stale_meta_warning
from shardkit.reading.key_tables import key_batches
from shardkit.reading.manifests import find_manifest, load_manifest
from shardkit.sources import columns
from shardkit.stages.endings import check_limit, nothing_packed, unrecorded, up_to_date
from shardkit.stages.job import Run
from shardkit.stages.plan_files import draws_on
from shardkit.stages.summary import Summary, summary_of
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead
from shardkit.text import some
from shardkit.writing.shard_builder import SUFFIXES, Built, Skip
from shardkit.writing.sinks import write_key_table

_PARTS_AT_ONCE = 4


class _Done(NamedTuple):
    """A receipt without its skips, which are read again for one part of the key table at a time."""

    stem: str
    shard: Shard
    converted: dict[str, int]
    skipped: Counter[str]  # by reason; not those that an earlier commit skipped too
    skipped_again: int
    examples: list[str]


def commit(run: Run) -> Summary:
    """Commit the run's plan, whose tasks have all run, and return what the run did."""
    if run.summary:
        return replace(run.summary, seconds=time.time() - run.started)
    assert run.plan
    protocol, pending = CommitProtocol(run.job.store), None
    if not protocol.has_decision(run.plan):
        try:
            pending = _decide(protocol, run, run.plan)
        except (StorageError, DamagedDataset):
            if not protocol.has_decision(run.plan):  # otherwise another run got there first
                raise
    if not pending and protocol.state_of(run.plan) is State.ABORTED:
        return _end_aborted(protocol, run, run.plan)
    manifest = protocol.publish(run.plan, pending)
    summary = summary_of(run.job.dest, manifest, run.version, time.time() - run.started)
    return replace(summary, reading=run.reading)


def _decide(protocol: CommitProtocol, run: Run, plan_id: str) -> PendingCommit | None:
    """Give the plan its decision. Return what to publish, if it was this run that decided so."""
    store = protocol.store
    if (plan := protocol.cached_plan(plan_id)) is None:
        raise NotFound(f"{store.locate(folder_of(plan_id))} was deleted. Run the command again.")
    receipts = _receipts(protocol, plan)
    skipped = _skip_counts(plan, receipts)
    examples = plan.examples + list(islice((e for done in receipts for e in done.examples), 3))
    base = find_manifest(store)
    protocol.check_base(base, plan.version, plan.dataset)
    if not any(receipt.shard.records for receipt in receipts):
        reason: dict[str, Any] = {"error": str(nothing_packed(skipped, examples))}
        if base and not plan.images:  # it only tried earlier skips again, and they failed again
            known, warnings = _considered(plan), plan.warnings + unrecorded(plan.options)
            reason = {"ignored": plan.ignored, "known": known, "warnings": warnings}
        protocol.abort(plan.id, reason)
        return None
    check_limit(plan.images, skipped, examples, run.options)
    pending = _pending_commit(store, plan, base, receipts)
    _check_names_are_free(store, pending)
    return pending if protocol.decide(pending) else None


def _end_aborted(protocol: CommitProtocol, run: Run, plan: str) -> Summary:
    """End an aborted plan in the same way, whichever run or retry gets here."""
    protocol.abort(plan)  # deletes what a late task has written since
    reason = protocol.abort_reason(plan)
    if "known" in reason:  # an abort with counts, and not an error, means that nothing was new
        return up_to_date(run, load_manifest(protocol.store).at(run.version - 1), **reason)
    raise ShardkitError(
        reason.get("error")
        or f"Another run discarded this one's work in {run.job.dest}, as --restart does. Nothing "
        "was committed from it."
    )


def _check_names_are_free(store: Store, pending: PendingCommit) -> None:
    """Look before the decision, after which a name that is taken would block the dataset."""
    folders, files = ("", "index", "keys"), partial(store.files, recursive=False)
    present = set[str]().union(*map_ahead(files, folders, threads=3 if store.remote else 1))
    if taken := sorted(present.intersection(target for _, target in pending.moves)):
        raise Conflict(
            f"{store.url} holds files that are not part of the dataset under names that it needs: "
            f"{some(taken)}. Move them away and run the same command again."
        )


def _considered(plan: Plan) -> int:
    excluded = sum(sum(reasons.values()) for reasons in plan.skipped.values())
    return plan.known + excluded + sum(task.records for task in plan.tasks)


def _receipts(protocol: CommitProtocol, plan: Plan) -> list[_Done]:
    """Return every task's receipt, once it agrees with the plan and with storage."""
    store, names = protocol.store, [receipt_name(plan.id, n) for n in range(len(plan.tasks))]
    receipts, unsound = {}, []
    found = map_ahead(protocol.find, names, threads=32 if store.remote else 1)
    for name, task, data in zip(names, plan.tasks, found, strict=True):
        if data is None:
            continue
        with suppress(ValueError, TypeError):  # a damaged receipt is as good as a damaged shard
            stem, built = Receipt.decode(data)
            if built.shard.records + len(built.skips) == task.records:
                receipts[name] = _done(stem, built)
                continue
        unsound.append(name)
    stored = store.files(attempts_folder(plan.id))  # after the receipts, which vouch for them
    for name, (stem, shard, *_) in list(receipts.items()):
        sizes = [stored[stem + end].size for end in SUFFIXES if stem + end in stored]
        if sizes != [checksum.bytes for checksum in shard[1:]]:
            unsound.append(name)
            del receipts[name]
    if lacking := len(names) - len(receipts):
        if unsound and not protocol.has_decision(plan.id):
            store.delete(unsound)  # so that the next run writes those shards again
        raise StorageError(
            f"{lacking:,} of {len(names):,} shards are missing or incomplete in "
            f"{store.locate(folder_of(plan.id))}. Run the same command again to write them."
        )
    return list(receipts.values())


def _done(stem: str, built: Built) -> _Done:
    new = [skip for skip in built.skips if not skip.retry]
    reasons, again = Counter(skip.reason for skip in new), len(built.skips) - len(new)
    examples = [f"{skip.key}: {skip.detail}" for skip in new[:3]]
    return _Done(stem, built.shard, built.converted, reasons, again, examples)


def _skip_counts(plan: Plan, receipts: Sequence[_Done]) -> dict[str, dict[str, int]]:
    counts = defaultdict(Counter[str], {split: Counter(n) for split, n in plan.skipped.items()})
    for task, receipt in zip(plan.tasks, receipts, strict=True):
        counts[task.split].update(receipt.skipped)
    return {split: dict(sorted(reasons.items())) for split, reasons in counts.items() if reasons}


def _pending_commit(
    store: Store, plan: Plan, base: Manifest | None, receipts: Sequence[_Done]
) -> PendingCommit:
    """Number the shards that are not empty, and write the key table that says so."""
    shards: dict[str, list[Shard]] = {}
    moves: list[tuple[str, str]] = []
    planned: Counter[str] = Counter()
    renumbered: dict[tuple[str, int], int] = {}
    for task, (stem, shard, *_) in zip(plan.tasks, receipts, strict=True):
        first = len(base.splits.get(task.split, ())) if base else 0
        if shard.records:
            number = first + len(shards.setdefault(task.split, []))
            shards[task.split].append(shard)
            attempt = (stem + suffix for suffix in SUFFIXES)
            moves += zip(attempt, layout.shard_files(task.split, number), strict=True)
            if number != first + planned[task.split]:
                renumbered[task.split, first + planned[task.split]] = number
        planned[task.split] += 1

    parts = _final_keys(store, plan, receipts, renumbered)
    moves += zip(parts, layout.keys_names(plan.version, len(parts)), strict=True)

    skipped = _skip_counts(plan, receipts)
    commits = [*(commit.key_tables for commit in (base.commits if base else ())), parts]
    tables = {name: table for commit in commits for name, table in commit.items()}
    any_left_out = skipped or (base and base.commits[-1].left_out)
    outstanding = left_out(store, commits if any_left_out else [])
    converted: Counter[str] = Counter()
    for receipt in receipts:
        converted.update(receipt.converted)
    warnings = list(plan.warnings)
    multi_label = plan.options.get("multi_label")
    meta = annotation_columns.unfollowed(plan.meta, multi_label=bool(multi_label))
    if meta and plan.kind != "dataset" and any("upright" in note for note in converted):
        warnings.append(stale_meta_warning(meta, "turned upright (see --orientation keep)"))
    if lost := sorted(plan.images.keys() - shards.keys()):
        warnings.append(f"Every new image of {some(lost)} was skipped: see {layout.SKIPPED}.")
    if skipped:
        wanted = [*LABEL_COLUMNS, label_sets.STORED] if multi_label else LABEL_COLUMNS
        rows = chain.from_iterable(key_batches(store, *table, wanted) for table in tables.items())
        each = map(label_sets.by_label, rows) if multi_label else rows
        warnings += classes_lost_to_skips(each, plan.classes)
    commit = Commit(
        version=plan.version,
        plan=plan.id,
        source=plan.source,
        kind=plan.kind,
        root=plan.root,
        options=plan.options,
        codecs=plan.codecs,
        class_count=len(plan.classes),
        meta_count=len({*plan.meta, *(base.meta if base else ())}),
        shards={split: len(added) for split, added in shards.items()},
        keys=tuple(parts.values()),
        skipped=skipped,
        left_out=dict(sorted(Counter(image.reason for image in outstanding).items())),
        converted=dict(sorted(converted.items())),
        ignored=plan.ignored,
        known=plan.known + sum(receipt.skipped_again for receipt in receipts),
        warnings=warnings,
    )
    return PendingCommit(plan.dataset, commit, plan.classes, plan.meta, shards, moves)


def _final_keys(
    store: Store, plan: Plan, receipts: Sequence[_Done], renumbered: Mapping[tuple[str, int], int]
) -> dict[str, KeyTable]:
    """Return the parts of the key table, written again where the tasks have skipped images."""
    with_skips = [n for n, done in enumerate(receipts) if done.skipped or done.skipped_again]

    def final(part: tuple[str, KeyTable]) -> tuple[str, KeyTable]:
        name, planned = part
        ours = [n for n in with_skips if draws_on(plan.tasks[n], name)]
        if not (ours or renumbered):
            return part
        skips: dict[str, dict[str, Skip]] = defaultdict(dict)
        found = map_ahead(store.read, [receipt_name(plan.id, n) for n in ours], threads=8)
        for number, data in zip(ours, found, strict=True):
            stem, built = Receipt.decode(data)
            if stem != receipts[number].stem:
                raise StorageError("A shard was written again during the commit. Run it again.")
            skips[plan.tasks[number].split].update((skip.key, skip) for skip in built.skips)
        groups = _amended(key_batches(store, name, planned), skips, renumbered)
        name = f"{folder_of(plan.id)}/keys-{unique()}.parquet"
        return name, write_key_table(store, name, keys.schema(plan.meta), groups)

    return dict(map_ahead(final, plan.key_tables.items(), threads=_PARTS_AT_ONCE))


def _amended(
    groups: Iterator[pa.Table],
    skips: Mapping[str, Mapping[str, Skip]],
    renumbered: Mapping[tuple[str, int], int],
) -> Iterator[pa.Table]:
    """Take the shard from each skipped image, by split and key, and close the gaps in numbers."""
    ordered = {split: sorted(its) for split, its in skips.items()}
    numbers = {split: np.arange(layout.MAX_SHARDS, dtype=np.int32) for split, _ in renumbered}
    for (split, old), new in renumbered.items():
        numbers[split][old] = new
    for rows in groups:
        key, shard = rows["key"], rows["shard"].fill_null(-1).to_numpy().copy()
        skipped: dict[int, Skip] = {}
        for split in ordered.keys() | numbers.keys():
            here = columns.flags(pc.equal(rows["split"], split)) & (shard >= 0)
            if split in numbers:
                shard[here] = numbers[split][shard[here]]
            names = ordered.get(split, [])
            near = names[bisect_left(names, key[0].as_py()) : bisect_right(names, key[-1].as_py())]
            named = columns.flags(pc.is_in(key, pa.array(near, key.type)))
            for row in np.flatnonzero(here & named).tolist():
                skipped[row] = skips[split][key[row].as_py()]
        at = sorted(skipped)
        shard[at], hit = -1, np.isin(np.arange(len(rows)), at)
        changes = {"shard": pa.array(shard, mask=shard < 0)}
        for name in ("reason", "detail"):
            values = pa.array([getattr(skipped[row], name) for row in at], rows[name].type)
            changes[name] = pc.replace_with_mask(rows[name].combine_chunks(), hit, values)
        yield pa.table({name: changes.get(name, rows[name]) for name in rows.column_names})
