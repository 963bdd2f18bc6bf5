"""The pipeline: one straight line with no side inputs, which every runner gets right.

Begin -> List -> Plan -> (PlanPart -> EndRound) x 3 -> WriteShard -> Commit -> Conclude

Elements name work; images and listings stay in storage. A source of one part is planned in Plan,
and its run passes through the three rounds untouched.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import GlobalWindows

from shardkit.engines.beam import dataflow, steps
from shardkit.engines.beam.host import Host, host_of
from shardkit.engines.beam.reports import report, report_failure
from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions
from shardkit.sources.containers import rows as byte_rows
from shardkit.sources.containers.spool import SEGMENT_BYTES
from shardkit.sources.lists.source import rows_table
from shardkit.stages.job import Job, Location, Run
from shardkit.stages.plan_rounds import ROUNDS
from shardkit.stages.summary import Summary
from shardkit.stages.write import WriteTask
from shardkit.storage import available_cores, canonical

_LISTERS = 16  # on a cluster; each of them keeps 32 pages of a bucket in flight
_ROWS_PER_BATCH = 50_000

# Dask keeps the number of partitions that Create began with, so one element would mean one worker.
# The pipeline starts from this many, and ignores all but the first.
_SEEDS = 16


class PackImages(beam.PTransform):  # type: ignore[misc]
    """Pack `source` into `dest` as `shardkit.pack` does, with the same options and bytes.

    Apply it to the pipeline. It yields one Summary, after the commit; a refusal fails the pipeline.
    """

    def __init__(
        self, source: Location | Iterable[Location], dest: Location, **options: Any
    ) -> None:
        super().__init__()
        self._job = Job.of(source, dest, options)

    def expand(self, start: Any) -> Any:
        if isinstance(start, beam.PCollection):
            raise UsageError("Apply PackImages to the pipeline itself. PackRows takes rows.")
        return pack_source(start.pipeline, self._job)


class PackRows(beam.PTransform):  # type: ignore[misc]
    """Pack the images that a bounded collection of rows names, in whatever order they come.

    A row is a dict, NamedTuple, dataclass or beam.Row with a `path` under `image_root`, and any of
    `label`, `split` and `meta`. Without `image_root`, it has a `key` and its `image` as bytes. It
    yields one Summary, after the commit; a refusal fails the pipeline.
    """

    def __init__(
        self, dest: Location, *, image_root: Location | None = None, **options: Any
    ) -> None:
        super().__init__()
        checked = PackOptions.from_keywords({**options, "image_root": image_root})
        self._job = Job((), canonical(dest), checked)

    def expand(self, rows: Any) -> Any:
        if not isinstance(rows, beam.PCollection) or not rows.is_bounded:
            raise UsageError("Apply PackRows to a bounded PCollection of rows: a commit needs all.")
        if not rows.windowing.is_default():
            rows = rows | "OneWindow" >> beam.WindowInto(GlobalWindows())
        listed = rows | "StoreRows" >> _step(StoreRows(self._job))
        begun = _begin(rows.pipeline, self._job)
        return _pack((begun, listed) | "Join" >> beam.Flatten(), self._job, None)


def pack_source(pipeline: Any, job: Job, report_name: str | None = None) -> Any:
    """Add the job. The outcome is also left in the destination, as `report_name`."""
    listed = _begin(pipeline, job) | "SpreadListing" >> _Spread() | "List" >> _step(ListSource(job))
    return _pack(listed, job, report_name)


def _begin(pipeline: Any, job: Job) -> Any:
    if dataflow.is_dataflow(pipeline.runner):
        dataflow.refuse_local_paths(job)
        dataflow.ship(pipeline)
    return (
        pipeline
        | "Start" >> beam.Create(range(_SEEDS), reshuffle=False)
        | "Begin" >> _step(Begin(job))
    )


def _pack(listed: Any, job: Job, report_name: str | None) -> Any:
    # A cluster runs a task on each core. A runner in this process runs one task at a time.
    alone = isinstance(listed.pipeline.runner, FnApiRunner | SwitchingDirectRunner)
    threads = job.options.workers or (available_cores() if alone else 1)
    planned = listed | "GatherListing" >> _Gather() | "Plan" >> _step(Plan(job, steps.plan))
    for number in range(1, ROUNDS + 1):
        end = steps.with_write_tasks if number == ROUNDS else steps.go_on
        planned = (
            planned
            | f"SpreadRound{number}" >> _Spread()
            | f"PlanPart{number}" >> _step(PlanPart(job))
            | f"AwaitRound{number}" >> _Gather()
            | f"EndRound{number}" >> _step(Plan(job, end))
        )
    return (
        planned
        | "SpreadShards" >> _Spread()
        | "WriteShard" >> _step(WriteShard(job, report_name, threads))
        | "AwaitShards" >> _Gather()
        | "Commit" >> _step(Commit(job, report_name))
        # So that a runner which retries the raising of a refusal does not repeat the commit.
        | "AwaitCommit" >> _Gather()
        | "Conclude" >> beam.ParDo(Conclude()).with_output_types(Summary)
    )


def each_call(
    pipeline: Any, function: Callable[[int], Any], count: int, finish: Callable[[Any], None]
) -> None:
    """Add the job of `calls.py`. `finish` gets one group of all (number, result)."""
    if dataflow.is_dataflow(pipeline.runner):
        dataflow.ship(pipeline)
    (
        pipeline
        | "Start" >> beam.Create(range(_SEEDS), reshuffle=False)
        | "Number" >> beam.FlatMap(_calls, count)
        | "SpreadCalls" >> _Spread()
        | "Call" >> beam.Map(_call, function)
        | "AwaitCalls" >> _Gather()
        | "Report" >> beam.Map(finish)
    )


def _calls(seed: int, count: int) -> Iterator[Any]:
    yield from (SimpleNamespace(number=number) for number in range(seed, count, _SEEDS))


def _call(call: Any, function: Callable[[int], Any]) -> Any:
    return call.number, function(call.number)


def _step(dofn: Any) -> Any:
    return beam.ParDo(dofn).with_output_types(Any)


class _Gather(beam.PTransform):  # type: ignore[misc]
    """Yields one group of all elements, once every earlier step has ended."""

    def expand(self, elements: Any) -> Any:
        return elements | beam.Map(_under_one_key) | beam.GroupByKey()


class _Spread(beam.PTransform):  # type: ignore[misc]
    """Like Reshuffle, which Dask ignores, with a key for each task."""

    def expand(self, elements: Any) -> Any:
        return elements | beam.Map(_by_number) | beam.GroupByKey() | beam.FlatMap(_members)


def _under_one_key(element: Any) -> tuple[int, Any]:
    return 0, element


def _by_number(element: Any) -> tuple[int, Any]:
    return getattr(element, "number", -1), element


def _members(group: tuple[int, Iterable[Any]]) -> Iterator[Any]:
    yield from group[1]


# The DoFns: `steps.py` with counters. Each passes on what is meant for a later one.


def _count(name: str, amount: int) -> None:
    Metrics.counter("shardkit", name).inc(amount)


class _Step(beam.DoFn):  # type: ignore[misc]
    def __init__(self, job: Job, report_name: str | None = None, threads: int = 1) -> None:
        self.job, self.report_name, self.threads = job, report_name, threads

    def start_bundle(self) -> None:
        self.held: list[Any] = []  # until the bundle ends


class Begin(_Step):
    def process(self, seed: int) -> Iterator[Any]:
        if seed == 0:
            listers = host.pool.size if (host := host_of(self.job)) else _LISTERS
            begun = steps.or_refusal(steps.begin, self.job, listers)
            yield from [begun] if isinstance(begun, ShardkitError) else begun


class _TaskStep(_Step):
    """Runs each task as it comes. With a host, it hands that a whole bundle's tasks at once."""

    task_type: type

    def run(self, tasks: list[Any], host: Host | None) -> list[Any]:
        raise NotImplementedError

    def process(self, element: Any) -> Iterator[Any]:
        if not isinstance(element, self.task_type):
            yield element
        elif host_of(self.job):
            self.held.append(element)
        else:
            yield from self._outcomes([element], None)

    def finish_bundle(self) -> Iterator[Any]:
        if self.held and (host := host_of(self.job)):
            yield from map(GlobalWindows.windowed_value, self._outcomes(self.held, host))

    def _outcomes(self, tasks: list[Any], host: Host | None) -> list[Any]:
        results = steps.or_refusal(self.run, tasks, host)
        return [results] if isinstance(results, ShardkitError) else results


