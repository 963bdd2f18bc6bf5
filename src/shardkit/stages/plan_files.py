"""A plan's rows in storage: the key table that it will commit, and the rows of each write task.

The tasks' rows lie in Parquet files of 64 tasks each, in row groups of their own, so a task reads
only its own rows however large the plan is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardkit.commit.work_files import RowGroups, Task, folder_of, unique
from shardkit.format import keys
from shardkit.format.index import open_parquet
from shardkit.format.manifest import KeyTable
from shardkit.planning.chosen import Chosen, PlannedShard
from shardkit.stages.job import Run
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead
from shardkit.writing.sinks import write_key_table, write_parquet

_TASKS_PER_FILE = 64
_ROWS_PER_GROUP = 4096  # what a task holds at once, whatever the size of its shard
_OPTIONS = {
    "compression": "lz4",
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,
}


class PartFiles(NamedTuple):
    """What one part of the source adds to a plan."""

    keys: dict[str, KeyTable]  # its key table, by its name in the plan's folder; none in a dry run
    shards: list[tuple[int, Task]]  # by number, with only this part's rows


def write_part(run: Run, plan: str, chosen: Chosen, *, alone: bool = True) -> PartFiles:
    """Unless the part is `alone`, a runner may repeat this, so each attempt has its own names."""
    if run.options.dry_run:
        return PartFiles({}, [_task(shard, []) for shard in chosen.shards])
    store, folder, attempt = run.job.store, folder_of(plan), "" if alone else f"-{unique()}"
    key_file, schema = f"keys{attempt}.parquet", keys.schema(chosen.found.meta)
    jobs: list[Any] = [
        partial(write_key_table, store, f"{folder}/{key_file}", schema, chosen.key_table())
    ]
    for number, start in enumerate(range(0, len(chosen.shards), _TASKS_PER_FILE)):
        file = f"parts/{number:05d}{attempt}.parquet"
        shards = chosen.shards[start : start + _TASKS_PER_FILE]
        jobs.append(partial(_write_rows, store, folder, file, chosen, shards))
    checksum, *files = map_ahead(lambda job: job(), jobs, threads=4, budget=len(jobs))
    return PartFiles({key_file: checksum}, [shard for shards in files for shard in shards])


def tasks_of(parts: Sequence[PartFiles]) -> list[Task]:
    """Join what the parts hold of each shard. In the parts' order, its rows are in hash order."""
    tasks: dict[tuple[str, int], Task] = {}
    for number, (split, records, size, rows) in (shard for part in parts for shard in part.shards):
        old = tasks.get((split, number), Task(split, 0, 0, []))
        tasks[split, number] = Task(split, old.records + records, old.bytes + size, old.rows + rows)
    return [tasks[place] for place in sorted(tasks)]


def task_rows(store: Store, plan: str, task: Task) -> Iterator[pa.Table]:
    for name, first, end in task.rows:
        with store.open(f"{folder_of(plan)}/{name}") as file:
            rows = open_parquet(file, page_checksum_verification=True)
            for group in range(first, end):
                yield rows.read_row_group(group, use_threads=False)


def draws_on(task: Task, key_file: str) -> bool:
    """Say whether a task has rows of the part with this key table: their names end alike."""
    ending = key_file.rpartition("/keys")[2]
    return any(groups.file.endswith(ending) for groups in task.rows)


def _task(shard: PlannedShard, rows: list[RowGroups]) -> tuple[int, Task]:
    return shard.number, Task(shard.split, len(shard.rows), shard.bytes, rows)


def _write_rows(
    store: Store, folder: str, file: str, chosen: Chosen, shards: Sequence[PlannedShard]
) -> list[tuple[int, Task]]:
    tasks = []
    groups: list[NDArray[np.int32]] = []
    for shard in shards:
        runs = np.split(shard.rows, range(_ROWS_PER_GROUP, len(shard.rows), _ROWS_PER_GROUP))
        tasks.append(_task(shard, [RowGroups(file, len(groups), len(groups) + len(runs))]))
        groups += runs
    schema = chosen.rows_to_write(groups[0][:1]).schema
    write_parquet(store, f"{folder}/{file}", schema, map(chosen.rows_to_write, groups), _OPTIONS)
    return tasks
