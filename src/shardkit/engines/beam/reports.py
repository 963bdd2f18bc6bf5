"""How whoever launched a job learns of its progress, and of its summary or error.

Runners have no common way to send anything back, so it goes through the destination: the last step
leaves a report there, and the tasks' receipts show the progress.
"""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields

from shardkit import errors
from shardkit.commit.protocol import CommitProtocol, State
from shardkit.commit.work_files import receipt_name, receipts_folder
from shardkit.engines.beam.host import host_of
from shardkit.errors import ShardkitError
from shardkit.progress import Progress
from shardkit.stages.job import Job, Run
from shardkit.stages.summary import SplitSummary, Summary

Outcome = Summary | ShardkitError

SECONDS_BETWEEN_LOOKS = 10.0
_FAILURE = ".failure"
# Runners pass a worker's exception on as text, to which Beam has added the step's name.
_IN_TRACEBACK = re.compile(
    r"shardkit\.errors\.(\w+): ((?:(?!shardkit\.errors\.).)*?) \[while running '", re.DOTALL
)


def report(job: Job, name: str | None, outcome: Outcome) -> Outcome:
    """Tell the launcher, if one waits at `name` or in this process. Return what it heard first.

    The first attempt is the one to believe: a repeat finds the work already done or dropped.
    """
    if host := host_of(job):
        host.outcome = host.outcome or outcome
        return host.outcome
    if name is None:
        return outcome
    return _decode(CommitProtocol(job.store).write_once(name, _encode(outcome)))


def report_failure(job: Job, name: str | None, failure: ShardkitError) -> None:
    """Report a task's error apart, since a runner may yet get the task done on another worker."""
    report(job, name and name + _FAILURE, failure)


def find_report(job: Job, name: str) -> Outcome | None:
    protocol = CommitProtocol(job.store)
    return (
        _decode(data) if (data := protocol.find(name) or protocol.find(name + _FAILURE)) else None
    )


def error_in(failure: BaseException | str) -> ShardkitError | None:
    """Return the error of ours that made a pipeline fail, as it was raised."""
    if isinstance(failure, ShardkitError):
        return type(failure)(str(failure).partition(" [while running '")[0])
    match = _IN_TRACEBACK.search(str(failure))
    return _error(*match.groups()) if match else None


def _encode(outcome: Outcome) -> bytes:
    if isinstance(outcome, Summary):
        return json.dumps(asdict(outcome)).encode()
    return json.dumps({"error": type(outcome).__name__, "message": str(outcome)}).encode()


def _decode(data: bytes) -> Outcome:
    values = json.loads(data)
    if "error" in values:
        return _error(values["error"], values["message"])
    values["splits"] = {name: SplitSummary(**split) for name, split in values["splits"].items()}
    return Summary(**{field.name: values[field.name] for field in fields(Summary) if field.init})


def _error(name: str, message: str) -> ShardkitError:
    kind = getattr(errors, name, None)
    known = isinstance(kind, type) and issubclass(kind, ShardkitError)
    error: ShardkitError = (kind if kind and known else ShardkitError)(message)
    return error


@contextmanager
def watching(run: Run, progress: Progress) -> Iterator[None]:
    ended = threading.Event()
    thread = threading.Thread(target=_watch, args=[run, progress, ended], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
    thread.join()


def _watch(run: Run, progress: Progress, ended: threading.Event) -> None:
    protocol, plan, shown = CommitProtocol(run.job.store), None, 0
    progress.stage("Starting workers, listing and planning")
    while not ended.wait(SECONDS_BETWEEN_LOOKS):
        with suppress(ShardkitError):  # the job does not depend on it
            state, held, _ = protocol.claim_on(run.version)
            live = state not in (State.UNCLAIMED, State.ABORTED)
            if live and (not plan or plan.id != held) and (plan := protocol.read_plan(held)):
                progress.stage("Packing", sum(task.records for task in plan.tasks))
                shown = 0
            if plan:
                receipts = protocol.store.files(receipts_folder(plan.id))
                tasks = enumerate(plan.tasks)
                done = sum(t.records for n, t in tasks if receipt_name(plan.id, n) in receipts)
                progress.advance(max(done - shown, 0))  # the commit clears the receipts
                shown = max(done, shown)
