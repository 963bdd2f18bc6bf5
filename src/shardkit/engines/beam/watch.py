"""The progress of a pack that runs elsewhere, as its receipts in the destination show it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardkit.commit.protocol import CommitProtocol, State
from shardkit.commit.work_files import receipt_name, receipts_folder
from shardkit.errors import ShardkitError
from shardkit.progress import Progress
from shardkit.stages.job import Run

SECONDS_BETWEEN_LOOKS = 10.0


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
