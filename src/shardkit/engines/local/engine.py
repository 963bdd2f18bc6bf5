"""The stages on a pool of processes. Listings come back through pipes and are never stored."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from shardkit.commit.protocol import CommitProtocol
from shardkit.engines.local.decoders import Decoders, Quarantine
from shardkit.engines.local.pool import Attempt, Pool
from shardkit.engines.local.worker import tick
from shardkit.progress import Progress
from shardkit.sources.base import Source
from shardkit.stages.begin import begin
from shardkit.stages.commit import commit
from shardkit.stages.job import Job, Run
from shardkit.stages.plan import listing_parts
from shardkit.stages.plan import plan as plan_stage
from shardkit.stages.summary import Summary
from shardkit.stages.write import WriteTask, write_shard, write_tasks

# A shard that shows no progress for this long is written again, with each image in quarantine.
STALL_SECONDS = 120.0

_LONG_JOB_BYTES = 10**10


def run_locally(job: Job, pool: Pool, progress: Progress) -> Summary:
    run = begin(job)
    run = plan_stage(run, _listings(run, pool, progress))
    if tasks := write_tasks(run):
        announce(run, len(tasks), progress)
        progress.stage("Packing", sum(task.records for task in tasks))
        for _ in pool.map(write_task, tasks, advance=progress.advance, patience=STALL_SECONDS):
            pass
    return commit(run)


def _listings(run: Run, pool: Pool, progress: Progress) -> Iterator[pa.Table]:
    for notice in run.notices():
        progress.note(notice)
    progress.stage("Listing", unit="files")
    for table in pool.map(partial(_list, run.source), listing_parts(run, pool.size)):
        progress.advance(len(table))
        yield table
    progress.stage("Planning")


def announce(run: Run, remaining: int, progress: Progress) -> None:
    if plan := CommitProtocol(run.job.store).cached_plan(str(run.plan)):
        if done := len(plan.tasks) - remaining:
            progress.note(f"Resuming: {done:,} of {len(plan.tasks):,} shards are done.")
        if sum(task.bytes for task in plan.tasks) > _LONG_JOB_BYTES:
            for warning in plan.warnings:  # the summary repeats them, but hours later
                progress.note(f"Warning: {warning}")


def _list(source: Source, part: Any, _: Attempt) -> pa.Table:
    return source.list_part(part)


def write_task(task: WriteTask, attempt: Attempt) -> None:
    if attempt.retry:
        with Quarantine() as quarantine:
            write_shard(task, judge=quarantine.judge, tick=tick)
    else:
        with Decoders() as decoders:
            write_shard(task, threads=attempt.threads, delegate=decoders.judge, tick=tick)
