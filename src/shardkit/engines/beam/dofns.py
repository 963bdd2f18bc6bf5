"""The steps as DoFns, with their counters. Each passes on the elements meant for a later one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows

from shardkit.engines.beam import steps
from shardkit.engines.beam.host import host_of
from shardkit.engines.beam.listings import store_listing
from shardkit.engines.beam.reports import report, report_failure
from shardkit.errors import ShardkitError
from shardkit.sources.lists import rows_table
from shardkit.stages.job import Job, Run
from shardkit.stages.write import WriteTask

_LISTERS = 16  # on a cluster; each of them keeps 32 pages of a bucket in flight
_ROWS_PER_BATCH = 50_000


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


class ListSource(_Step):
    def process(self, element: Any) -> Iterator[Any]:
        if not isinstance(element, steps.ListTask):
            yield element
        elif host_of(self.job):
            self.held.append(element)
        else:
            yield from self._counted(lambda: [steps.list_parts(self.job, element)])

    def finish_bundle(self) -> Iterator[Any]:
        if self.held and (host := host_of(self.job)):
            listed = self._counted(lambda: list(host.list_all(self.held)))
            yield from map(GlobalWindows.windowed_value, listed)

    def _counted(self, listing: Callable[[], list[tuple[steps.Listed, int]]]) -> list[Any]:
        results = steps.or_refusal(listing)
        if isinstance(results, ShardkitError):
            return [results]
        _count("files_listed", sum(files for _, files in results))
        return [listed for listed, _ in results]


class StoreRows(_Step):
    version = 0

    def process(self, row: Any) -> Iterator[Any]:
        self.held.append(row)
        if len(self.held) == _ROWS_PER_BATCH:
            yield steps.or_refusal(self._store)

    def finish_bundle(self) -> Iterator[Any]:
        if self.held:
            yield GlobalWindows.windowed_value(steps.or_refusal(self._store))

    def _store(self) -> steps.Listed:
        rows, self.held = self.held, []
        self.version = self.version or steps.rows_version(self.job)
        names = store_listing(self.job, self.version, rows_table(rows, self.job.options))
        _count("files_listed", len(rows))
        return steps.Listed(None, names)


class Plan(_Step):
    def process(self, group: tuple[int, Iterable[Any]]) -> Iterator[Any]:
        planned = steps.or_refusal(steps.plan, group[1])
        if isinstance(planned, ShardkitError):
            yield planned
        else:
            _count("shards_planned", len(planned) - 1)
            yield from planned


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
