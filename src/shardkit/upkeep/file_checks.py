"""Checking all of a dataset's shards, indexes and key tables: here, or in shares on Beam."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

from shardkit.errors import Conflict
from shardkit.format.manifest import Manifest
from shardkit.progress import Progress
from shardkit.reading.manifests import load_manifest
from shardkit.reading.shards import Shards
from shardkit.stages.job import Job
from shardkit.storage import Stat, Store
from shardkit.storage.threads import map_ahead
from shardkit.upkeep.checks import Problem, check_shard, file_fault, problem

_MOST_SHARES = 2048  # each reads the manifest, which has 200 bytes a shard


def check_files(
    store: Store,
    manifest: Manifest,
    share: slice,
    stat: Callable[[str], Stat | None],
    display: Progress,
    *,
    quick: bool,
) -> list[Problem]:
    """Check a share of the shards, and the same slice of the key tables."""
    splits = [Shards(store, manifest, split) for split in manifest.splits]
    places = [(shards, number) for shards in splits for number in range(len(shards.entries))][share]
    problems: list[Problem] = []
    threads = 32 if store.remote and quick else 8 if store.remote else 4
    checked = map_ahead(lambda at: check_shard(*at, stat, quick=quick), places, threads=threads)
    with closing(checked):
        for (shards, number), found in zip(places, checked, strict=True):
            problems += found
            display.advance(shards.entries[number].records)
    return problems + [
        problem(name, fault)
        for name, table in list(manifest.key_tables.items())[share]
        if (fault := file_fault(store, name, stat(name), table.whole))
    ]


def check_on_beam(
    job: Job,
    manifest: Manifest,
    runner: str,
    beam_args: Sequence[str],
    display: Progress,
    quick: bool,
) -> list[Problem]:
    """Return what `check_files` would for the whole dataset at `job.dest`, in order of name."""
    from shardkit.engines.beam.calls import call_on_beam

    count = min(sum(map(len, manifest.splits.values())), _MOST_SHARES)
    display.stage(f"Verifying on {runner}")
    check = partial(_check_share, job, manifest.id, manifest.version, count, quick)
    shares = call_on_beam(check, count, job, manifest.version, runner, beam_args, display)
    return sorted((Problem(**found) for share in shares for found in share), key=lambda p: p.file)


def _check_share(
    job: Job, dataset: str, version: int, count: int, quick: bool, number: int
) -> list[dict[str, Any]]:
    store, share = job.store, slice(number, None, count)
    if (manifest := load_manifest(store)).id != dataset:
        raise Conflict(f"A worker finds another dataset at {store.url}. Verify it again.")
    found = check_files(store, manifest.at(version), share, store.stat, Progress(), quick=quick)
    return list(map(asdict, found))
