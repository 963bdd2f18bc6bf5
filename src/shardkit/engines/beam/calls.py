"""Numbered calls of one function, run as a pipeline of their own. `verify --runner` uses it.

Their results come back in one file: in Beam's --temp_location, or else in the work folder.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from apache_beam.options.pipeline_options import GoogleCloudOptions

from shardkit.commit.protocol import CommitProtocol
from shardkit.commit.work_files import folder_of, new_id
from shardkit.engines.beam import dataflow, flags, launch
from shardkit.engines.beam.transforms import each_call
from shardkit.errors import ShardkitError, StorageError
from shardkit.progress import Progress
from shardkit.stages.job import Job
from shardkit.storage import Access, open_store

_RESULTS = "results.json"


def call_on_beam(
    function: Callable[[int], Any],
    count: int,
    job: Job,
    version: int,
    runner: str,
    beam_args: Sequence[str],
    progress: Progress,
) -> list[Any]:
    """Return `function` of each number below `count`. It may be repeated, and must give JSON.

    `job` names the dataset, which has this `version`.
    """
    engine = flags.runner_named(runner)
    options = flags.options_for(engine, beam_args)
    folder = folder_of(new_id(version + 2))  # it outlasts an append that commits meanwhile
    if on_dataflow := dataflow.is_dataflow(engine):
        dataflow.refuse_local_paths(job)
        dataflow.check_options(options)
        dataflow.fill_options(options, job, folder)
    temporary = options.view_as(GoogleCloudOptions).temp_location or job.store.locate(folder)
    above, name = open_store(temporary, job.access), f"shardkit-{job.id}"
    store = open_store(home := above.locate(name), job.access)
    try:
        store.create("started", b"")
    except StorageError as error:  # now, and not after hours of work
        raise StorageError(f"{error} Give --temp_location a place for the results.") from error

    pipeline = launch.new_pipeline(engine, options)
    each_call(pipeline, function, count, partial(_store, home, job.access))
    try:
        with launch.no_tracebacks_of_ours():
            result, failure = pipeline.run(), None
            if on_dataflow:
                progress.note(f"Dataflow job: {(url := dataflow.job_url(options, result))}")
                failure = dataflow.wait_for(engine, result, url, advice="")
            else:
                result.wait_until_finish()
    except Exception as error:
        failure = launch.explained(error, "The pipeline failed", advice="")
    results = dict(json.loads(CommitProtocol(store).find(_RESULTS) or b"[]"))
    with suppress(StorageError):  # which must not hide the job's own error
        above.delete_tree(name)
    launch.clear(job, folder, existed=True)
    if len(results) < count:
        raise failure or ShardkitError(
            f"The pipeline ended, but left no results in {home}. Do its workers see that folder?"
        )
    return [results[number] for number in range(count)]


def _store(home: str, access: Access, group: tuple[int, Iterable[Any]]) -> None:
    results = json.dumps(list(group[1])).encode()
    CommitProtocol(open_store(home, access)).write_once(_RESULTS, results)
