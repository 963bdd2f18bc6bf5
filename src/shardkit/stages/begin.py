"""The first stage: check the job against the destination, and deal with work left there."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from shardkit.commit.protocol import CommitProtocol, State
from shardkit.commit.work_files import (
    Plan,
)
from shardkit.errors import (
    ShardkitError,
    UsageError,
)
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions, flag
from shardkit.planning import recorded_options
from shardkit.reading.manifests import check_not_lost, find_manifest
from shardkit.sources import detect
from shardkit.stages.job import Job, Run
from shardkit.storage import WORK, is_remote, open_file, relative_to
from shardkit.text import some

_HARMLESS = {WORK + "/", ".DS_Store", "lost+found/"}


def preflight(job: Job) -> Run:
    """Refuse what can be seen to be wrong without listing the source. Writes nothing."""
    return _run_of(job, find_manifest(job.store))


def _run_of(job: Job, base: Manifest | None) -> Run:
    dataset = detect.source_dataset(job.sources, job.options.access)
    options = recorded_options.inherit(job.options, job.sources, base, dataset)
    source = detect.open_source(job.sources, options, job.options, dataset, job.table)
    if source.kind in ("folder", "dataset") and _lies_in(job.dest, job.sources[0]):
        raise UsageError(f"The destination {job.dest} lies inside the source. Put it elsewhere.")
    if base is None:
        _refuse_foreign_files(job)
    request = _request(job, source.signature(), options, base)
    handed_on = recorded_options.handed_on(dataset, options) if dataset and not base else {}
    return Run(job, options, source, base.version + 1 if base else 1, request, handed_on)


def begin(job: Job) -> Run:
    """Finish what an earlier run decided, and take up its plan if it is for the same request."""
    base = find_manifest(job.store)
    run, options = _run_of(job, base), job.options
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
                return joined(run, stored) if options.append or run.version == 1 else run
            return run if protocol.abort(plan) else begin(job)
        case State.DECIDED | State.PUBLISHED:
            stored = protocol.read_plan(plan)
            if stored and stored.request == run.request and not options.restart:
                return replace(run, plan=plan)  # the commit stage publishes it, and reports on it
            protocol.publish(plan)
            return begin(job)


def joined(run: Run, stored: Plan, fingerprint: str | None = None) -> Run:
    """Take up an unfinished plan, unless it would give other bytes than this run's own."""
    changes = recorded_options.differences(stored.request, run.request)
    if fingerprint and fingerprint != stored.fingerprint:
        changes.append("the rows differ")
    if changes:
        raise ShardkitError(
            f"{run.job.dest} holds the unfinished work of a different pack, which may still be "
            f"running: {'; '.join(changes)}. Repeat that command to finish it, or add --restart to "
            "discard its uncommitted work."
        )
    return replace(run, plan=stored.id)


def _request(
    job: Job, signature: str, options: PackOptions, base: Manifest | None
) -> dict[str, Any]:
    """Return all that decides a run's bytes, as it reads back from a stored plan's JSON."""
    request = {flag(name): value for name, value in recorded_options.recorded(options).items()}
    for name in ("classes", "exclude"):
        if isinstance(location := getattr(options, name), str):
            store, file = open_file(location, options.access)
            request[flag(name)] = f"a file with hash {xxhash.xxh3_64_hexdigest(store.read(file))}"
    request |= {"the source": " ".join(job.sources), "the content of the source": signature}
    request |= {"the dataset": base and base.id, **recorded_options.codecs()}
    return dict(json.loads(json.dumps(request)))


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
    check_not_lost(job.store)
    # Shards come into place before the first manifest does.
    if CommitProtocol(job.store).claim_on(1).state not in (State.DECIDED, State.PUBLISHED):
        raise ShardkitError(
            f"The destination {job.dest} holds other files ({some(foreign)}) and is not a "
            "shardkit dataset. Give a new or empty folder."
        )
