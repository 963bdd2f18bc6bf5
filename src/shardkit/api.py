"""`pack` and `info`. The other verbs need no engine, and live beside their work."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from shardkit.dataset.splits import Split
from shardkit.engines.local import forking
from shardkit.engines.local.pool import Pool
from shardkit.errors import ShardkitError, UsageError
from shardkit.format.manifest import Manifest
from shardkit.progress import reporting
from shardkit.reading.manifests import load_manifest
from shardkit.stages.job import Job, Location, Table
from shardkit.stages.summary import Summary, added_by
from shardkit.storage import Access, available_cores, open_store

_log = logging.getLogger("shardkit")

_SMALL_SHARD_BYTES = 16_000_000
_MANY_SHARDS = 10


def pack(
    source: Location | Iterable[Any] | Table | Split | Mapping[str, Split],
    dest: Location,
    *,
    runner: str | None = None,
    beam_args: Sequence[str] = (),
    wait: bool = True,
    progress: bool = False,
    **options: Any,
) -> Summary:
    """Pack a folder, a glob, list files, a table, other datasets or a view into shards at `dest`.

    A table is anything with an Arrow stream, as pandas, Polars and DuckDB have, read like a list.
    Archives, Parquet files with images and TFRecords are sources too, and so is an iterable of
    dicts with `key`, `image` (bytes), and any of `label`, `split` and `meta`.
    `options` are the flags of `shardkit pack`, as keywords: `shard_size="128MB"`, `append=True`.
    Either the whole commit appears or none of it, and the same call resumes an interrupted one.
    Without `runner` it uses this machine's cores; with one, Beam, which takes `beam_args`.
    Warnings are in the summary, and are logged unless `progress` is shown.
    """
    job = Job.of(source, dest, options)
    if runner is None and (beam_args or not wait):
        raise UsageError(f"{beam_args[0] if beam_args else '--no-wait'} needs --runner.")
    if runner is not None and not job.options.dry_run:  # with no request, not even to clear up
        from shardkit.engines.beam import dataflow, flags

        if dataflow.is_dataflow(flags.runner_named(runner)):
            dataflow.refuse_local_paths(job)
    try:
        summary = _run(job, runner, beam_args, wait=wait, progress=progress)
    except ShardkitError as error:
        from shardkit.stages.spooling import clear_after

        clear_after(error, job)
        raise
    for warning in () if progress else summary.warnings:
        _log.warning("%s", warning)
    return summary


def _run(
    job: Job, runner: str | None, beam_args: Sequence[str], *, wait: bool, progress: bool
) -> Summary:
    if job.rows is not None:
        from shardkit.stages.spooling import with_rows_stored

        job = with_rows_stored(job)
    if runner is not None and not job.options.dry_run:
        from shardkit.engines.beam.launch import run_on_beam

        with reporting(progress) as display:
            return run_on_beam(job, runner, beam_args, wait=wait, progress=display)
    else:
        workers = job.options.workers or available_cores()
        # The pool comes first, before Beam or a progress bar has started a thread.
        with Pool(workers, "shardkit.engines.local.engine", fork=forking.is_allowed()) as pool:
            from shardkit.engines.local.engine import run_locally

            if runner is not None:  # a dry run plans here, but must catch what the real one would
                from shardkit.engines.beam import flags

                flags.options_for(flags.runner_named(runner), beam_args)
            with reporting(progress) as display:
                return run_locally(job, pool, display)


def info(
    dest: Location, *, anonymous: bool = False, billing_project: str | None = None
) -> dict[str, Any]:
    """Describe a dataset from its manifest alone, as `shardkit info --json` does."""
    store = open_store(dest, Access(anonymous, billing_project))
    manifest = load_manifest(store)
    return {
        "path": store.url,
        "id": manifest.id,
        "version": manifest.version,
        "splits": {
            split: {
                "records": sum(shard.records for shard in shards),
                "shards": len(shards),
                "bytes": sum(shard.data.bytes for shard in shards),
            }
            for split, shards in manifest.splits.items()
        },
        "classes": manifest.classes,
        "meta": manifest.meta,
        "left_out": manifest.commits[-1].left_out,
        "advice": _advice(manifest, store.url),
        "commits": [
            {
                "version": commit.version,
                "source": commit.source,
                "kind": commit.kind,
                "options": commit.options,
                "splits": {s: asdict(v) for s, v in added_by(manifest, commit.version).items()},
                "skipped": commit.skipped,
                "converted": commit.converted,
                "ignored": commit.ignored,
                "warnings": commit.warnings,
            }
            for commit in manifest.commits
        ],
    }


def _advice(manifest: Manifest, url: str) -> list[str]:
    """Suggest a repack once appends have left many small shards, each of which costs requests."""
    small = sum(
        shard.data.bytes < _SMALL_SHARD_BYTES
        for split, shards in manifest.splits.items()
        for shard in shards[manifest.added(1, split).stop :]
    )
    if small < _MANY_SHARDS:
        return []
    command = f"shardkit pack {shlex.quote(url)} NEW_FOLDER"
    return [f"Appends have left {small:,} small shards, which slow reading. Repack: `{command}`."]
