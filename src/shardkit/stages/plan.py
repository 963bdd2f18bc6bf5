"""The plan stage: from the source's listing to a stored plan that has claimed the next commit.

    select  a part's images get their splits and class names
    sift    it drops what the dataset holds already, and counts the rest
    decide  the sum of those counts gives the classes, the refusals and the number of shards
    deal    each part deals its images into shards, and writes its rows and its key table
    claim   the plan is stored

The steps are in `plan_steps.py`. Most sources are one part, which `_at_once` takes through them in
memory. A larger one goes through the same steps in rounds of tasks: see `plan_rounds.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from shardkit.errors import StorageError
from shardkit.format.manifest import Manifest
from shardkit.reading.key_tables import stored_exclusions
from shardkit.sources.base import Inventory
from shardkit.sources.option_files import read_exclusions
from shardkit.stages import plan_rounds, plan_steps
from shardkit.stages.compare import stored_rows
from shardkit.stages.job import Run
from shardkit.stages.listing import Listing, gathered, is_small, listing_parts, size_of, tables_of
from shardkit.stages.plan_rounds import Round
from shardkit.stages.shelf import Shelf

__all__ = ["Round", "listing_parts", "plan", "plan_here", "shelf_for", "start_plan"]


def plan(run: Run, listings: Iterable[Listing]) -> Run:
    """Store a plan and claim the next commit for it, or find that there is nothing to write.

    This runs every task in this process. An engine spreads them.
    """
    shelf = shelf_for(run)
    return plan_here(run, listings, shelf, lambda step: [task() for task in step.tasks])


def plan_here(
    run: Run, listings: Iterable[Listing], shelf: Shelf, run_tasks: Callable[[Round], list[Any]]
) -> Run:
    """Take the rounds in turn. No task is repeated after its round, so files can go early."""
    untouched = False  # which spares a small pack the requests to clear the shelf
    try:
        step = start_plan(run, listings, shelf)
        untouched = isinstance(step, Run)
        while isinstance(step, Round):
            shelf.remove(step.spent)
            step = step.then(run_tasks(step))
        return step
    finally:
        if not untouched:
            with suppress(StorageError):  # which must not hide the run's own error
                shelf.clear()


def shelf_for(run: Run) -> Shelf:
    """Return the shelf of a run whose tasks are all on this machine."""
    job = run.job
    return Shelf.on_this_machine(job.id) if job.options.dry_run else Shelf.of(job, run.version)


def start_plan(run: Run, listings: Iterable[Listing], shelf: Shelf) -> Run | Round:
    """Plan a source of one part, or return the first round of tasks for a larger one."""
    if run.plan and run.source.kind != "rows":
        return run
    listed = gathered(run.source, listings, shelf)
    if not is_small(run.source, sum(map(size_of, listed)), shelf):
        return plan_rounds.first_round(run, listed, shelf, _at_once)
    base = plan_steps.base_of(run)
    inventory = run.source.inventory(tables_of(listed, shelf), base.meta if base else {})
    return _at_once(run, base, inventory)


def _at_once(run: Run, base: Manifest | None, inventory: Inventory) -> Run:
    options, store = run.options, run.job.store
    if not len(inventory.table):
        raise plan_steps.empty_source(run, inventory.ignored)
    exclusions = read_exclusions(options.exclude, options) if options.exclude else set()
    earlier = cache(lambda: stored_exclusions(store, base.commits) if base else set())
    selection = plan_steps.select(run, base, inventory, exclusions, earlier)
    tally = plan_steps.sift(run, base, selection, stored_rows(run, base) if base else ())
    run, verdict = plan_steps.decide(run, base, selection, tally)
    return plan_steps.deal_alone(run, base, verdict, selection.chosen()) if verdict else run
