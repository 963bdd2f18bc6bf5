"""A pack's temporary storage, as far as the commit does not see to it.

Rows of bytes go there before the first stage, since they can be read only once. After a refusal it
is deleted, unless filling it again would take long.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from shardkit.commit.protocol import CommitProtocol, State
from shardkit.errors import ShardkitError, StorageError
from shardkit.reading.manifests import find_manifest
from shardkit.sources.containers.rows import listing_of
from shardkit.stages.job import Job
from shardkit.stages.request import preflight
from shardkit.text import format_size

KEPT_FROM_BYTES = 10**9


def rows_version(job: Job) -> int:
    """Return the commit until which stored rows must last.

    They are stored before or while `begin` runs. If that publishes an earlier run's commit, the
    clearing up after it must not delete them.
    """
    version = preflight(job).version
    state = CommitProtocol(job.store).claim_on(version).state
    return version + (state in (State.DECIDED, State.PUBLISHED))


def with_rows_stored(job: Job) -> Job:
    """Return the job with the listing of its rows in place of the rows."""
    assert job.rows is not None
    table = listing_of(job.rows, job.options, job.spool(rows_version(job)))
    return replace(job, rows=None, table=table)


def clear_after(error: ShardkitError, job: Job) -> None:
    """Delete what a refused pack has stored, or have the refusal say that it is kept."""
    if isinstance(error, StorageError):  # which may pass
        return
    with suppress(ShardkitError):  # which must not hide the refusal
        manifest = find_manifest(job.store)
        version = manifest.version + 1 if manifest else 1
        if not (spool := job.spool(version)) or not (size := spool.size()):
            return
        if CommitProtocol(job.store).claim_on(version).state in (State.WRITING, State.DECIDED):
            return
        if size < KEPT_FROM_BYTES:
            spool.clear()
        else:
            error.args = (
                f"{error}\nThe {format_size(size)} in {spool.location} are kept for the next try. "
                "If there will be none, delete that folder.",
            )
