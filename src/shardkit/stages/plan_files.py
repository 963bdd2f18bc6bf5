"""A plan's rows in storage: the key table to be, and parts from which a task reads only its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardkit.commit.work_files import Task, folder_of
from shardkit.format import keys
from shardkit.format.manifest import KeyTable
from shardkit.format.parquet import open_parquet
from shardkit.planning.arrange import Placed
from shardkit.planning.draft import Draft
from shardkit.sources import columns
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


def write_plan_files(
    store: Store, plan: str, draft: Draft, placed: Sequence[Placed]
) -> tuple[list[Task], KeyTable]:
    awaited = sorted((key, split) for split, key in draft.awaited)
    jobs: list[Any] = [partial(_write_keys, store, plan, draft, placed, awaited)]
    for part, start in enumerate(range(0, len(placed), _TASKS_PER_PART)):
        shards = placed[start : start + _TASKS_PER_PART]
        jobs.append(partial(_write_part, store, plan, part, draft, shards))
    checksum, *parts = map_ahead(lambda job: job(), jobs, threads=4, budget=len(jobs))
    return [task for tasks in parts for task in tasks], checksum


def task_rows(store: Store, plan: str, task: Task) -> Iterator[pa.Table]:
    with store.open(_part_name(plan, task.part)) as file:
        part = open_parquet(file, page_checksum_verification=True)
        for group in range(task.first_group, task.first_group + task.groups):
            yield part.read_row_group(group, use_threads=False)


def _write_part(
    store: Store, plan: str, part: int, draft: Draft, shards: Sequence[Placed]
) -> list[Task]:
    tasks = []
    groups: list[NDArray[np.int32]] = []
    for shard in shards:
        runs = np.split(shard.rows, range(_ROWS_PER_GROUP, len(shard.rows), _ROWS_PER_GROUP))
        tasks.append(Task(shard.split, len(shard.rows), shard.bytes, part, len(groups), len(runs)))
        groups += runs
    table = draft.found.table
    table = table.select([name for name in table.column_names if name != "detail"])

    def rows_of(rows: NDArray[np.int32]) -> pa.Table:
        taken = _plain(table.take(rows)).append_column("label", pa.array(draft.label[rows]))
        return taken.append_column("retry", pa.array(draft.retry[rows]))

    schema = rows_of(groups[0][:1]).schema
    write_parquet(store, _part_name(plan, part), schema, map(rows_of, groups), _PART_OPTIONS)
    return tasks


def _plain(table: pa.Table) -> pa.Table:
    fields = [
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        for field in table.schema
    ]
    return table.cast(pa.schema(fields))


def _write_keys(
    store: Store, plan: str, draft: Draft, placed: Sequence[Placed], awaited: list[tuple[str, str]]
) -> KeyTable:
    shard = np.full(len(draft.found), -1, np.int32)
    for one in placed:
        shard[one.rows] = one.number
    schema = keys.schema(draft.meta)

    def groups() -> Iterator[pa.Table]:
        waiting = _awaited_rows(awaited, schema)
        for start in range(0, len(shard), keys.ROWS_PER_GROUP):
            rows = _key_rows(draft, shard, slice(start, start + keys.ROWS_PER_GROUP), schema)
            if len(waiting):
                due = pc.less_equal(waiting["key"], rows["key"][-1])
                rows = pa.concat_tables([rows, waiting.filter(due)]).sort_by("key")
                waiting = waiting.filter(pc.invert(due))
            yield rows
        if len(waiting):
            yield waiting

    return write_key_table(store, planned_keys(plan), schema, groups())


def _key_rows(draft: Draft, shard: NDArray[np.int32], rows: slice, schema: pa.Schema) -> pa.Table:
    found = draft.found
    table = found.table[rows]
    values = dict(zip(table.column_names, table.columns, strict=True))
    values.setdefault("path", values["key"])
    values["split"] = columns.named(found.split[rows], found.splits)
    values["label"] = pa.array(draft.label[rows])
    values["shard"] = pa.array(shard[rows], mask=shard[rows] < 0)
    values["reason"] = columns.named(found.reason[rows], found.reasons)
    text = pa.large_string()
    usual = pa.array([found.details.get(reason) for reason in found.reasons], text)
    usual = usual.take(values["reason"].indices)
    values["detail"] = (
        pc.coalesce(values["detail"].cast(text), usual) if "detail" in values else usual
    )
    return _conform(values, len(table), schema)


def _awaited_rows(awaited: list[tuple[str, str]], schema: pa.Schema) -> pa.Table:
    fixed = {"label": -1, "size": -1, "version": 0}
    values = {"reason": keys.EXCLUDED, "detail": keys.NOT_IN_SOURCE, **fixed}
    return pa.Table.from_pylist([{"key": k, "split": s, **values} for k, s in awaited], schema)


def _conform(values: dict[str, Any], count: int, schema: pa.Schema) -> pa.Table:
    arrays = [
        values[field.name].cast(field.type) if field.name in values else pa.nulls(count, field.type)
        for field in schema
    ]
    return pa.table(arrays, schema=schema)
