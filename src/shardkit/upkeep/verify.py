"""`verify`: is every file of a dataset what its manifest says? It writes nothing."""

from __future__ import annotations

import time
from contextlib import closing
from dataclasses import dataclass

from shardkit.format.layout import MANIFEST
from shardkit.format.manifest import Manifest
from shardkit.progress import Progress, reporting
from shardkit.reading.manifests import find_copy, load_manifest
from shardkit.reading.shards import Shards
from shardkit.stages.job import Location
from shardkit.storage import Access, Store, open_store
from shardkit.storage.threads import map_ahead
from shardkit.text import counted
from shardkit.upkeep.checks import Problem, check_shard, file_fault, problem
from shardkit.upkeep.surroundings import derived_problems, is_settled, strays


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` found. `warnings` are about what is no damage, as a commit in progress."""

    ok: bool
    path: str
    version: int
    quick: bool
    shards: int
    records: int
    bytes: int
    problems: list[Problem]
    warnings: list[str]
    seconds: float


def verify(
    dest: Location,
    *,
    quick: bool = False,
    anonymous: bool = False,
    billing_project: str | None = None,
    progress: bool = False,
) -> Verification:
    """Check every byte of a dataset against its manifest, and name the damaged files and records.

    `quick` checks all but the content of the shards. Damage is a result, not an error, except that
    of the manifest itself.
    """
    store = open_store(dest, Access(anonymous, billing_project))
    with reporting(progress) as display:
        return examine(store, load_manifest(store), display, quick=quick)


def examine(store: Store, manifest: Manifest, display: Progress, *, quick: bool) -> Verification:
    started = time.monotonic()
    present = {
        name: found
        for folder in ("", "index", "keys")
        for name, found in store.files(folder, recursive=False).items()
    }
    stray, arriving = strays(store, manifest, present)
    splits = [Shards(store, manifest, split) for split in manifest.splits]
    places = [(shards, number) for shards in splits for number in range(len(shards.entries))]
    entries = [shards.entries[number] for shards, number in places]
    records = sum(entry.records for entry in entries)

    display.stage("Verifying", records, "records")
    problems: list[Problem] = []
    threads = 32 if store.remote and quick else 8 if store.remote else 4
    checked = map_ahead(lambda at: check_shard(*at, present, quick=quick), places, threads=threads)
    with closing(checked):
        for entry, found in zip(entries, checked, strict=True):
            problems += found
            display.advance(entry.records)

    of_tables = [
        problem(name, fault)
        for name, table in manifest.key_tables.items()
        if (fault := file_fault(store, name, present.get(name), table.whole))
    ]
    problems += of_tables
    warnings = _rollback_warning(store, manifest)
    settled = is_settled(store, manifest)
    derived = derived_problems(store, manifest, exact=not quick and not of_tables)
    if derived and settled and is_settled(store, manifest):
        problems += derived
    elif derived:
        warnings.append(_unfinished(f"has yet to write {counted(len(derived), 'derived file')}"))
    if arriving:
        warnings.append(_unfinished(f"is adding {counted(arriving, 'file')}, not checked here"))
    problems += stray
    return Verification(
        ok=not problems,
        path=store.url,
        version=manifest.version,
        quick=quick,
        shards=len(entries),
        records=records,
        bytes=sum(entry.data.bytes for entry in entries),
        problems=problems,
        warnings=warnings,
        seconds=time.monotonic() - started,
    )


def _rollback_warning(store: Store, manifest: Manifest) -> list[str]:
    """Notice an old backup in the manifest's place, which makes later shards look like strays."""
    copy = find_copy(store)
    # The manifest is read again, since an append may have committed since we began.
    if not (copy and copy.is_later_than(manifest) and copy.is_later_than(load_manifest(store))):
        return []
    return [
        f"{MANIFEST} is of version {manifest.version}, but the dataset has had version "
        f"{copy.version}. To get that back, delete {MANIFEST} and run `shardkit repair`."
    ]


def _unfinished(state: str) -> str:
    return f"A commit {state}. If no pack is running, run the last `shardkit pack` command again."
