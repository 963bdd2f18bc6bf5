"""A plan's rows in storage: the key table that it will commit, and the rows of each write task.

The tasks' rows lie in Parquet files of 64 tasks each, in row groups of their own, so a task reads
only its own rows however large the plan is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardkit.commit.work_files import Task, folder_of
from shardkit.format import keys
from shardkit.format.index import open_parquet
from shardkit.format.manifest import KeyTable
from shardkit.planning.balance import PlannedShard
from shardkit.planning.selection import Selection
from shardkit.storage import Store
from shardkit.storage.threads import map_ahead
from shardkit.writing.sinks import write_key_table, write_parquet

_TASKS_PER_PART = 64
_ROWS_PER_GROUP = 4096  # what a task holds at once, whatever the size of its shard
_PART_OPTIONS = {
    "compression": "lz4",
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,
}


def planned_keys(plan: str) -> str:
    return f"{folder_of(plan)}/keys.parquet"


def _part_name(plan: str, part: int) -> str:
    return f"{folder_of(plan)}/parts/{part:05d}.parquet"


def write_plan_files(store: Store, plan: str, selection: Selection) -> tuple[list[Task], KeyTable]:
    schema, groups = keys.schema(selection.found.meta), selection.key_table()
    jobs: list[Any] = [partial(write_key_table, store, planned_keys(plan), schema, groups)]
    for part, start in enumerate(range(0, len(selection.shards), _TASKS_PER_PART)):
        shards = selection.shards[start : start + _TASKS_PER_PART]
        jobs.append(partial(_write_part, store, plan, part, selection, shards))
    checksum, *parts = map_ahead(lambda job: job(), jobs, threads=4, budget=len(jobs))
    return [task for tasks in parts for task in tasks], checksum


def task_rows(store: Store, plan: str, task: Task) -> Iterator[pa.Table]:
    with store.open(_part_name(plan, task.part)) as file:
        part = open_parquet(file, page_checksum_verification=True)
        for group in range(task.first_group, task.first_group + task.groups):
            yield part.read_row_group(group, use_threads=False)


def _write_part(
    store: Store, plan: str, part: int, selection: Selection, shards: Sequence[PlannedShard]
) -> list[Task]:
    tasks = []
    groups: list[NDArray[np.int32]] = []
    for shard in shards:
        runs = np.split(shard.rows, range(_ROWS_PER_GROUP, len(shard.rows), _ROWS_PER_GROUP))
        tasks.append(Task(shard.split, len(shard.rows), shard.bytes, part, len(groups), len(runs)))
        groups += runs
    schema = selection.rows_to_write(groups[0][:1]).schema
    tables = map(selection.rows_to_write, groups)
    write_parquet(store, _part_name(plan, part), schema, tables, _PART_OPTIONS)
    return tasks
