"""This machine's cores and screen, lent to a pipeline that runs inside this process.

The in-memory runner has one thread, and threads would share one interpreter lock. Its steps hand
their tasks to the local engine's processes instead, which also survive a decoder's crash.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from shardkit.engines.beam import steps
from shardkit.engines.local import engine
from shardkit.engines.local.pool import Attempt, Pool
from shardkit.errors import ShardkitError
from shardkit.progress import Progress
from shardkit.stages.job import Job, Run
from shardkit.stages.summary import Summary
from shardkit.stages.write import WriteTask
from shardkit.storage import available_cores

_hosts: dict[str, Host] = {}


@dataclass
class Host:
    job: Job
    pool: Pool
    progress: Progress
    outcome: Summary | ShardkitError | None = None

    def list_all(self, tasks: Sequence[steps.ListTask]) -> Iterator[tuple[steps.Listed, int]]:
        self.progress.stage("Listing", unit="files")
        for listed, files in self.pool.map(partial(_list, self.job), tasks):
            self.progress.advance(files)
            yield listed, files
        self.progress.stage("Planning")

    def plan_all(self, tasks: Sequence[steps.PlanTask]) -> list[steps.Planned]:
        with engine.stopping_on_error(self.pool):
            return list(self.pool.map(_plan, tasks, at_once=engine.planners()))

    def write_all(self, run: Run, tasks: Sequence[WriteTask]) -> list[dict[str, int]]:
        engine.announce(run, len(tasks), self.progress)
        self.progress.stage("Packing", sum(task.records for task in tasks))
        advance, patience = self.progress.advance, engine.STALL_SECONDS
        return list(self.pool.map(write_task, tasks, advance=advance, patience=patience))


def host_of(job: Job) -> Host | None:
    return _hosts.get(job.id)


@contextmanager
def hosting(job: Job, progress: Progress) -> Iterator[Host]:
    with Pool(job.options.workers or available_cores(), preload=__name__) as pool:
        _hosts[job.id] = Host(job, pool, progress)
        try:
            yield _hosts[job.id]
        finally:
            del _hosts[job.id]


def _list(job: Job, task: steps.ListTask, _: Attempt) -> tuple[steps.Listed, int]:
    return steps.list_parts(job, task)


def _plan(task: steps.PlanTask, _: Attempt) -> steps.Planned:
    return steps.plan_task(task)


def write_task(task: WriteTask, attempt: Attempt) -> dict[str, int]:
    engine.write_task(task, attempt)
    return steps.write(task)  # finds the receipt
