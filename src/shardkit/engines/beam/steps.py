"""What the pipeline's steps do, and the elements that pass between them. Nothing here is Beam.

A runner may repeat any step, so none deletes its own input. A refusal travels on as an element,
to be raised at the end, after the listings are cleared. A StorageError is raised where it happens,
so that the runner tries again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from shardkit.commit.work_files import folder_of, unique
from shardkit.errors import ShardkitError, StorageError
from shardkit.reading.manifests import find_manifest
from shardkit.sources.base import Source
from shardkit.stages.begin import begin as begin_stage
from shardkit.stages.commit import commit as commit_stage
from shardkit.stages.job import Job, Run
from shardkit.stages.listing import Piece, listing_parts, scan, shelved, size_of
from shardkit.stages.plan import Round, start_plan
from shardkit.stages.plan_steps import overtaken
from shardkit.stages.shelf import Shelf
from shardkit.stages.spooling import rows_version as rows_version
from shardkit.stages.summary import Summary
from shardkit.stages.write import WriteTask, write_shard, write_tasks
from shardkit.storage import WORK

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
    pieces: Sequence[Piece]


@dataclass(frozen=True)
class Planning:
    """The one element that carries a round of planning past its tasks."""

    run: Run
    token: str  # new each time that the round is set up
    round: Round


@dataclass(frozen=True)
class PlanTask:
    token: str
    number: int
    work: Callable[[], Any]


@dataclass(frozen=True)
class Planned:
    token: str
    number: int
    result: Any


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
    pieces = shelved(task.source, scan(task.source, task.parts), Shelf.of(job, task.version))
    return Listed(task.number, pieces), sum(map(size_of, pieces))


def plan(elements: Iterable[Begun | Listed | ShardkitError]) -> list[Run | Planning | PlanTask]:
    """Plan a source of one part. For a larger one, return the first round and its tasks."""
    begun, listed = None, {}
    for element in elements:
        if isinstance(element, ShardkitError):
            raise element
        if isinstance(element, Begun):
            begun = element
        else:
            first = element.pieces[0].sections[0].file if element.number is None else ""
            listed[element.number, first] = element.pieces
    if begun is None or any((number, "") not in listed for number in range(begun.tasks)):
        raise ShardkitError("The runner lost a part of the listing. Use another runner.")
    run = begun.run
    pieces = [piece for task in sorted(listed) for piece in listed[task]]
    with _unless_overtaken(run):
        return _elements(run, start_plan(run, pieces, Shelf.of(run.job, run.version)))


def plan_task(task: PlanTask) -> Planned:
    return Planned(task.token, task.number, task.work())


def go_on(elements: Iterable[Run | Planning | Planned | ShardkitError]) -> list[Any]:
    """End a round of planning, and return the next. A run that is planned already passes."""
    results: dict[tuple[str, int], Any] = {}
    state: Run | Planning | None = None
    for element in elements:
        if isinstance(element, ShardkitError):
            raise element
        if isinstance(element, Planned):
            results[element.token, element.number] = element.result
        else:
            state = element
    if state is None:
        raise ShardkitError("The runner lost a part of the plan. Use another runner.")
    if isinstance(state, Run):
        return [state]
    # After losing a worker, Dask computes earlier steps again, and mixes their results with the
    # first ones. Those of another token may come from another listing, so they do not count.
    with _unless_overtaken(state.run):
        ours = [
            results[state.token, number] if (state.token, number) in results else task()
            for number, task in enumerate(state.round.tasks)
        ]
        return _elements(state.run, state.round.then(ours))


def with_write_tasks(elements: Iterable[Any]) -> list[Run | WriteTask]:
    """End the last round."""
    [run] = go_on(elements)
    return [run, *write_tasks(run)]


def _elements(run: Run, step: Run | Round) -> list[Any]:
    if isinstance(step, Run):
        return [step]
    token = unique()
    tasks = [PlanTask(token, number, task) for number, task in enumerate(step.tasks)]
    return [Planning(run, token, step), *tasks]


@contextmanager
def _unless_overtaken(run: Run) -> Iterator[None]:
    try:
        yield
    except StorageError:
        if (manifest := find_manifest(run.job.store)) and manifest.version >= run.version:
            raise overtaken(run) from None  # and its commit swept the shelf
        raise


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


def store_rows(job: Job, version: int, table: pa.Table) -> Listed:
    """Put rows from a pipeline on the shelf, where they last until commit `version` at most."""
    return Listed(None, shelved(None, [table], Shelf.of(job, version)))


def clear_listings(job: Job) -> None:
    """Remove all that this job has on the shelf, also what dropped attempts left there."""
    store = job.store
    for child in store.children(WORK):
        if child.endswith(f"-{job.id}/"):
            store.delete_tree(folder_of(child[:-1]))
