"""The real list, plan and commit stages, on an invented listing of 8 TB and more."""

from __future__ import annotations

import json
import os
import sys
import time
from argparse import Namespace
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from benchmarks import measure, sets, tables
from benchmarks.measure import Run
from benchmarks.peers.common import PROCESSES
from shardkit.commit.protocol import CommitProtocol
from shardkit.commit.work_files import Receipt, attempts_folder, receipt_name, receipts_folder
from shardkit.format.manifest import Checksum, Shard
from shardkit.stages.begin import begin
from shardkit.stages.commit import commit
from shardkit.stages.job import Job
from shardkit.stages.plan_files import task_rows
from shardkit.stages.summary import SplitSummary
from shardkit.storage import Access, open_store
from shardkit.text import format_size
from shardkit.writing.shard_builder import SUFFIXES, Built, Skip

_GIGABYTES = 3
_EIGHT_TERABYTES = 73_000_000

_seconds_a_name: dict[int, float] = {}


def _plan(folder: Path, count: int, release: Path | None = None) -> Run:
    command = [sys.executable, "-m", "benchmarks.scale.invented", folder, count]
    run = measure.run(command, {"PYTHONPATH": str(release.resolve() / "src")} if release else None)
    return replace(run, result=json.loads((folder / "result.json").read_text()))


def load_one_task(folder: str) -> dict[str, Any]:
    """Load what a write task loads, and summarise the plan's shards."""
    store, process = open_store(Path(folder, "dest"), Access()), psutil.Process()
    plan = CommitProtocol(store).claim_on(1).plan
    before, started = process.io_counters().read_chars, time.perf_counter()
    tasks = CommitProtocol(store).read_plan(plan).tasks
    rows = sum(map(len, task_rows(store, plan, tasks[len(tasks) // 2])))
    return {
        "seconds": time.perf_counter() - started,
        "read": process.io_counters().read_chars - before,
        "rows": rows,
        "shards": asdict(SplitSummary.of([t.records for t in tasks], [t.bytes for t in tasks])),
    }


def commit_simulated(folder: str) -> dict[str, Any]:
    """Commit shards that are holes. Every tenth skips an image, so all keys are written again."""
    run = begin(Job.of(Path(folder, "source"), Path(folder, "dest"), {}))
    store = run.job.store
    for name in (attempts_folder(run.plan), receipts_folder(run.plan)):
        os.makedirs(store.locate(name))
    for number, task in enumerate(CommitProtocol(store).read_plan(run.plan).tasks):
        stem, sizes, skips = f"{attempts_folder(run.plan)}/{number}", (task.bytes, 1, 1), []
        for suffix, size in zip(SUFFIXES, sizes, strict=True):
            with open(store.locate(stem + suffix), "wb") as file:
                file.truncate(size)
        if number % 10 == 0:
            key = next(task_rows(store, run.plan, task))["key"][0].as_py()
            skips = [Skip(key, "corrupt", "simulated", retry=False)]
        shard = Shard(task.records - len(skips), *(Checksum(size, 0) for size in sizes))
        receipt = Receipt(stem, Built(shard, {}, skips))
        Path(store.locate(receipt_name(run.plan, number))).write_bytes(receipt.encode())
    started = time.perf_counter()
    found = commit(run).found
    return {"seconds": time.perf_counter() - started, "found": found}


def report(full_count: int | None, given: Namespace) -> None:
    count, earlier = sets.scaled(full_count) if full_count else given.names, None
    if given.release and count <= 100_000_000:  # the most that release 1.0 takes
        with measure.scratch() as folder:
            earlier = _plan(folder, count, given.release)
    with measure.scratch() as folder:
        made = _plan(folder, count)
        task = measure.call("scale.planning", "load_one_task", folder)
        committed = measure.call("scale.planning", "commit_simulated", folder)
        again = _plan(folder, count) if given.again else None
        keys = [path.stat().st_size for path in folder.glob("dest/keys/*")]
    shards = SplitSummary(**task.result["shards"])
    measure.expect("planned records", shards.records, count)
    measure.expect("committed or skipped images", committed.result["found"], count)

    title = f"Planning {count:,} invented files with {PROCESSES} workers"
    size = f"{format_size(shards.bytes)} in {shards.shards:,} shards"
    tables.heading(f"{title}: {size}", "work", *tables.COST, "CPU seconds")
    for name, run in (("--release", earlier), ("this release", made)):
        if run:
            steps = pairwise(run.result["starts"].items())
            stages = ", ".join(f"{stage} {end - start:.0f} s" for (stage, start), (_, end) in steps)
            work = f"{name}: {stages}; {format_size(run.result['disk'])} of disk"
            tables.row(work, *tables.cost([run]), f"{run.cpu_seconds:,.0f}")
    loaded = f"{task.result['rows']:,} rows, reading {format_size(task.result['read'])}"
    tables.row(f"one write task loads {loaded}", *tables.cost([task]), "")
    written = f"{format_size(sum(keys))} of keys in {len(keys)} files"
    tables.row(f"commit of simulated shards, writing {written}", *tables.cost([committed]), "")
    if again:
        work = f"the same command, which finds it up to date; {format_size(again.result['disk'])}"
        tables.row(f"{work} of disk", *tables.cost([again]), f"{again.cpu_seconds:,.0f}")

    tables.heading(f"{title}: the targets", *tables.TARGET)
    largest = max(run.memory.largest for run in (made, committed))
    tables.at_most("memory of a process", largest / 1e9, _GIGABYTES, " GB")
    if earlier:
        tables.at_most("time, against --release", made.seconds / earlier.seconds, 1, "x")
    if usual := _seconds_a_name.get(sets.scaled(_EIGHT_TERABYTES)):
        tables.at_most("time a name, against plan73", made.seconds / count / usual, 1.3, "x")
    _seconds_a_name[count] = made.seconds / count
    tables.at_most("records, max - min", shards.record_spread, 1, "")
    tables.at_most("planned bytes, (max - min) / mean", 100 * shards.byte_spread, 0.1, "%")
