"""The stages of a pack, for an engine to schedule:

    run = begin(job)
    listings = [run.source.list_part(part) for part in listing_parts(run, workers)]
    run = plan(run, listings)
    for task in write_tasks(run):
        write_shard(task)
    summary = commit(run)

Each may be repeated, also while another run does the same.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardkit.commit.commit import commit, finish, nothing_packed, tidy, unrecorded, up_to_date
from shardkit.commit.job import Job, Run, unique
from shardkit.commit.journal import Journal, folder_of, new_id
from shardkit.commit.outcome import check_limit
from shardkit.commit.plan import Plan
from shardkit.commit.plan_files import write_plan_files
from shardkit.commit.summary import SplitSummary, Summary
from shardkit.commit.write import WriteTask, receipt_name, receipts_folder, write_shard
from shardkit.errors import ShardkitError, StorageError, UsageError
from shardkit.format.manifest import Manifest
from shardkit.planning import settings
from shardkit.planning.arrange import Placed, arrange
from shardkit.planning.draft import Draft, draft_of
from shardkit.reading.manifests import find_manifest
from shardkit.sources import detect
from shardkit.storage import is_remote, relative_to
from shardkit.storage.base import WORK
from shardkit.storage.prices import request_price
from shardkit.text import some

__all__ = ["begin", "commit", "listing_parts", "plan", "preflight", "write_shard", "write_tasks"]

_HARMLESS = {WORK + "/", ".DS_Store", "lost+found/"}


def preflight(job: Job) -> Run:
    """Refuse what can be seen to be wrong without listing the source. Writes nothing."""
    return _run_of(job, find_manifest(job.store))


def _run_of(job: Job, base: Manifest | None) -> Run:
    dataset = detect.source_dataset(job.sources, job.options.access)
    options = settings.inherit(job.options, job.sources, base, dataset)
    source = detect.open_source(job.sources, options, dataset)
    detect.refuse_misplaced(job.options, source.kind)
    if source.kind in ("folder", "dataset") and _lies_in(job.dest, job.sources[0]):
        raise UsageError(f"The destination {job.dest} lies inside the source. Put it elsewhere.")
    if base is None:
        _refuse_foreign_files(job)
    request = settings.request_of(job.sources, source.signature(), options, base)
    handed_on = settings.handed_on(dataset, options) if dataset and not base else {}
    return Run(job, options, source, base.version + 1 if base else 1, request, handed_on)


def begin(job: Job) -> Run:
    """Finish what an earlier run decided, and take up its plan if it is for the same request."""
    base = find_manifest(job.store)
    run, options = _run_of(job, base), job.options
    if options.dry_run:
        return run
    journal = Journal(job.store)
    if base:
        tidy(journal, base)
    if (held := journal.claimant(run.version)) is None:
        return run
    stored = journal.plan(held)
    if stored and not journal.decision(held):
        if not options.restart or stored.job == job.id:
            return _joined(run, stored) if options.append or run.version == 1 else run
        if journal.abort(held):
            return run
    if stored and stored.request == run.request and not options.restart:
        return replace(run, plan=held)
    if not journal.abort(held):
        finish(journal, held)
    return begin(job)


def listing_parts(run: Run, count: int) -> list[Any]:
    """Return nothing when a stored plan makes listing needless."""
    return [] if run.plan else run.source.parts(count)


def plan(run: Run, listings: Iterable[pa.Table]) -> Run:
    """Store a plan and claim the next commit for it, or find that there is nothing to write."""
    if run.plan and run.source.kind != "rows":
        return run
    journal = Journal(run.job.store)
    manifest = find_manifest(journal.store) if run.version > 1 else None
    base = manifest and manifest.at(run.version - 1)
    draft = draft_of(run, base, listings)
    if run.plan:
        stored = journal.plan(run.plan)
        return _joined(run, stored, draft) if stored else run

    skipped, examples = draft.skipped(), draft.examples()
    if not (draft.found.reason < 0).any():
        if base is None or draft.images():
            raise nothing_packed(skipped, examples)
        warnings = draft.found.warnings if run.options.append else []
        if len(draft.found) or draft.awaited:
            warnings += unrecorded(settings.recorded(run.options)) if run.options.append else []
        known = draft.known + len(draft.found)
        return replace(run, summary=up_to_date(run, base, draft.ignored, known, warnings))
    check_limit(draft.images(), skipped, examples, run.options)
    placed = arrange(draft, settings.recorded(run.options), base)
    if run.options.dry_run:
        return replace(run, summary=_forecast(run, draft, placed))

    ours = new_id(run.version)
    try:
        _store_plan(journal, ours, run, base, draft, placed)
    except StorageError:
        journal.store.delete_tree(folder_of(ours))
        if not journal.claimant(run.version):  # otherwise its commit swept our files away
            raise
    held = journal.claimant(run.version, offer=ours)
    if held == ours:
        return replace(run, plan=ours)
    journal.store.delete_tree(folder_of(ours))
    if stored := journal.plan(str(held)):
        return _joined(run, stored, draft)
    raise ShardkitError(f"Another pack has just committed to {run.job.dest}. Run this one again.")


def write_tasks(run: Run) -> list[WriteTask]:
    """Return the tasks that have no receipt yet."""
    journal, options = Journal(run.job.store), run.options
    if not run.plan or journal.decision(run.plan) or not (stored := journal.recall(run.plan)):
        return []
    receipts = journal.store.files(receipts_folder(run.plan))
    return [
        WriteTask(run.job.dest, options.access, run.plan, n, task.records, options.max_skipped)
        for n, task in enumerate(stored.tasks)
        if receipt_name(run.plan, n) not in receipts
    ]


def _lies_in(location: str, folder: str) -> bool:
    real = [path if is_remote(path) else os.path.realpath(path) for path in (location, folder)]
    return relative_to(*real) is not None


def _refuse_foreign_files(job: Job) -> None:
    for path in [] if is_remote(job.dest) else [Path(job.dest), *Path(job.dest).parents]:
        if path.is_file():
            where = "" if str(path) == job.dest else f" lies under {path}, which"
            raise UsageError(
                f"The destination {job.dest}{where} is a file. Give a new or empty folder."
            )
    foreign = sorted(set(job.store.children("", 16)) - _HARMLESS)
    if not foreign:
        return
    # Shards come into place before the first manifest does.
    journal = Journal(job.store)
    if not ((held := journal.claimant(1)) and journal.decision(held)):
        raise ShardkitError(
            f"The destination {job.dest} holds other files ({some(foreign)}) and is not a "
            "shardkit dataset. Give a new or empty folder."
        )


def _joined(run: Run, stored: Plan, draft: Draft | None = None) -> Run:
    changes = settings.differences(stored.request, run.request)
    if draft and draft.fingerprint != stored.fingerprint:
        changes.append("the rows differ")
    if changes:
        raise ShardkitError(
            f"{run.job.dest} holds the unfinished work of a different pack, which may still be "
            f"running: {'; '.join(changes)}. Repeat that command to finish it, or add --restart to "
            "discard its uncommitted work."
        )
    return replace(run, plan=stored.id)


def _store_plan(
    journal: Journal,
    name: str,
    run: Run,
    base: Manifest | None,
    draft: Draft,
    placed: Sequence[Placed],
) -> None:
    tasks, keys = write_plan_files(journal.store, name, draft, placed)
    stored = Plan(
        id=name,
        job=run.job.id,
        dataset=base.id if base else unique() + unique(),
        version=run.version,
        request=run.request,
        fingerprint=draft.fingerprint,
        source=list(run.job.sources),
        kind=run.source.kind,
        root=run.source.root,
        options=settings.recorded(run.options) | run.handed_on,
        codecs=settings.codecs(),
        classes=draft.classes,
        meta=draft.meta,
        images=draft.images(),
        skipped=draft.skipped(),
        examples=draft.examples(),
        ignored=draft.ignored,
        known=draft.known,
        warnings=draft.found.warnings,
        tasks=tasks,
        keys=keys,
    )
    journal.store_plan(stored)


def _forecast(run: Run, draft: Draft, placed: Sequence[Placed]) -> Summary:
    splits = {}
    for split, group in groupby(placed, lambda shard: shard.split):
        shards = list(group)
        splits[split] = SplitSummary.of([len(s.rows) for s in shards], [s.bytes for s in shards])
    reads = writes = 0
    if is_remote(run.source.root):
        reads += sum(len(shard.rows) for shard in placed)
        writes += (len(draft.found) + draft.known + sum(draft.ignored.values())) // 1000 + 1
    if is_remote(run.job.dest):  # a task stores and moves three files, and leaves a receipt
        reads, writes = reads + 8 * len(placed) + 20, writes + 7 * len(placed) + 20
    requests = {"reads": reads, "writes": writes, "dollars": request_price(reads, writes)}
    return Summary(
        status="dry_run",
        dest=run.job.dest,
        version=run.version - 1,
        splits=splits,
        skipped=dict(sum(map(Counter, draft.skipped().values()), Counter[str]())),
        ignored=draft.ignored,
        known=draft.known,
        classes=draft.classes,
        meta=draft.meta,
        warnings=draft.found.warnings,
        requests=requests if writes else None,
    )
