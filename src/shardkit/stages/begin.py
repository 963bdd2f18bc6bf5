"""The first stage: deal with the work that earlier runs have left at the destination."""

from __future__ import annotations

from dataclasses import replace

from shardkit.commit.protocol import CommitProtocol, State
from shardkit.commit.work_files import (
    Plan,
)
from shardkit.errors import (
    ShardkitError,
)
from shardkit.planning import recorded_options
from shardkit.reading.manifests import find_manifest
from shardkit.stages.job import Job, Run
from shardkit.stages.request import run_of


def begin(job: Job) -> Run:
    """Finish what an earlier run decided, and take up its plan if it is for the same request."""
    base = find_manifest(job.store)
    run, options = run_of(job, base), job.options
    if options.dry_run:
        return run
    protocol = CommitProtocol(job.store)
    if base:
        protocol.clear_up(base)
    state, plan, _ = protocol.claim_on(run.version)
    match state:
        case State.UNCLAIMED:
            return run
        case State.ABORTED:
            protocol.abort(plan)  # the run that aborted it may have been killed before deleting it
            return run
        case State.WRITING:
            stored = protocol.read_plan(plan)
            # A runner may repeat this stage, and --restart must not discard the job's own plan.
            if stored and (not options.restart or stored.job == job.id):
                # Without --append, a pack into a dataset only checks it, and leaves an append be.
                return join_plan(run, stored) if options.append or run.version == 1 else run
            return run if protocol.abort(plan) else begin(job)
        case State.DECIDED | State.PUBLISHED:
            stored = protocol.read_plan(plan)
            if stored and not (options.restart or _changes(stored, run)):
                return replace(run, plan=plan)  # the commit stage publishes it, and reports on it
            protocol.publish(plan)
            return begin(job)


def _changes(stored: Plan, run: Run) -> list[str]:
    return recorded_options.differences(stored.request, run.request)


def join_plan(run: Run, stored: Plan, fingerprint: str | None = None) -> Run:
    """Take up an unfinished plan, unless it would give other bytes than this run's own."""
    changes = _changes(stored, run)
    if fingerprint and fingerprint != stored.fingerprint:
        changes.append("the rows differ")
    if changes:
        raise ShardkitError(
            f"{run.job.dest} holds the unfinished work of a different pack, which may still be "
            f"running: {'; '.join(changes)}. Repeat that command to finish it, or add --restart to "
            "discard its uncommitted work."
        )
    return replace(run, plan=stored.id)
