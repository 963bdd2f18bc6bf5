"""Running one pack as a pipeline of its own, and ending as the local engine would."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.options import pipeline_options as groups
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardkit.commit.work_files import folder_of, new_id
from shardkit.engines.beam import dataflow, flags
from shardkit.engines.beam.host import hosting
from shardkit.engines.beam.reports import Outcome, error_in, find_report, watching
from shardkit.engines.beam.steps import clear_listings
from shardkit.engines.beam.transforms import pack_source
from shardkit.errors import ShardkitError, StorageError, UsageError
from shardkit.progress import Progress
from shardkit.stages.job import Job, Run
from shardkit.stages.request import preflight
from shardkit.stages.summary import Summary
from shardkit.storage import WORK, is_remote

_KEPT = "Finished shards are kept: run the same command to go on."


def run_on_beam(
    job: Job, runner: str, beam_args: Sequence[str], *, wait: bool, progress: Progress
) -> Summary:
    """Return the job's summary or raise its error. Mistakes that show early submit nothing."""
    started = time.time()
    engine = flags.runner_named(runner)
    options = flags.options_for(engine, beam_args)
    wait = wait and not options.view_as(groups.StandardOptions).no_wait_until_finish
    if on_dataflow := dataflow.is_dataflow(engine):
        dataflow.refuse_local_paths(job)
        dataflow.check_options(options)
    elif not wait:
        raise UsageError(f"--no-wait is only for DataflowRunner: {runner} needs this process.")
    run = preflight(job)
    for notice in run.notices():
        progress.note(notice)
    # The report and Dataflow's staged files must outlast two commits: an earlier run's, which this
    # one may publish first, and its own. With --no-wait, the commit after those deletes them.
    folder = folder_of(new_id(run.version + 2))
    with no_tracebacks_of_ours():
        if on_dataflow:
            outcome = _on_dataflow(run, engine, options, folder, wait, progress)
        else:
            outcome = _on_other_runner(run, engine, options, folder, progress)
    if isinstance(outcome, ShardkitError):
        raise outcome
    return replace(outcome, seconds=time.time() - started)


def _on_other_runner(
    run: Run, engine: Any, options: Any, folder: str, progress: Progress
) -> Outcome:
    job, name, direct = run.job, f"{folder}/report.json", options.view_as(groups.DirectOptions)
    alone = direct.direct_running_mode == "in_memory" and direct.direct_num_workers == 1
    existed = is_remote(job.dest) or os.path.lexists(job.dest)
    pipeline = _pipeline(job, engine, options, name)
    failure = None
    with ExitStack() as stack:
        host = None
        if type(engine) is FnApiRunner and alone:
            host = stack.enter_context(hosting(job, progress))
        else:
            stack.enter_context(watching(run, progress))
        try:
            pipeline.run().wait_until_finish()
        except Exception as error:
            failure = explained(error, "The pipeline failed")
    outcome = (host.outcome if host else find_report(job, name)) or failure
    clear(job, folder, existed)
    return outcome or _unreported(job)


def _on_dataflow(
    run: Run, engine: Any, options: Any, folder: str, wait: bool, progress: Progress
) -> Outcome:
    job = run.job
    dataflow.refuse_local_paths(job, run.source.root)
    dataflow.fill_options(options, job, folder)
    template = options.view_as(groups.GoogleCloudOptions).template_location
    name = f"{folder}/report.json" if wait and not template else None
    pipeline = _pipeline(job, engine, options, name)
    progress.stage("Submitting to Dataflow")
    try:
        result = pipeline.run()
    except Exception as error:  # the staged files stay: a job whose reply was lost needs them
        return explained(error, "The job could not be submitted")
    if options.view_as(groups.TestOptions).dry_run:
        note = "Beam's --dry_run only checked the job for Dataflow. --dry-run shows the plan."
        return Summary(status="dry_run", dest=job.dest, version=run.version - 1, warnings=[note])
    url = None if template else dataflow.job_url(options, result)
    if url:
        progress.note(f"Dataflow job: {url}")
    if not (url and name):
        return Summary(status="submitted", dest=job.dest, version=run.version - 1, job_url=url)
    progress.note("The job goes on if this command is stopped. Cancel it at that address.")
    with watching(run, progress):
        try:
            failure = dataflow.wait_for(engine, result, url, _KEPT)
        except Exception as error:
            return explained(error, f"Lost sight of the job, which may still be running at {url}")
    outcome = find_report(job, name) or failure or _unreported(job)
    clear(job, folder, existed=True)
    return replace(outcome, job_url=url) if isinstance(outcome, Summary) else outcome


def _pipeline(job: Job, engine: Any, options: Any, report_name: str | None) -> Any:
    pack_source(pipeline := new_pipeline(engine, options), job, report_name)
    return pipeline


def new_pipeline(engine: Any, options: Any) -> Any:
    try:
        return beam.Pipeline(engine, options)
    except ValueError as error:  # Beam's own check of its flags
        raise UsageError(" ".join(str(error).split("\n")[1:]) or str(error)) from None


def explained(error: Exception, what: str, advice: str = _KEPT) -> ShardkitError:
    """Return a pipeline's error as one of ours. Ctrl-C is raised."""
    if interrupt := _interrupt_behind(error):
        raise interrupt from None
    if not (ours := error_in(error)):
        last = str(error).strip().rpartition("\n")[2] or type(error).__name__
        ours = ShardkitError(f"{what}: {last}\n{advice}".rstrip())
        ours.__cause__ = error
    return ours


def _interrupt_behind(error: BaseException | None) -> BaseException | None:
    """Beam turns Ctrl-C or sys.exit inside a step into a RuntimeError."""
    while error and not isinstance(error, KeyboardInterrupt | SystemExit):
        error = error.__context__
    return error


def _unreported(job: Job) -> ShardkitError:
    return ShardkitError(
        f"The pipeline ended, but left no report in {job.dest}. Do its workers see that same "
        "folder? Check it with `shardkit info`."
    )


def clear(job: Job, folder: str, existed: bool) -> None:
    with suppress(StorageError):  # which must not hide the job's own error
        clear_listings(job)
        job.store.delete_tree(folder)
    if not is_remote(job.dest):
        with suppress(OSError):  # only empty folders go, as after a refusal
            os.rmdir(job.store.locate(WORK))
            if not existed:
                os.rmdir(job.dest)


@contextmanager
def no_tracebacks_of_ours() -> Iterator[None]:
    """Beam logs a step's error at every level that it passes. The caller gets it once."""

    def foreign(record: logging.LogRecord) -> bool:
        raised = record.exc_info[1] if record.exc_info else None
        ours = error_in(record.getMessage()) or (raised and error_in(raised))
        return not (ours or _interrupt_behind(raised))

    handlers = list(logging.getLogger().handlers)
    for handler in handlers:
        handler.addFilter(foreign)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(foreign)