class ListSource(_TaskStep):
    task_type = steps.ListTask

    def run(self, tasks: list[Any], host: Host | None) -> list[Any]:
        here = partial(steps.list_parts, self.job)
        results = list(host.list_all(tasks) if host else map(here, tasks))
        _count("files_listed", sum(files for _, files in results))
        return [listed for listed, _ in results]


class StoreRows(_Step):
    version = held_bytes = 0

    def process(self, row: Any) -> Iterator[Any]:
        self.held.append(row)
        self.held_bytes += 0 if self.job.options.image_root else byte_rows.size_of(row)
        if len(self.held) == _ROWS_PER_BATCH or self.held_bytes >= SEGMENT_BYTES:
            yield steps.or_refusal(self._store)

    def finish_bundle(self) -> Iterator[Any]:
        if self.held:
            yield GlobalWindows.windowed_value(steps.or_refusal(self._store))

    def _store(self) -> steps.Listed:
        rows, self.held, self.held_bytes = self.held, [], 0
        self.version = self.version or steps.rows_version(self.job)
        if (options := self.job.options).image_root:
            table = rows_table(rows, options)
        else:
            table = byte_rows.listing_of(rows, options, self.job.spool(self.version))
        _count("files_listed", len(rows))
        return steps.store_rows(self.job, self.version, table)


