"""The pipeline: one straight line with no side inputs, which every runner gets right.

Begin -> List -> Plan -> WriteShard -> Commit -> Conclude

Elements name work; images and listings stay in storage.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.window import GlobalWindows

from shardkit.engines.beam import dataflow, dofns
from shardkit.errors import UsageError
from shardkit.options import PackOptions
from shardkit.stages.job import Job, Location
from shardkit.stages.summary import Summary
from shardkit.storage import canonical
from shardkit.storage.threads import available_cores

PLANNING_RAM = "24GB"  # enough for the most images that one run takes

# Only the first seed does anything. Dask keeps the number of partitions that Create gave it.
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
    `label`, `split` and `meta`. It yields one Summary, after the commit; a refusal fails the
    pipeline.
    """

    def __init__(self, dest: Location, *, image_root: Location, **options: Any) -> None:
        super().__init__()
        checked = PackOptions.from_keywords({**options, "image_root": image_root})
        self._job = Job((), canonical(dest), checked)

    def expand(self, rows: Any) -> Any:
        if not isinstance(rows, beam.PCollection) or not rows.is_bounded:
            raise UsageError("Apply PackRows to a bounded PCollection of rows: a commit needs all.")
        if not rows.windowing.is_default():
            rows = rows | "OneWindow" >> beam.WindowInto(GlobalWindows())
        listed = rows | "StoreRows" >> _step(dofns.StoreRows(self._job))
        begun = _begin(rows.pipeline, self._job)
        return _pack((begun, listed) | "Join" >> beam.Flatten(), self._job, None)


def pack_source(pipeline: Any, job: Job, report_name: str | None = None) -> Any:
    """Add the job. The outcome is also left in the destination, as `report_name`."""
    listed = (
        _begin(pipeline, job)
        | "SpreadListing" >> _Spread()
        # One task may get most of a lopsided source.
        | "List" >> _step(dofns.ListSource(job)).with_resource_hints(min_ram=PLANNING_RAM)
    )
    return _pack(listed, job, report_name)


def _begin(pipeline: Any, job: Job) -> Any:
    if dataflow.is_dataflow(pipeline.runner):
        dataflow.refuse_local_paths(job)
        dataflow.ship(pipeline)
    return (
        pipeline
        | "Start" >> beam.Create(range(_SEEDS), reshuffle=False)
        # It reads whole list files.
        | "Begin" >> _step(dofns.Begin(job)).with_resource_hints(min_ram=PLANNING_RAM)
    )


def _pack(listed: Any, job: Job, report_name: str | None) -> Any:
    # A cluster runs a task on each core. A runner in this process runs one task at a time.
    alone = isinstance(listed.pipeline.runner, FnApiRunner | SwitchingDirectRunner)
    threads = job.options.workers or (available_cores() if alone else 1)
    return (
        listed
        | "GatherListing" >> _Gather()
        | "Plan" >> _step(dofns.Plan(job)).with_resource_hints(min_ram=PLANNING_RAM)
        | "SpreadShards" >> _Spread()
        | "WriteShard" >> _step(dofns.WriteShard(job, report_name, threads))
        | "AwaitShards" >> _Gather()
        | "Commit" >> _step(dofns.Commit(job, report_name))
        # So that a runner which retries the raising of a refusal does not repeat the commit.
        | "AwaitCommit" >> _Gather()
        | "Conclude" >> beam.ParDo(dofns.Conclude()).with_output_types(Summary)
    )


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
