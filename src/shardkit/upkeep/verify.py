"""`verify`: is every file of a dataset what its manifest says? It writes nothing.

Shards, indexes and key tables have checksums in the manifest. The derived files have none, so they
are made again and compared. Last, no other file may lie where a glob for shards would take it. An
append may run meanwhile, so what looks wrong is first checked against the commit in progress.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from shardkit.commit.derived import derived_files
from shardkit.commit.protocol import CommitProtocol
from shardkit.commit.work_files import folder_of, folders_up_to
from shardkit.errors import NotFound, UsageError
from shardkit.format import layout
from shardkit.format.layout import MANIFEST
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.progress import Progress, reporting
from shardkit.reading.manifests import find_copy, load_manifest, rollback_warning
from shardkit.stages.job import Job, Location
from shardkit.storage import WORK, Access, Store, open_store
from shardkit.text import counted
from shardkit.upkeep.checks import MISSING, Problem, problem
from shardkit.upkeep.file_checks import check_files, check_on_beam
from shardkit.writing.sinks import Sink

_SHARD_LIKE = re.compile(r"(index/)?[a-z][a-z0-9_]*-\d{5,}\.(?(1)(parquet|idx)|tfrecord)")
_STALE = "stale", "does not agree with the manifest"
_STRAY = "stray", "is not part of the dataset, but a glob for its files would take it. Move it away"
_LATER = "stray", f"belongs to a later version than {MANIFEST} does: see the warning"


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
    runner: str | None = None,
    beam_args: Sequence[str] = (),
    anonymous: bool = False,
    billing_project: str | None = None,
    progress: bool = False,
) -> Verification:
    """Check every byte of a dataset against its manifest, and name the damaged files and records.

    `quick` checks all but the content of the shards. Damage is a result, not an error, except that
    of the manifest itself. With `runner`, Beam's workers read the files, as for `pack`.
    """
    if beam_args and runner is None:
        raise UsageError(f"{beam_args[0]} needs --runner.")
    store = open_store(dest, Access(anonymous, billing_project))
    manifest = load_manifest(store)
    with reporting(progress) as display:
        if runner is None:
            return examine(store, manifest, display, quick=quick)
        options = PackOptions(anonymous=anonymous, billing_project=billing_project)
        check = partial(
            check_on_beam, Job((), store.url, options), manifest, runner, beam_args, display, quick
        )
        return examine(store, manifest, display, quick=quick, elsewhere=check)


def examine(
    store: Store,
    manifest: Manifest,
    display: Progress,
    *,
    quick: bool,
    elsewhere: Callable[[], list[Problem]] | None = None,
) -> Verification:
    """`verify` for an open dataset. A repair begins with it.

    `elsewhere` checks the files that have checksums, in place of this process.
    """
    started = time.monotonic()
    present = {
        name: found
        for folder in ("", "index", "keys")
        for name, found in store.files(folder, recursive=False).items()
    }
    rollback = rollback_warning(store, manifest)
    stray, arriving = _stray_files(store, manifest, present, rolled_back=bool(rollback))
    entries = [entry for shards in manifest.splits.values() for entry in shards]
    records = sum(entry.records for entry in entries)
    if elsewhere:
        problems = elsewhere()
    else:
        display.stage("Verifying", records, "records")
        problems = check_files(store, manifest, slice(None), present.get, display, quick=quick)
    of_tables = not manifest.key_tables.keys().isdisjoint(found.file for found in problems)
    warnings = [rollback] if rollback else []
    # Asked before and after reading them, since a commit may begin or end in between.
    due = _derived_files_are_due(store, manifest)
    derived = _derived_problems(store, manifest, exact=not quick and not of_tables)
    if derived and due and _derived_files_are_due(store, manifest):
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


def _unfinished(state: str) -> str:
    return f"A commit {state}. If no pack is running, run the last `shardkit pack` command again."


def _derived_problems(store: Store, manifest: Manifest, *, exact: bool) -> list[Problem]:
    """Unless `exact`, the key tables are not read, and skipped.jsonl's lines are only counted."""
    problems = []
    for name, pieces in derived_files(store, manifest).items():
        if name == layout.SKIPPED and not exact:
            found: object = _count_lines(store, name)
            expected: object = sum(manifest.commits[-1].left_out.values())
        else:
            found, file = store.checksum(name), Sink(lambda _: None)
            file.writelines(pieces)
            expected = file.checksum
        if found != expected:
            problems.append(problem(name, MISSING if found is None else _STALE))
    return problems


def _count_lines(store: Store, name: str) -> int | None:
    try:
        with store.open(name) as file:
            return sum(block.count(b"\n") for block in iter(partial(file.read, 8 << 20), b""))
    except NotFound:
        return None


def _derived_files_are_due(store: Store, manifest: Manifest) -> bool:
    """Say whether the derived files should match `manifest`: no commit is still writing them."""
    finishing = store.children(folder_of(manifest.commits[-1].plan), 1)
    return not finishing and load_manifest(store).version == manifest.version


def _stray_files(
    store: Store, manifest: Manifest, present: Collection[str], *, rolled_back: bool
) -> tuple[list[Problem], int]:
    """Return the files that pass for shards or indexes, and how many more a commit is adding."""
    prefixes = tuple(f"{split}-" for split in manifest.splits)
    alike = {name for name in present if name.startswith(prefixes) or _SHARD_LIKE.fullmatch(name)}
    if not (unknown := alike.difference(manifest.checksums())):
        return [], 0
    # Look at the work first and then at the manifest. A commit deletes its work only after it is
    # in the manifest, so one of the two names its files.
    arriving = unknown.intersection(_being_committed(store, manifest))
    unknown.difference_update(arriving, load_manifest(store).checksums())
    later = copy.checksums() if rolled_back and (copy := find_copy(store)) else {}
    return [problem(n, _LATER if n in later else _STRAY) for n in sorted(unknown)], len(arriving)


def _being_committed(store: Store, manifest: Manifest) -> Iterator[str]:
    """Yield the final names of the files that commits later than `manifest` are moving in."""
    for folder in folders_up_to(store, load_manifest(store).version + 1):
        pending = CommitProtocol(store).pending_commit(folder.removeprefix(f"{WORK}/"))
        if pending and pending.commit.version > manifest.version:
            yield from (target for _, target in pending.moves)
