"""The commit stage: check the receipts, decide to commit or to abort, and carry the decision out.

This module works out what the commit holds. `commit/protocol.py` makes it happen exactly once.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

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
from shardkit.format.manifest import Commit, Manifest, Shard
from shardkit.planning import label_sets
from shardkit.planning.class_checks import LABEL_COLUMNS, classes_lost_to_skips
from shardkit.planning.selection import stale_meta_warning
from shardkit.reading.key_tables import key_batches
from shardkit.reading.manifests import find_manifest, load_manifest
from shardkit.stages.endings import check_limit, nothing_packed, unrecorded, up_to_date
from shardkit.stages.job import Run
from shardkit.stages.plan_files import planned_keys
from shardkit.stages.summary import Summary, summary_of
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead
from shardkit.text import some
from shardkit.writing.shard_builder import SUFFIXES, Skip
from shardkit.writing.sinks import write_key_table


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
    examples = plan.examples + [
        f"{skip.key}: {skip.detail}"
        for r in receipts
        for skip in r.built.skips[:3]
        if not skip.retry
    ]
    base = find_manifest(store)
    protocol.check_base(base, plan.version, plan.dataset)
    if not any(receipt.built.shard.records for receipt in receipts):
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


def _receipts(protocol: CommitProtocol, plan: Plan) -> list[Receipt]:
    """Return every task's receipt, once it agrees with the plan and with storage."""
    store, names = protocol.store, [receipt_name(plan.id, n) for n in range(len(plan.tasks))]
    found = list(map_ahead(protocol.find, names, threads=32 if store.remote else 1))
    stored = store.files(attempts_folder(plan.id))
    receipts, unsound = [], []
    for name, task, data in zip(names, plan.tasks, found, strict=True):
        if data is None:
            continue
        with suppress(ValueError, TypeError):  # a damaged receipt is as good as a damaged shard
            stem, built = receipt = Receipt.decode(data)
            sizes = [stored[stem + end].size for end in SUFFIXES if stem + end in stored]
            complete = built.shard.records + len(built.skips) == task.records
            if complete and sizes == [checksum.bytes for checksum in built.shard[1:]]:
                receipts.append(receipt)
                continue
        unsound.append(name)
    if lacking := len(names) - len(receipts):
        if unsound and not protocol.has_decision(plan.id):
            store.delete(unsound)  # so that the next run writes those shards again
        raise StorageError(
            f"{lacking:,} of {len(names):,} shards are missing or incomplete in "
            f"{store.locate(folder_of(plan.id))}. Run the same command again to write them."
        )
    return receipts


def _skip_counts(plan: Plan, receipts: Sequence[Receipt]) -> dict[str, dict[str, int]]:
    counts = defaultdict(Counter[str], {split: Counter(n) for split, n in plan.skipped.items()})
    for task, receipt in zip(plan.tasks, receipts, strict=True):
        counts[task.split].update(skip.reason for skip in receipt.built.skips if not skip.retry)
    return {split: dict(sorted(reasons.items())) for split, reasons in counts.items() if reasons}


def _pending_commit(
    store: Store, plan: Plan, base: Manifest | None, receipts: Sequence[Receipt]
) -> PendingCommit:
    """Number the shards that are not empty, and write the key table that says so."""
    shards: dict[str, list[Shard]] = {}
    moves: list[tuple[str, str]] = []
    planned: Counter[str] = Counter()
    renumbered: dict[tuple[str, int], int] = {}
    for task, (stem, built) in zip(plan.tasks, receipts, strict=True):
        first = len(base.splits.get(task.split, ())) if base else 0
        if built.shard.records:
            number = first + len(shards.setdefault(task.split, []))
            shards[task.split].append(built.shard)
            attempt = (stem + suffix for suffix in SUFFIXES)
            moves += zip(attempt, layout.shard_files(task.split, number), strict=True)
            if number != first + planned[task.split]:
                renumbered[task.split, first + planned[task.split]] = number
        planned[task.split] += 1

    table, checksum = planned_keys(plan.id), plan.keys[0]
    pairs = zip(plan.tasks, receipts, strict=True)
    skips = {
        (skip.key, task.split): skip for task, receipt in pairs for skip in receipt.built.skips
    }
    if skips:
        table = f"{folder_of(plan.id)}/keys-{unique()}.parquet"
        groups = _amended(key_batches(store, planned_keys(plan.id), checksum), skips, renumbered)
        checksum = write_key_table(store, table, keys.schema(plan.meta), groups)
    moves.append((table, layout.keys_name(plan.version)))

    skipped = _skip_counts(plan, receipts)
    tables = {**(base.key_tables if base else {}), table: checksum}
    any_left_out = skipped or (base and base.commits[-1].left_out)
    earlier = [commit.key_tables for commit in base.commits] if base else []
    outstanding = left_out(store, [*earlier, {table: checksum}] if any_left_out else [])
    converted = sum((Counter(receipt.built.converted) for receipt in receipts), Counter[str]())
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
        keys=(checksum,),
        skipped=skipped,
        left_out=dict(sorted(Counter(image.reason for image in outstanding).items())),
        converted=dict(sorted(converted.items())),
        ignored=plan.ignored,
        known=plan.known + sum(skip.retry for skip in skips.values()),
        warnings=warnings,
    )
    return PendingCommit(plan.dataset, commit, plan.classes, plan.meta, shards, moves)


def _amended(
    groups: Iterator[pa.Table],
    skips: Mapping[tuple[str, str], Skip],
    renumbered: Mapping[tuple[str, int], int],
) -> Iterator[pa.Table]:
    names = ("key", "split", "shard", "reason", "detail")
    for rows in groups:
        key, split, shard, reason, detail = (rows[name].to_pylist() for name in names)
        for row, place in enumerate(zip(key, split, strict=True)):
            if shard[row] is not None and (skip := skips.get(place)):
                shard[row], reason[row], detail[row] = None, skip.reason, skip.detail
            elif renumbered:
                shard[row] = renumbered.get((split[row], shard[row]), shard[row])
        for name, values in zip(names[2:], (shard, reason, detail), strict=True):
            at = rows.schema.get_field_index(name)
            rows = rows.set_column(at, name, pa.array(values, rows.schema.types[at]))
        yield rows
