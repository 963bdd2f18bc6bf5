"""How a summary or an error gets from a runner's workers back to whoever launched the job."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, fields

from shardkit import errors
from shardkit.commit.protocol import CommitProtocol
from shardkit.engines.beam.host import host_of
from shardkit.errors import ShardkitError
from shardkit.stages.job import Job
from shardkit.stages.summary import SplitSummary, Summary

Outcome = Summary | ShardkitError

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
    return (
        _decode(CommitProtocol(job.store).write_once(name, _encode(outcome))) if name else outcome
    )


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
