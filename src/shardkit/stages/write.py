"""The write stage: one task makes one shard, however often and however late it runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from shardkit import images
from shardkit.commit.protocol import CommitProtocol
from shardkit.commit.work_files import (
    Plan,
    Receipt,
    Task,
    attempts_folder,
    folder_of,
    receipt_name,
    receipts_folder,
    unique,
)
from shardkit.errors import NotFound, ShardkitError, StorageError, TooManySkipped, UploadLost
from shardkit.options import PackOptions
from shardkit.planning import recorded_options
from shardkit.stages.job import Run
from shardkit.stages.plan_files import task_rows
from shardkit.storage import Access, open_store
from shardkit.text import commonest
from shardkit.writing.fetching import is_reachable
from shardkit.writing.shard_builder import (
    SUFFIXES,
    Built,
    Delegate,
    Judge,
    Skip,
    build_shard,
)

_UPLOAD_TRIES = 3
_SAMPLE = 20  # shards are random samples, so this many images say how the source is
_NEARLY_ALL = 0.9
_SMALL_IMAGE_BYTES = 12_000
_WORTH_PROCESSES = 10_000  # records, whose decoding outweighs starting them

Builder = Callable[..., Built]


@dataclass(frozen=True)
class WriteTask:
    dest: str
    access: Access
    plan: str
    number: int
    records: int
    max_skipped: str | None


def write_tasks(run: Run) -> list[WriteTask]:
    """Return the tasks that have no receipt yet."""
    protocol, options = CommitProtocol(run.job.store), run.options
    if not run.plan or protocol.has_decision(run.plan):
        return []
    if not (stored := protocol.cached_plan(run.plan)):
        return []
    receipts = protocol.store.files(receipts_folder(run.plan))
    return [
        WriteTask(run.job.dest, options.access, run.plan, n, task.records, options.max_skipped)
        for n, task in enumerate(stored.tasks)
        if receipt_name(run.plan, n) not in receipts
    ]


def write_shard(
    task: WriteTask,
    *,
    threads: int = 1,
    judge: Judge = images.judge,
    delegate: Delegate | None = None,
    tick: Callable[[int], None] = lambda _: None,
) -> Receipt | None:
    """Return the task's receipt, writing the shard if it has none. None if the plan is decided."""
    protocol = CommitProtocol(open_store(task.dest, task.access))
    if protocol.has_decision(task.plan) or not (plan := protocol.cached_plan(task.plan)):
        return None
    name = receipt_name(task.plan, task.number)
    if (stored := protocol.find(name)) is None:
        try:
            build = _builder(plan.tasks[task.number], judge, threads, delegate)
            stem, built = _attempt(protocol, plan, task, build, tick)
            stored = protocol.write_once(name, Receipt(stem, built).encode())
        except (StorageError, OSError):
            if not protocol.has_decision(task.plan):  # otherwise its files went from under it
                raise
        if stored is None or protocol.has_decision(task.plan):
            protocol.clear_late_work(task.plan)
            return None
        if Receipt.decode(stored).stem != stem:
            protocol.store.delete([stem + suffix for suffix in SUFFIXES])
    receipt = Receipt.decode(stored)
    _stop_if_hopeless(plan, task, receipt.built.skips)
    return receipt


def _builder(task: Task, judge: Judge, threads: int, delegate: Delegate | None) -> Builder:
    """Choose how to use spare cores: threads for large images, and processes for many small ones.

    On small images, threads are slower than none.
    """
    if task.bytes >= _SMALL_IMAGE_BYTES * task.records:
        return partial(build_shard, judge=judge, threads=threads)
    if delegate and task.records >= _WORTH_PROCESSES:
        return partial(build_shard, judge=judge, threads=threads, delegate=delegate)
    return partial(build_shard, judge=judge)


def _attempt(
    protocol: CommitProtocol,
    plan: Plan,
    task: WriteTask,
    build: Builder,
    tick: Callable[[int], None],
) -> Receipt:
    """Write the shard under a new name, and again from the start if its upload is dropped."""
    tries = done = 0

    def counted(images: int) -> None:
        nonlocal done
        done += images
        tick(images)

    while True:
        stem = f"{attempts_folder(task.plan)}/{task.number:06d}-{unique()}"
        try:
            return Receipt(stem, _build(protocol, plan, task, stem, build, counted))
        except UploadLost:
            if (tries := tries + 1) == _UPLOAD_TRIES:
                raise
            counted(-done)


def _build(
    protocol: CommitProtocol,
    plan: Plan,
    task: WriteTask,
    stem: str,
    build: Builder,
    tick: Callable[[int], None],
) -> Built:
    if changes := recorded_options.differences(plan.codecs, recorded_options.codecs()):
        raise ShardkitError(f"This worker's versions are not the plan's: {'; '.join(changes)}.")
    built = build(
        protocol.store,
        stem,
        _planned_rows(protocol, plan, task),
        root=plan.root,
        access=task.access,
        rules=recorded_options.image_rules(plan.options),
        classes=plan.classes,
        meta=plan.meta,
        options=plan.options,
        tick=tick,
    )
    # A source that is not mounted must not leave receipts that say its images are gone.
    lost = [skip for skip in built.skips if skip.reason in ("missing", "changed", "unreadable")]
    try:
        if lost and not is_reachable(plan.root, task.access):
            raise StorageError(
                f"The source {plan.root} is empty or not reachable. Run the same command again "
                "once it is back: finished work is kept."
            )
        _stop_if_hopeless(plan, task, lost)
    except ShardkitError:
        protocol.store.delete([stem + suffix for suffix in SUFFIXES])
        raise
    return built


def _planned_rows(protocol: CommitProtocol, plan: Plan, task: WriteTask) -> Iterator[pa.Table]:
    try:
        yield from task_rows(protocol.store, plan.id, plan.tasks[task.number])
    except (NotFound, pa.ArrowException, OSError) as error:
        raise StorageError(
            f"The plan in {protocol.store.locate(folder_of(plan.id))} cannot be read: {error} If "
            "the same command fails again, add --restart."
        ) from error


def _stop_if_hopeless(plan: Plan, task: WriteTask, skips: list[Skip]) -> None:
    """Stop now if this shard shows that the split will end far past its limit."""
    failed = [skip for skip in skips if not skip.retry]
    split = plan.tasks[task.number].split
    total = plan.images.get(split, 0)
    allowed = PackOptions(max_skipped=task.max_skipped).skips_allowed(total)
    if len(failed) >= max(_SAMPLE, _NEARLY_ALL * task.records) and allowed < 0.8 * total:
        reasons = commonest(Counter(skip.reason for skip in failed))
        raise TooManySkipped(
            f"Stopped early, with nothing committed: {len(failed):,} of the {task.records:,} "
            f"images of one {split} shard were skipped. Reasons: {reasons}. For example:\n"
            f"  {failed[0].key}: {failed[0].detail}\nIf the source was not reachable, run the "
            "same command again. After mending files or changing options, add --restart. To pack "
            "the rest anyway, add --max-skipped 100%."
        )