class Plan(_Step):
    def __init__(self, job: Job, step: Callable[[Iterable[Any]], list[Any]]) -> None:
        super().__init__(job)
        self.step = step

    def process(self, group: tuple[int, Iterable[Any]]) -> Iterator[Any]:
        planned = steps.or_refusal(self.step, group[1])
        if isinstance(planned, ShardkitError):
            yield planned
        else:
            _count("shards_planned", sum(isinstance(one, WriteTask) for one in planned))
            yield from planned


class PlanPart(_TaskStep):
    task_type = steps.PlanTask

    def run(self, tasks: list[Any], host: Host | None) -> list[Any]:
        return host.plan_all(tasks) if host else list(map(steps.plan_task, tasks))


class WriteShard(_Step):
    def process(self, element: Any) -> Iterator[Any]:
        if host_of(self.job):
            self.held.append(element)
        if not isinstance(element, WriteTask):
            yield element
        elif not host_of(self.job):
            self._counted(lambda: [steps.write(element, self.threads)])

    def finish_bundle(self) -> None:
        tasks = [element for element in self.held if isinstance(element, WriteTask)]
        if tasks and (host := host_of(self.job)):
            run = next(element for element in self.held if isinstance(element, Run))
            self._counted(lambda: host.write_all(run, tasks))

    def _counted(self, writing: Callable[[], list[dict[str, int]]]) -> None:
        # Only a failure stops the other tasks, which could go on for hours.
        if isinstance(results := steps.or_refusal(writing), ShardkitError):
            report_failure(self.job, self.report_name, results)
            raise results
        for counts in results:
            for name, amount in counts.items():
                _count(name, amount)


class Commit(_Step):
    def process(self, group: tuple[int, Iterable[Any]]) -> Iterator[Any]:
        yield report(self.job, self.report_name, steps.commit(self.job, next(iter(group[1]))))


class Conclude(beam.DoFn):  # type: ignore[misc]
    def process(self, group: tuple[int, Iterable[Any]]) -> Iterator[Any]:
        if isinstance(outcome := next(iter(group[1])), ShardkitError):
            raise outcome
        yield outcome
