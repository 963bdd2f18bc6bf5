"""The stages of a pack, as plain functions for an engine to schedule. Each has a module here.

    run = begin(job)
    listings = [run.source.list_part(part) for part in listing_parts(run, workers)]
    run = plan(run, listings)
    for task in write_tasks(run):
        write_shard(task)
    summary = commit(run)

`plan` runs the tasks of a large source in turn; an engine spreads them (see `plan_rounds.py`).
Any stage may be repeated, also while another run does the same: `commit/protocol.py` says why.
"""
