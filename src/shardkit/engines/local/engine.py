"""The stages on a pool of processes. A listing of one part comes through pipes, unstored."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from shardkit.stages.listing import Listing, drained, gathered, listing_parts, scan, size_of
from shardkit.stages.plan import Round, plan_here, shelf_for
from shardkit.stages.shelf import Shelf
from shardkit.stages.summary import Summary
from shardkit.stages.write import WriteTask, write_shard, write_tasks
from shardkit.storage import memory_bytes

# A shard that shows no progress for this long is written again, with each image in quarantine.
STALL_SECONDS = 120.0

_LONG_JOB_BYTES = 10**10
_PLANNER_BYTES = 4 * 10**9  # a task's three, and room for the page cache


def run_locally(job: Job, pool: Pool, progress: Progress) -> Summary:
    run = begin(job)
    shelf = shelf_for(run)
    listings = _listings(run, shelf, pool, progress)
    run = plan_here(run, listings, shelf, partial(_run_round, pool, progress))
    if tasks := write_tasks(run):
        announce(run, len(tasks), progress)
        progress.stage("Packing", sum(task.records for task in tasks))
        for _ in pool.map(write_task, tasks, advance=progress.advance, patience=STALL_SECONDS):
            pass
    return commit(run)


def _listings(run: Run, shelf: Shelf, pool: Pool, progress: Progress) -> Iterator[Listing]:
    for notice in run.notices():
        progress.note(notice)
    progress.stage("Listing", unit="files")
    with stopping_on_error(pool):
        for listed in pool.map(partial(_list, run.source, shelf), listing_parts(run, pool.size)):
            progress.advance(sum(map(size_of, listed)))
            yield from drained(listed)
    progress.stage("Planning")


def _run_round(pool: Pool, progress: Progress, step: Round) -> list[Any]:
    progress.stage(step.title, len(step.tasks), "tasks")
    results = {}
    with stopping_on_error(pool):
        for number, result in pool.map(_plan, list(enumerate(step.tasks)), at_once=planners()):
            results[number] = result
            progress.advance(1)
    return [results[number] for number in range(len(step.tasks))]


def planners() -> int:
    """Return how many planning tasks the memory of this machine, or container, holds at once."""
    return max(1, memory_bytes() // _PLANNER_BYTES)


@contextmanager
def stopping_on_error(pool: Pool) -> Iterator[None]:
    """So that no worker writes to the shelf after it has been cleared."""
    try:
        yield
    except BaseException:
        pool.stop()
        raise


def announce(run: Run, remaining: int, progress: Progress) -> None:
    if plan := CommitProtocol(run.job.store).cached_plan(str(run.plan)):
        if done := len(plan.tasks) - remaining:
            progress.note(f"Resuming: {done:,} of {len(plan.tasks):,} shards are done.")
        if sum(task.bytes for task in plan.tasks) > _LONG_JOB_BYTES:
            for warning in plan.warnings:  # the summary repeats them, but hours later
                progress.note(f"Warning: {warning}")


def _list(source: Source, shelf: Shelf, part: Any, _: Attempt) -> list[Listing]:
    return gathered(source, scan(source, [part]), shelf)


def _plan(task: tuple[int, Callable[[], Any]], _: Attempt) -> tuple[int, Any]:
    number, result = task[0], task[1]()
    pa.default_memory_pool().release_unused()  # the worker may now be idle for long
    return number, result


def write_task(task: WriteTask, attempt: Attempt) -> None:
    if attempt.retry:
        with Quarantine() as quarantine:
            write_shard(task, judge=quarantine.judge, tick=tick)
    else:
        with Decoders() as decoders:
            write_shard(task, threads=attempt.threads, delegate=decoders.judge, tick=tick)
