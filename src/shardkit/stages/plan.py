"""The plan stage: from the source's listing to a stored plan that has claimed the next commit.

`planning/` makes the decisions. This module reads what they rest on, and stores the result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from shardkit.commit.protocol import CommitProtocol, State
from shardkit.commit.work_files import (
    Plan,
    folder_of,
    new_id,
    unique,
)
from shardkit.errors import (
    ShardkitError,
    StorageError,
)
from shardkit.format import keys
from shardkit.format.manifest import Manifest
from shardkit.planning import recorded_options
from shardkit.planning.selection import Selection, not_in_source
from shardkit.reading.key_tables import commit_keys, stored_exclusions
from shardkit.reading.manifests import check_not_lost, find_manifest
from shardkit.sources import extensions
from shardkit.sources.annotations import annotated
from shardkit.sources.detect import no_images
from shardkit.sources.option_files import listed_classes, read_exclusions
from shardkit.stages.begin import join_plan
from shardkit.stages.compare import compare
from shardkit.stages.endings import UNRECORDED, check_limit, nothing_packed, up_to_date
from shardkit.stages.job import Run
from shardkit.stages.plan_files import write_plan_files
from shardkit.stages.summary import SplitSummary, Summary
from shardkit.storage import Store, is_remote, open_store, request_price


def listing_parts(run: Run, count: int) -> list[Any]:
    """Return nothing when a stored plan makes listing needless."""
    return [] if run.plan else run.source.parts(count)


def plan(run: Run, listings: Iterable[pa.Table]) -> Run:
    """Store a plan and claim the next commit for it, or find that there is nothing to write."""
    if run.plan and run.source.kind != "rows":
        return run
    protocol = CommitProtocol(run.job.store)
    manifest = find_manifest(protocol.store) if run.version > 1 else None
    base = manifest and manifest.at(run.version - 1)
    selection = _select(run, base, listings)
    if base and not run.options.append:
        return replace(run, summary=_check_finished(run, base, selection))
    if base:
        selection.drop_stored(compare(run, base, selection))
    selection.finish()
    run = replace(run, reading=selection.reading)
    if run.plan:
        stored = protocol.read_plan(run.plan)
        return join_plan(run, stored, selection.fingerprint) if stored else run
    if not selection.shards:
        return replace(run, summary=_nothing_to_add(run, base, selection))
    check_limit(selection.images(), selection.skipped(), selection.examples(), run.options)
    if run.options.dry_run:
        return replace(run, summary=_forecast(run, selection))

    ours = new_id(run.version)
    try:
        held = protocol.claim(_stored_plan(protocol.store, ours, run, base, selection))
    except StorageError:
        state, held, _ = protocol.claim_on(run.version)
        # If nobody holds the commit, the error is real. Otherwise the winner has deleted our
        # files, and we go on with its plan.
        if state in (State.UNCLAIMED, State.ABORTED):
            protocol.store.delete_tree(folder_of(ours))
            raise
    if held == ours:
        return replace(run, plan=ours)
    protocol.store.delete_tree(folder_of(ours))
    if stored := protocol.read_plan(held):
        return join_plan(run, stored, selection.fingerprint)
    raise ShardkitError(f"Another pack has just committed to {run.job.dest}. Run this one again.")


def _select(run: Run, base: Manifest | None, listings: Iterable[pa.Table]) -> Selection:
    """Read the source's table and the files that options name, and start the selection."""
    options, source = run.options, run.source
    inventory = source.inventory(listings, base.meta if base else {})
    inventory = annotated(inventory, source.root, options, base.meta if base else {})
    if not len(inventory.table):
        if source.kind == "folder":  # it may be a dataset that has lost its manifest
            check_not_lost(open_store(run.job.sources[0], options.access))
        raise no_images(run.job.sources, source.kind, inventory.ignored)
    exclusions = read_exclusions(options.exclude, options) if options.exclude else set()
    selection = Selection(inventory, source, options, base, listed_classes(options), exclusions)
    if selection.has_new_class_names():  # so most appends are spared a pass over the key tables
        earlier = stored_exclusions(run.job.store, base.commits) if base else set()
        selection.drop_false_labels(earlier)
    if options.stratify:
        wanted = ["key", "split", "label", "shard", "group", "reason", "detail"]
        wanted += [keys.META_PREFIX + keys.LABEL_SETS] * bool(options.multi_label)
        commits = [
            c for c in (base.commits if base else ()) if "split" in recorded_options.shaped_by(c)
        ]
        selection.stratify(rows for c in commits for rows in commit_keys(run.job.store, c, wanted))
    return selection


