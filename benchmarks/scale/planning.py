"""The real plan stage, with its stored plan, on a synthetic listing of up to 8 TB."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import measure, sets, tables
from shardkit.commit.protocol import CommitProtocol
from shardkit.sources.base import MAX_IMAGES
from shardkit.stages.begin import begin
from shardkit.stages.job import Job
from shardkit.stages.plan import plan
from shardkit.stages.plan_files import task_rows
from shardkit.stages.summary import SplitSummary
from shardkit.storage import Access, listing, open_store
from shardkit.text import format_size

_CLASSES = 1_000
_ROWS_PER_TABLE = 250_000
_MEAN_BYTES = 110_000
_SIGMA = 1.2  # log-normal: a median of 54 KB, and one file in a million above 16 MB


class Listing:
    """Tables of ImageNet-like names, such as n00000042/n00000042_012345678.JPEG.

    As in a real listing, a folder's files come together and in no order.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self.seconds = 0.0

    def __iter__(self) -> Iterator[pa.Table]:
        for start in range(0, self._count, _ROWS_PER_TABLE):
            started = time.perf_counter()
            table = self._table(start, min(self._count, start + _ROWS_PER_TABLE))
            self.seconds += time.perf_counter() - started
            yield table

    def _table(self, start: int, stop: int) -> pa.Table:
        random, numbers = np.random.default_rng(start), np.arange(start, stop)
        folder = _digits(numbers * _CLASSES // self._count, 8)
        file = _digits(numbers * 387_420_489 % 10**9, 9)  # coprime, so each name comes once
        names = pc.binary_join_element_wise("n", folder, "/n", folder, "_", file, ".JPEG", "")
        sizes = random.lognormal(np.log(_MEAN_BYTES) - _SIGMA**2 / 2, _SIGMA, len(numbers))
        versions = random.integers(16 * 10**17, 17 * 10**17, len(numbers))
        columns = [names, sizes.astype(np.int64) + 500, versions, pa.nulls(len(numbers))]
        return pa.table(columns, names=listing.SCHEMA.names).cast(listing.SCHEMA)


def _digits(numbers: np.ndarray, width: int) -> pa.Array:
    return pc.ascii_lpad(pa.array(numbers).cast(pa.string()), width, "0")


def make_plan(folder: str, count: int) -> dict[str, Any]:
    source = Path(folder, "source")
    source.mkdir()
    (source / "unlisted.jpg").touch()  # an empty source is refused before any listing
    names, started = Listing(count), time.perf_counter()
    run = plan(begin(Job.of(source, Path(folder, "dest"), {})), names)
    seconds = time.perf_counter() - started - names.seconds
    return {"seconds": seconds, "generating": names.seconds, "plan": run.plan}


def load_one_task(folder: str, plan: str) -> dict[str, Any]:
    """Load what a write task loads, and summarise the plan's shards."""
    store, process = open_store(Path(folder, "dest"), Access()), psutil.Process()
    before, started = process.io_counters().read_chars, time.perf_counter()
    tasks = CommitProtocol(store).read_plan(plan).tasks
    rows = sum(map(len, task_rows(store, plan, tasks[len(tasks) // 2])))
    return {
        "seconds": time.perf_counter() - started,
        "read": process.io_counters().read_chars - before,
        "rows": rows,
        "shards": asdict(SplitSummary.of([t.records for t in tasks], [t.bytes for t in tasks])),
    }


def report(full_count: int, given: Namespace, *, seconds: float | None, gigabytes: float) -> None:
    count = sets.scaled(full_count)
    with measure.scratch() as folder:
        made = measure.call("scale.planning", "make_plan", folder, count)
        task = measure.call("scale.planning", "load_one_task", folder, made.result["plan"])
        stored = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    shards = SplitSummary(**task.result["shards"])
    measure.expect("planned records", shards.records, count)

    title = f"Planning {count:,} synthetic files"
    size = f"{format_size(shards.bytes)} in {shards.shards:,} shards"
    tables.heading(
        f"{title}: {size} (the limit for one run is {MAX_IMAGES:,})", "work", *tables.COST
    )
    apart = f"not counting {made.result['generating']:.1f} s to invent the names"
    tables.row(f"plan, and store {format_size(stored)}; {apart}", *tables.cost([made]))
    loaded = f"{task.result['rows']:,} rows, reading {format_size(task.result['read'])}"
    tables.row(f"one write task loads {loaded}", *tables.cost([task]))

    tables.heading(f"{title}: the targets", *tables.TARGET)
    if seconds:
        tables.at_most("time", made.seconds, seconds, " s")
    tables.at_most("memory", made.memory.total / 1e9, gigabytes, " GB")
    tables.at_most("records, max - min", shards.record_spread, 1, "")
    tables.at_most("planned bytes, (max - min) / mean", 100 * shards.byte_spread, 0.1, "%")
