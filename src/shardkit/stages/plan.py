"""The plan stage: from the source's listing to a stored plan that has claimed the next commit."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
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
    TooManySkipped,
)
from shardkit.format import keys
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.planning import settings
from shardkit.planning.arrange import Placed, arrange
from shardkit.planning.draft import Draft, draft_of
from shardkit.reading.manifests import find_manifest
from shardkit.stages.begin import joined
from shardkit.stages.job import Run
from shardkit.stages.plan_files import write_plan_files
from shardkit.stages.summary import SplitSummary, Summary
from shardkit.storage import Store, is_remote
from shardkit.storage.prices import request_price
from shardkit.text import commonest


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
    draft = draft_of(run, base, listings)
    if run.plan:
        stored = protocol.read_plan(run.plan)
        return joined(run, stored, draft) if stored else run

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
        held = protocol.claim(_stored_plan(protocol.store, ours, run, base, draft, placed))
    except StorageError:
        state, held, _ = protocol.claim_on(run.version)
        if state in (State.UNCLAIMED, State.ABORTED):  # or another's commit deleted our files
            protocol.store.delete_tree(folder_of(ours))
            raise
    if held == ours:
        return replace(run, plan=ours)
    protocol.store.delete_tree(folder_of(ours))
    if stored := protocol.read_plan(held):
        return joined(run, stored, draft)
    raise ShardkitError(f"Another pack has just committed to {run.job.dest}. Run this one again.")


def up_to_date(
    run: Run, base: Manifest, ignored: dict[str, int], known: int, warnings: list[str]
) -> Summary:
    return Summary(
        status="up_to_date",
        dest=run.job.dest,
        version=base.version,
        ignored=ignored,
        known=known,
        classes=base.classes,
        meta=base.meta,
        warnings=warnings,
        seconds=time.time() - run.started,
    )


def unrecorded(options: dict[str, Any]) -> list[str]:
    """Warn, for an append that commits nothing, of what a later one will not know."""
    warning = "With nothing to commit, --exclude was not recorded. Give it to the next append too."
    return [warning] if "exclude" in options else []


def nothing_packed(skipped: dict[str, dict[str, int]], examples: list[str]) -> ShardkitError:
    reasons = "; ".join(f"{split}: {commonest(counts)}" for split, counts in skipped.items())
    return ShardkitError(
        f"Nothing was packed, because every new image was left out ({reasons})."
        + "".join(f"\n  {example}" for example in examples[:3])
    )


def check_limit(
    images: Mapping[str, int],
    skipped: Mapping[str, Mapping[str, int]],
    examples: Sequence[str],
    options: PackOptions,
) -> None:
    for split, reasons in skipped.items():
        faults = {reason: n for reason, n in reasons.items() if reason != keys.EXCLUDED}
        count, allowed = sum(faults.values()), options.skips_allowed(images.get(split, 0))
        if count > allowed:
            raise TooManySkipped(
                f"Nothing was committed: {count:,} of the {images[split]:,} images of {split} were "
                f"skipped, and the limit is {allowed:,}. Reasons: {commonest(faults)}. For example:"
                + "".join(f"\n  {example}" for example in examples[:3])
                + f"\nTo go on without them, run the same command with --max-skipped {count} or "
                "more: nothing is written again. After mending the files, add --restart instead."
            )


def _stored_plan(
    store: Store,
    name: str,
    run: Run,
    base: Manifest | None,
    draft: Draft,
    placed: Sequence[Placed],
) -> Plan:
    tasks, key_table = write_plan_files(store, name, draft, placed)
    return Plan(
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
        keys=key_table,
    )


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
