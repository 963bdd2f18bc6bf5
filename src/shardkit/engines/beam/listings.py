"""Listings on their way to the planner, as Parquet in the destination's work folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from shardkit.commit.work_files import folder_of, unique
from shardkit.format.parquet import open_parquet
from shardkit.stages.job import Job
from shardkit.storage.base import WORK
from shardkit.storage.threads import map_ahead
from shardkit.writing.sinks import write_parquet

_ROWS_PER_FILE = 250_000
_READERS = 8


def store_listing(job: Job, version: int, table: pa.Table) -> list[str]:
    """Return the names of new files that hold `table`. Commit `version` would sweep them away."""
    store, names = job.store, []
    for start in range(0, max(len(table), 1), _ROWS_PER_FILE):
        rows = table.slice(start, _ROWS_PER_FILE)
        names.append(f"{folder_of(f'{version:05d}-{job.id}')}/{unique()}.parquet")
        groups = [rows] if len(rows) else []
        write_parquet(store, names[-1], table.schema, groups, {"compression": "zstd"})
    return names


def load_listings(job: Job, names: Iterable[str]) -> Iterator[pa.Table]:
    for data in map_ahead(job.store.read, names, threads=_READERS):
        yield open_parquet(pa.BufferReader(data)).read(use_threads=False)


def clear_listings(job: Job) -> None:
    """Remove every listing of this job, also those of attempts that the runner dropped."""
    store = job.store
    for child in store.children(WORK):
        if child.endswith(f"-{job.id}/"):
            store.delete_tree(folder_of(child[:-1]))