def _check_finished(run: Run, base: Manifest, selection: Selection) -> Summary:
    """Answer a pack without --append into a dataset: it is up to date, or this raises."""
    comparison = compare(run, base, selection)
    selection.require_stored(comparison, run.job.dest)
    if future := selection.future_exclusions:
        future = future - stored_exclusions(run.job.store, base.commits)
    warnings = not_in_source(future)
    if future or comparison.has_new_exclusions():
        warnings.append(UNRECORDED.format("--exclude"))
    return up_to_date(run, base, selection.ignored, len(selection.found), warnings)


def _nothing_to_add(run: Run, base: Manifest | None, selection: Selection) -> Summary:
    """End a run that has no image to write. That is an error if it skipped new ones."""
    if base is None or selection.images():
        raise nothing_packed(selection.skipped(), selection.examples())
    found, warnings = selection.found, list(selection.found.warnings)
    if run.options.exclude and (len(found) or selection.future_exclusions):
        warnings.append(UNRECORDED.format("--exclude"))
    if run.options.classes and selection.classes != base.classes:
        warnings.append(UNRECORDED.format("--classes"))
    return up_to_date(run, base, selection.ignored, selection.known + len(found), warnings)


def _stored_plan(
    store: Store, name: str, run: Run, base: Manifest | None, selection: Selection
) -> Plan:
    tasks, key_table = write_plan_files(store, name, selection)
    options = recorded_options.recorded(run.options) | run.handed_on
    if rare := extensions.rare_among(selection.found.table["key"]):
        options["extensions"] = sorted(rare.union(run.options.extensions or ()))
    return Plan(
        id=name,
        job=run.job.id,
        dataset=base.id if base else unique() + unique(),
        version=run.version,
        request=run.request,
        fingerprint=selection.fingerprint,
        source=list(run.job.sources),
        kind=run.source.kind,
        root=run.source.root,
        options=options,
        codecs=recorded_options.codecs(),
        classes=selection.classes,
        meta=selection.found.meta,
        images=selection.images(),
        skipped=selection.skipped(),
        examples=selection.examples(),
        ignored=selection.ignored,
        known=selection.known,
        warnings=selection.found.warnings,
        tasks=tasks,
        keys=(key_table,),
    )


def _forecast(run: Run, selection: Selection) -> Summary:
    splits = {}
    for split, group in groupby(selection.shards, lambda shard: shard.split):
        shards = list(group)
        splits[split] = SplitSummary.of([len(s.rows) for s in shards], [s.bytes for s in shards])
    reads = writes = 0
    if is_remote(run.source.root):
        reads += sum(len(shard.rows) for shard in selection.shards)
        writes += (
            len(selection.found) + selection.known + sum(selection.ignored.values())
        ) // 1000 + 1
    if is_remote(run.job.dest):  # a task stores and moves three files, and leaves a receipt
        reads, writes = (
            reads + 8 * len(selection.shards) + 20,
            writes + 7 * len(selection.shards) + 20,
        )
    requests = {"reads": reads, "writes": writes, "dollars": request_price(reads, writes)}
    return Summary(
        status="dry_run",
        dest=run.job.dest,
        version=run.version - 1,
        splits=splits,
        skipped=dict(sum(map(Counter, selection.skipped().values()), Counter[str]())),
        ignored=selection.ignored,
        known=selection.known,
        classes=selection.classes,
        meta=selection.found.meta,
        warnings=selection.found.warnings,
        reading=selection.reading,
        requests=requests if writes else None,
    )
