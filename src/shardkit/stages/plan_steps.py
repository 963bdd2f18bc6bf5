"""The planner's steps, the same for one part and for many. `plan.py` puts them in order.

`planning/` makes the decisions. This module reads what they rest on, and stores the result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.commit.protocol import CommitProtocol, State
from shardkit.commit.work_files import Plan, Task, folder_of, new_id, unique
from shardkit.errors import ShardkitError, StorageError
from shardkit.format import keys
from shardkit.format.manifest import Manifest
from shardkit.planning import comparison, recorded_options
from shardkit.planning.balance import shard_numbers
from shardkit.planning.chosen import Chosen
from shardkit.planning.levelling import Share
from shardkit.planning.selection import Selection, not_in_source
from shardkit.planning.tally import Tally
from shardkit.reading.key_tables import commit_keys
from shardkit.reading.manifests import check_not_lost, find_manifest
from shardkit.sources.annotations import annotated
from shardkit.sources.base import Exclusions, Inventory
from shardkit.sources.detect import no_images
from shardkit.sources.option_files import listed_classes
from shardkit.stages.begin import join_plan
from shardkit.stages.compare import StoredRows, compare
from shardkit.stages.endings import UNRECORDED, check_limit, nothing_packed, up_to_date
from shardkit.stages.job import Run
from shardkit.stages.plan_files import PartFiles, tasks_of, write_part
from shardkit.stages.summary import SplitSummary, Summary
from shardkit.storage import is_remote, open_store, request_price


@dataclass(frozen=True)
class Verdict:
    """What has been decided for the whole run, short of which image goes into which shard."""

    tally: Tally
    classes: list[str]
    numbers: NDArray[np.int32]  # the label of each of the source's names
    meta: dict[str, str]
    ignored: dict[str, int]
    warnings: list[str]
    fingerprint: str | None


def base_of(run: Run) -> Manifest | None:
    """Return the dataset that the run adds to."""
    manifest = find_manifest(run.job.store) if run.version > 1 else None
    return manifest and manifest.at(run.version - 1)


def empty_source(run: Run, ignored: dict[str, int]) -> ShardkitError:
    if run.source.kind == "folder":  # it may be a dataset that has lost its manifest
        check_not_lost(open_store(run.job.sources[0], run.options.access))
    return no_images(run.job.sources, run.source.kind, ignored)


def select(
    run: Run,
    base: Manifest | None,
    inventory: Inventory,
    exclusions: Exclusions,
    excluded_earlier: Callable[[], Exclusions],
) -> Selection:
    """Give each image of a part its split and its class name."""
    options = run.options
    inventory = annotated(inventory, run.source.root, options, base.meta if base else {})
    selection = Selection(inventory, run.source, options, base, listed_classes(options), exclusions)
    if selection.has_new_class_names():  # so most appends are spared a pass over the key tables
        selection.drop_false_labels(excluded_earlier())
    if base and selection.unused_exclusions and not options.append:
        selection.unused_exclusions -= excluded_earlier()
    if options.stratify:
        wanted = ["key", "split", "label", "shard", "group", "reason", "detail"]
        wanted += [keys.META_PREFIX + keys.LABEL_SETS] * bool(options.multi_label)
        commits = [
            c for c in (base.commits if base else ()) if "split" in recorded_options.shaped_by(c)
        ]
        selection.stratify(rows for c in commits for rows in commit_keys(run.job.store, c, wanted))
    return selection


def sift(
    run: Run, base: Manifest | None, selection: Selection, stored: Iterable[StoredRows]
) -> Tally:
    """Leave in a part only what the dataset lacks, and count it."""
    if base:
        selection.take(compare(run, base, selection, stored))
    return selection.tally()


def decide(
    run: Run, base: Manifest | None, selection: Selection, tally: Tally
) -> tuple[Run, Verdict | None]:
    """Judge the sum of all parts. Without a verdict, the run needs no plan of its own.

    `selection` is that of the only part, or that of the witnesses.
    """
    if base and not run.options.append:
        return replace(run, summary=_check_finished(run, base, selection, tally)), None
    classes, numbers, reading = selection.finish(tally)
    run, found = replace(run, reading=reading), selection.found
    if run.plan:
        stored = CommitProtocol(run.job.store).read_plan(run.plan)
        return join_plan(run, stored, selection.fingerprint) if stored else run, None
    if not tally.to_pack:
        return replace(run, summary=_nothing_to_add(run, base, selection, tally, classes)), None
    check_limit(tally.images, tally.skip_counts(), tally.example_lines(), run.options)
    return run, Verdict(
        replace(tally, census=tally.census.schema.empty_table()),
        classes, numbers, found.meta, selection.ignored, found.warnings, selection.fingerprint,
    )  # fmt: skip


def deal_alone(run: Run, base: Manifest | None, verdict: Verdict, chosen: Chosen) -> Run:
    """Deal and claim, where all that the commit will hold is in this one part."""
    chosen.number_labels(verdict.numbers)
    weights = chosen.weights(verdict.classes, run.options.resize)
    totals = {split: (len(sizes), int(sizes.sum())) for split, sizes in weights.items()}
    recorded = recorded_options.recorded(run.options)
    numbers = shard_numbers(totals, chosen.found.splits, recorded, base, verdict.warnings)
    chosen.deal(weights, {split: Share(own=shards) for split, shards in numbers.items()})
    ours = new_id(run.version)
    return claim(run, base, verdict, ours, lambda: [write_part(run, ours, chosen)])


def claim(
    run: Run,
    base: Manifest | None,
    verdict: Verdict,
    ours: str,
    write_parts: Callable[[], Sequence[PartFiles]],
    *,
    alone: bool = True,
) -> Run:
    """Store the plan `ours` and claim the next commit for it. A dry run only describes it.

    Unless it is `alone`, other tasks wrote the parts. A runner that repeats this step after an
    error does not write them again, so they must outlast the error.
    """
    if run.options.dry_run:
        return replace(run, summary=_forecast(run, verdict, tasks_of(write_parts())))
    protocol = CommitProtocol(run.job.store)
    try:
        held = protocol.claim(_plan(ours, run, base, verdict, write_parts()))
    except StorageError:
        state, held, _ = protocol.claim_on(run.version)
        # If nobody holds the commit, the error is real. Otherwise the winner has deleted our
        # files, and we go on with its plan.
        if state in (State.UNCLAIMED, State.ABORTED):
            if alone:
                protocol.store.delete_tree(folder_of(ours))
            raise
    if held == ours:
        return replace(run, plan=ours)
    protocol.store.delete_tree(folder_of(ours))
    if stored := protocol.read_plan(held):
        return join_plan(run, stored, verdict.fingerprint)
    raise overtaken(run)


def overtaken(run: Run) -> ShardkitError:
    return ShardkitError(f"Another pack has just committed to {run.job.dest}. Run this one again.")


def _check_finished(run: Run, base: Manifest, selection: Selection, tally: Tally) -> Summary:
    """Answer a pack without --append into a dataset: it is up to date, or this raises."""
    lacking = selection.lacking_classes(tally)
    comparison.require_same(tally.differences, run.job.dest, run.options, lacking)
    warnings = not_in_source(tally.unused_exclusions)
    if tally.unused_exclusions or tally.differences[comparison.NEWLY_EXCLUDED]:
        warnings.append(UNRECORDED.format("--exclude"))
    return up_to_date(run, base, selection.ignored, tally.rows, warnings)


def _nothing_to_add(
    run: Run, base: Manifest | None, selection: Selection, tally: Tally, classes: list[str]
) -> Summary:
    """End a run that has no image to write. That is an error if it skipped new ones."""
    if base is None or tally.images:
        raise nothing_packed(tally.skip_counts(), tally.example_lines())
    warnings = list(selection.found.warnings)
    if run.options.exclude and (tally.rows or tally.unused_exclusions):
        warnings.append(UNRECORDED.format("--exclude"))
    if run.options.classes and classes != base.classes:
        warnings.append(UNRECORDED.format("--classes"))
    return up_to_date(run, base, selection.ignored, tally.known + tally.rows, warnings)


def _plan(
    name: str, run: Run, base: Manifest | None, verdict: Verdict, parts: Sequence[PartFiles]
) -> Plan:
    options: dict[str, Any] = recorded_options.recorded(run.options) | run.handed_on
    if (tally := verdict.tally).rare_extensions:
        options["extensions"] = sorted(tally.rare_extensions.union(run.options.extensions or ()))
    key_files = {name: table for part in parts for name, table in part.keys.items()}
    return Plan(
        id=name,
        job=run.job.id,
        dataset=base.id if base else unique() + unique(),
        version=run.version,
        request=run.request,
        fingerprint=verdict.fingerprint,
        source=list(run.job.sources),
        kind=run.source.kind,
        root=run.source.root,
        options=options,
        codecs=recorded_options.codecs(),
        classes=verdict.classes,
        meta=verdict.meta,
        images=dict(sorted(tally.images.items())),
        skipped=tally.skip_counts(),
        examples=tally.example_lines(),
        ignored=verdict.ignored,
        known=tally.known,
        warnings=verdict.warnings,
        tasks=tasks_of(parts),
        keys=tuple(key_files.values()),
        key_files=list(key_files),
    )


def _forecast(run: Run, verdict: Verdict, tasks: Sequence[Task]) -> Summary:
    splits, tally = {}, verdict.tally
    for split, group in groupby(tasks, lambda task: task.split):
        shards = list(group)
        splits[split] = SplitSummary.of([s.records for s in shards], [s.bytes for s in shards])
    reads = writes = 0
    if is_remote(run.source.root):
        reads += tally.to_pack.total()
        writes += (tally.rows + tally.known + sum(verdict.ignored.values())) // 1000 + 1
    if is_remote(run.job.dest):  # a task stores and moves three files, and leaves a receipt
        reads, writes = reads + 8 * len(tasks) + 20, writes + 7 * len(tasks) + 20
    requests = {"reads": reads, "writes": writes, "dollars": request_price(reads, writes)}
    return Summary(
        status="dry_run",
        dest=run.job.dest,
        version=run.version - 1,
        splits=splits,
        skipped=dict(sum(map(Counter, tally.skip_counts().values()), Counter[str]())),
        ignored=verdict.ignored,
        known=tally.known,
        classes=verdict.classes,
        meta=verdict.meta,
        warnings=verdict.warnings,
        reading=run.reading,
        requests=requests if writes else None,
    )
