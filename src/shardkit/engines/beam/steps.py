"""What the pipeline's steps do, and the elements that pass between them. Nothing here is Beam.

A runner may repeat any step, so none deletes its own input. A refusal travels on as an element,
to be raised at the end, after the listings are cleared. A StorageError is raised where it happens,
so that the runner tries again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from shardkit.commit.protocol import CommitProtocol, State
from shardkit.commit.work_files import folder_of, unique
from shardkit.errors import ShardkitError, StorageError
from shardkit.format.index import open_parquet
from shardkit.reading.manifests import find_manifest
from shardkit.sources.base import Source
from shardkit.stages.begin import begin as begin_stage
from shardkit.stages.commit import commit as commit_stage
from shardkit.stages.job import Job, Run
from shardkit.stages.plan import listing_parts
from shardkit.stages.plan import plan as plan_stage
from shardkit.stages.request import preflight
from shardkit.stages.summary import Summary
from shardkit.stages.write import WriteTask, write_shard, write_tasks
from shardkit.storage import WORK
from shardkit.storage.threads import map_ahead
from shardkit.writing.sinks import write_parquet

_ROWS_PER_FILE = 250_000
_READERS = 8

T = TypeVar("T")


@dataclass(frozen=True)
class Begun:
    """The one element that carries the run to the planner."""

    run: Run
    tasks: int  # that list the source


@dataclass(frozen=True)
class ListTask:
    source: Source
    version: int
    number: int
    parts: Sequence[Any]


@dataclass(frozen=True)
class Listed:
    number: int | None  # of its task; rows from a pipeline have none
    names: Sequence[str]


def or_refusal(step: Callable[..., T], *arguments: Any) -> T | ShardkitError:
    """Return what the step returns, or the error that no retry would cure."""
    try:
        return step(*arguments)
    except StorageError:
        raise
    except ShardkitError as refusal:
        return refusal


def begin(job: Job, listers: int) -> list[Begun | ListTask]:
    run = begin_stage(job)
    parts = listing_parts(run, listers)
    count = min(len(parts), 2 * listers)  # few, since each holds a copy of the source
    tasks = [ListTask(run.source, run.version, n, parts[n::count]) for n in range(count)]
    return [Begun(run, count), *tasks]


def list_parts(job: Job, task: ListTask) -> tuple[Listed, int]:
    """Return where the task's listing is stored, and how many files it names."""
    table = pa.concat_tables(task.source.list_part(part) for part in task.parts)
    return Listed(task.number, store_listing(job, task.version, table)), len(table)


def rows_version(job: Job) -> int:
    """Return the commit until which stored rows must last.

    They are stored while `begin` runs. If that publishes an earlier run's commit, the clearing up
    after it must not delete them.
    """
    version = preflight(job).version
    state = CommitProtocol(job.store).claim_on(version).state
    return version + (state in (State.DECIDED, State.PUBLISHED))


def plan(elements: Iterable[Begun | Listed | ShardkitError]) -> list[Run | WriteTask]:
    begun, listed = None, {}
    for element in elements:
        if isinstance(element, ShardkitError):
            raise element
        if isinstance(element, Begun):
            begun = element
        else:
            listed[element.names[0] if element.number is None else element.number] = element.names
    if begun is None or any(number not in listed for number in range(begun.tasks)):
        raise ShardkitError("The runner lost a part of the listing. Use another runner.")
    run = begun.run
    names = sorted(name for names in listed.values() for name in names)
    try:
        run = plan_stage(run, _load_listings(run.job, names))
    except StorageError:
        if (manifest := find_manifest(run.job.store)) and manifest.version >= run.version:
            raise ShardkitError(  # and its commit swept the listings away
                f"Another pack has just committed to {run.job.dest}. Run this one again."
            ) from None
        raise
    return [run, *write_tasks(run)]


def write(task: WriteTask, threads: int = 1) -> dict[str, int]:
    """Write the task's shard unless that is done, and return what to add to the counters."""
    if (receipt := write_shard(task, threads=threads)) is None:
        return {}
    shard, converted, skips = receipt.built
    return {
        "shards_written": 1,
        "bytes_written": shard.data.bytes,
        "images_packed": shard.records,
        "images_converted": sum(converted.values()),
        "images_skipped": len(skips),
    }


def commit(job: Job, outcome: Run | ShardkitError) -> Summary | ShardkitError:
    clear_listings(job)
    return or_refusal(commit_stage, outcome) if isinstance(outcome, Run) else outcome


# Listings travel to the planner as Parquet in the destination's work folder, not through Beam.


def store_listing(job: Job, version: int, table: pa.Table) -> list[str]:
    """Return the names of new files that hold `table`. They last until commit `version` at most."""
    store, names = job.store, []
    for start in range(0, max(len(table), 1), _ROWS_PER_FILE):
        rows = table.slice(start, _ROWS_PER_FILE)
        names.append(f"{folder_of(f'{version:05d}-{job.id}')}/{unique()}.parquet")
        groups = [rows] if len(rows) else []
        write_parquet(store, names[-1], table.schema, groups, {"compression": "zstd"})
    return names


def _load_listings(job: Job, names: Iterable[str]) -> Iterator[pa.Table]:
    for data in map_ahead(job.store.read, names, threads=_READERS):
        yield open_parquet(pa.BufferReader(data)).read(use_threads=False)


def clear_listings(job: Job) -> None:
    """Remove every listing of this job, also those of attempts that the runner dropped."""
    store = job.store
    for child in store.children(WORK):
        if child.endswith(f"-{job.id}/"):
            store.delete_tree(folder_of(child[:-1]))
