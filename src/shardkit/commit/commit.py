"""The commit stage: decide once, then finish. Any run may repeat any step of it."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import Any

from shardkit.commit.derived import write_derived
from shardkit.commit.job import Run, unique
from shardkit.commit.journal import ABORT, Journal, folder_of
from shardkit.commit.outcome import Outcome, check_limit, checked_receipts, outcome_of, skip_counts
from shardkit.commit.plan import Plan
from shardkit.commit.summary import Summary, summary_of
from shardkit.errors import Conflict, DamagedDataset, NotFound, ShardkitError, StorageError
from shardkit.format.layout import MANIFEST
from shardkit.format.manifest import Manifest
from shardkit.reading.manifests import find_manifest, load_manifest
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead
from shardkit.text import commonest, some

_TRIES = 5


def commit(run: Run) -> Summary:
    """Commit the run's plan, whose tasks have all run, and return what the run did."""
    if run.summary:
        return replace(run.summary, seconds=time.time() - run.started)
    assert run.plan
    journal = Journal(run.job.store)
    decision, outcome = journal.decision(run.plan), None
    if not decision:
        try:
            decision, outcome = _decide(journal, run)
        except (StorageError, DamagedDataset):
            if not (decision := journal.decision(run.plan)):  # else another run got there first
                raise
    if decision == ABORT:
        return _uncommitted(journal, run, run.plan)
    manifest = finish(journal, run.plan, outcome)
    return summary_of(run.job.dest, manifest, run.version, time.time() - run.started)


def finish(journal: Journal, plan: str, outcome: Outcome | None = None) -> Manifest:
    """Carry out a decision to commit. The run that made the decision has its `outcome` at hand."""
    store, manifest = journal.store, None
    if outcome or not journal.is_committed(plan):
        try:
            outcome = outcome or _decided_outcome(journal, plan)
            store.move(outcome.moves)
            manifest = _publish(store, outcome)
        except StorageError:
            if not journal.is_committed(plan):
                raise
    return tidy(journal, manifest or load_manifest(store))


def tidy(journal: Journal, manifest: Manifest) -> Manifest:
    """Bring the derived files up to the manifest, and only then clear away finished work."""
    store = journal.store
    if not journal.leftovers(manifest.version):
        return manifest
    written, failures = 0, 0
    while written != manifest.version:  # a later commit's files may just have been overwritten
        try:
            write_derived(store, manifest)
            written = manifest.version
        except NotFound:  # another run is sweeping
            if (failures := failures + 1) == _TRIES:
                raise
        manifest = load_manifest(store)
    for folder in journal.leftovers(written):
        store.delete_tree(folder)
    return manifest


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


def _decide(journal: Journal, run: Run) -> tuple[str, Outcome | None]:
    """Return the plan's decision, and the outcome if this run's is the one to commit."""
    assert run.plan
    store = journal.store
    if (plan := journal.recall(run.plan)) is None:
        raise NotFound(f"{store.locate(folder_of(run.plan))} was deleted. Run the command again.")
    receipts = checked_receipts(journal, plan)
    skipped = skip_counts(plan, receipts)
    examples = plan.examples + [
        f"{skip.key}: {skip.detail}"
        for r in receipts
        for skip in r.built.skips[:3]
        if not skip.retry
    ]
    base = find_manifest(store)
    _check_base(store, plan.version, plan.dataset, base)
    if not any(receipt.built.shard.records for receipt in receipts):
        grounds: dict[str, Any] = {"error": str(nothing_packed(skipped, examples))}
        if base and not plan.images:
            known, warnings = _considered(plan), plan.warnings + unrecorded(plan.options)
            grounds = {"ignored": plan.ignored, "known": known, "warnings": warnings}
        return journal.decide(plan.id, grounds), None
    check_limit(plan.images, skipped, examples, run.options)
    outcome = outcome_of(store, plan, base, receipts)
    folders, files = ("", "index", "keys"), partial(store.files, recursive=False)
    present = set[str]().union(*map_ahead(files, folders, threads=3 if store.remote else 1))
    if taken := sorted(present.intersection(target for _, target in outcome.moves)):
        raise Conflict(
            f"{store.url} holds files that are not part of the dataset under names that it needs: "
            f"{some(taken)}. Move them away and run the same command again."
        )
    name = f"outcome-{unique()}.json"
    journal.settle(f"{folder_of(plan.id)}/{name}", outcome.encode())
    decision = journal.decide(plan.id, name)
    return decision, outcome if decision == name else None


def _uncommitted(journal: Journal, run: Run, plan: str) -> Summary:
    """End an aborted plan in the same way, whichever run or retry gets here."""
    journal.store.delete_tree(folder_of(plan))
    grounds = journal.grounds(plan)
    if "known" in grounds:
        return up_to_date(run, load_manifest(journal.store).at(run.version - 1), **grounds)
    raise ShardkitError(
        grounds.get("error")
        or f"Another run discarded this one's work in {run.job.dest}, as --restart does. Nothing "
        "was committed from it."
    )


def _decided_outcome(journal: Journal, plan: str) -> Outcome:
    name = f"{folder_of(plan)}/{journal.decision(plan)}"
    try:
        return Outcome.decode(journal.store.read(name))
    except (ValueError, KeyError, TypeError) as error:
        raise journal.damaged(name) from error


def _considered(plan: Plan) -> int:
    excluded = sum(sum(reasons.values()) for reasons in plan.skipped.values())
    return plan.known + excluded + sum(task.records for task in plan.tasks)


def _check_base(store: Store, version: int, dataset: str, base: Manifest | None) -> None:
    if (base.version, base.id) != (version - 1, dataset) if base else version != 1:
        raise Conflict(
            f"{store.locate(MANIFEST)} is no longer the one that this run started from. Run the "
            "command again with --restart."
        )


def _publish(store: Store, outcome: Outcome) -> Manifest:
    """Add the commit to the manifest. A repair may be recording new indexes at the same time."""
    failures = 0
    while True:
        try:
            data, token = store.read_versioned(MANIFEST)
            base = Manifest.decode(data, store.locate(MANIFEST))
        except NotFound:
            base, token = None, 0
        if base and any(commit.plan == outcome.commit.plan for commit in base.commits):
            return base
        _check_base(store, outcome.commit.version, outcome.dataset, base)
        manifest = outcome.onto(base)
        try:
            if base:
                store.replace(MANIFEST, manifest.encode(), token)
            else:
                store.create(MANIFEST, manifest.encode())
            return manifest
        except Conflict:
            if (failures := failures + 1) == _TRIES:
                raise
