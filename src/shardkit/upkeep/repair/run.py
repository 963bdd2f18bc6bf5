"""`repair`: rebuild what `verify` finds damaged, and say what prevents the rest."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from shardkit.commit.derived import derived_files
from shardkit.commit.protocol import CommitProtocol
from shardkit.errors import DamagedDataset, ShardkitError, StorageError, UsageError
from shardkit.format import layout
from shardkit.format.manifest import Commit, KeyTable, Manifest, Shard
from shardkit.format.tfds import tfds_files
from shardkit.progress import Progress, reporting
from shardkit.reading.manifests import load_manifest
from shardkit.reading.shards import Shards
from shardkit.sources.containers.names import holds_images
from shardkit.stages.job import Location
from shardkit.storage import Access, available_cores, canonical, is_remote, open_store
from shardkit.storage.threads import map_ahead
from shardkit.upkeep.checks import Problem, file_fault
from shardkit.upkeep.repair.indexes import rebuild_idx, rebuild_index
from shardkit.upkeep.repair.key_tables import rebuild_keys
from shardkit.upkeep.repair.manifest import restore_manifest, sound_manifest
from shardkit.upkeep.repair.shards import ShardRepair
from shardkit.upkeep.repair.source import CommitSource, Place, rows_of
from shardkit.upkeep.repair.staging import CannotRebuild, Staging
from shardkit.upkeep.verify import examine

_ROWS_AT_ONCE = 4_000_000  # of the key table: about 1 GB
_MOST_THREADS = 16


@dataclass(frozen=True, kw_only=True)
class Repair:
    """What `repair` did. `problems` remain, and `warnings` say what a rebuilt file lacks."""

    ok: bool
    path: str
    repaired: list[str]
    problems: list[Problem]
    warnings: list[str]
    seconds: float


def repair(
    dest: Location,
    *,
    source: Location | None = None,
    quick: bool = False,
    anonymous: bool = False,
    billing_project: str | None = None,
    progress: bool = False,
) -> Repair:
    """Rebuild damaged or missing files. A shard is replaced only by its exact original bytes.

    `source` is where the folder that keys are relative to lies now, if it has moved. `quick` looks
    for damage as `verify(quick=True)` does. It is safe to kill, and to run during an append.
    """
    started, access = time.monotonic(), Access(anonymous, billing_project)
    root = None if source is None else canonical(source)
    if root and not (is_remote(root) or os.path.isdir(root) or holds_images(root, access)):
        raise UsageError(
            f"--source {root} is not a folder or an archive. Give the one that the keys are "
            "relative to: for a list, that of its images."
        )
    store = open_store(dest, access)
    staging = Staging(store)
    protocol = CommitProtocol(store)
    if finished := protocol.publish_if_stuck():
        staging.warnings.append(f"Finished commit {finished.version}, which had lost files.")
    try:
        manifest = sound_manifest(protocol)
    except DamagedDataset as damage:
        staging.warnings += restore_manifest(store, damage)
        staging.installed.append(layout.MANIFEST)
        manifest = load_manifest(store)
    with reporting(progress) as display:
        found = examine(store, manifest, display, quick=quick)
        problems, warnings = found.problems, found.warnings
        try:
            if problems:
                problems = _Repairer(staging, manifest, problems, root, access).run(display)
        except ShardkitError:  # not on Ctrl-C, which must not wait for storage
            staging.clear()
            raise
        staging.clear()
    try:
        protocol.update_manifest_copy()
    except StorageError as error:  # a sound dataset may be read-only
        warnings.append(f"The copy of {layout.MANIFEST} was not brought up to date: {error}")
    remaining = {problem.file for problem in problems}
    return Repair(
        ok=not problems,
        path=store.url,
        repaired=sorted(set(staging.installed) - remaining),
        problems=problems,
        warnings=warnings + sorted(staging.warnings),
        seconds=time.monotonic() - started,
    )


class _Repairer:
    """Works through the problems. What cannot be rebuilt gets an obstacle, which says why not."""

    def __init__(
        self,
        staging: Staging,
        manifest: Manifest,
        problems: Sequence[Problem],
        root: str | None,
        access: Access,
    ) -> None:
        self._staging, self._store, self._manifest = staging, staging.store, manifest
        self._protocol = CommitProtocol(self._store)
        self._root, self._access = root, access
        self._damaged = {problem.file: problem for problem in problems}
        self._sources: dict[int, CommitSource] = {}
        self._obstacles: dict[str, str] = {}
        self._splits = {name: Shards(self._store, manifest, name) for name in manifest.splits}

    def run(self, display: Progress) -> list[Problem]:
        """Return the problems that remain."""
        work = [(commit, self._places(commit)) for commit in self._manifest.commits]
        display.stage("Repairing", sum(len(places) for _, places in work), "shards")
        for commit, places in work:
            for batch in self._batches(places):
                self._mend_shards(commit, batch, display)
        self._mend_key_tables()
        self._mend_derived()
        return self._remaining()

    def _source(self, commit: Commit) -> CommitSource:
        """Return the same one each time, since it may have listed archives."""
        fresh = CommitSource(commit, self._root or commit.root, self._access)
        return self._sources.setdefault(commit.version, fresh)

    def _places(self, commit: Commit) -> list[Place]:
        """Return the commit's shards that are damaged, or have a damaged index."""
        return [
            (split, number)
            for split in commit.shards
            for number in self._manifest.added(commit.version, split)
            if any(name in self._damaged for name in layout.shard_files(split, number))
        ]

    def _batches(self, places: Sequence[Place]) -> Iterator[list[Place]]:
        """Group shards so that the key table's rows for one group fit in memory."""
        batch, rows = [], 0
        for split, number in places:
            batch.append((split, number))
            rows += self._manifest.splits[split][number].records
            if rows >= _ROWS_AT_ONCE:
                yield batch
                batch, rows = [], 0
        if batch:
            yield batch

    def _mend_shards(self, commit: Commit, places: Sequence[Place], display: Progress) -> None:
        keys_are_sound = self._damaged.keys().isdisjoint(commit.key_tables)
        rows = rows_of(self._store, commit, places) if keys_are_sound else {}
        entries = map_ahead(
            lambda place: self._mend_shard(commit, place, rows.get(place)),
            places,
            threads=min(available_cores(), _MOST_THREADS),
        )
        renewed = {}
        with closing(entries):
            for (split, number), entry in zip(places, entries, strict=True):
                if entry != self._manifest.splits[split][number]:
                    renewed[split, number] = entry
                display.advance(1)
        if renewed:
            self._protocol.amend(self._manifest.id, partial(_with_shards, renewed))

    def _mend_shard(self, commit: Commit, place: Place, rows: pa.Table | None) -> Shard:
        """Return the shard's entry, with the checksums that its indexes have now."""
        (split, number), staging, source = place, self._staging, self._source(commit)
        shards = self._splits[split]
        name, index_name, idx_name = layout.shard_files(split, number)
        entry, indexed = shards.entries[number], index_name not in self._damaged
        if name in self._damaged:
            index = shards.load_index(number) if indexed else None
            try:
                ShardRepair(shards, number, self._manifest.classes, source, index, rows).run(
                    staging
                )
            except CannotRebuild as obstacle:
                self._obstacles[name] = str(obstacle)
        try:
            if indexed:
                table = shards.table(number)
            elif name in self._obstacles:
                raise CannotRebuild("it is made from its shard, which is damaged")
            else:
                table, checksum = rebuild_index(staging, shards, number, source, rows)
                entry = entry._replace(index=checksum)
            if idx_name in self._damaged:
                entry = entry._replace(idx=rebuild_idx(staging, shards, number, table))
        except CannotRebuild as obstacle:
            self._obstacles[index_name] = self._obstacles[idx_name] = str(obstacle)
        return entry

    def _mend_key_tables(self) -> None:
        damaged = set(self._damaged)
        for commit in self._manifest.commits:
            for part, name in enumerate(commit.key_tables):
                if name not in damaged:
                    continue
                manifest = load_manifest(self._store)  # with the indexes just recorded
                source = self._source(commit)
                try:
                    checksum = rebuild_keys(self._staging, manifest, source, part, damaged)
                except CannotRebuild as obstacle:
                    self._obstacles[name] = str(obstacle)
                else:
                    change = partial(_with_keys, commit.version, part, checksum)
                    self._protocol.amend(manifest.id, change)
                    damaged.remove(name)

    def _mend_derived(self) -> None:
        names = self._damaged.keys() & {layout.SKIPPED, *tfds_files(self._manifest)}
        keys_lost = any(name.startswith("keys/") for name in self._obstacles)
        if keys_lost:
            self._obstacles[layout.SKIPPED] = "it is made from a key table, which is damaged"
        written = 0
        # An append that commits meanwhile may see its newer files overwritten: then write again.
        while names and (manifest := load_manifest(self._store)).version != written:
            files = derived_files(self._store, manifest)
            for name in sorted(names - {layout.SKIPPED} if keys_lost else names):
                self._staging.install(self._staging.write(files[name])[0], name)
            written = manifest.version

    def _remaining(self) -> list[Problem]:
        """Read back what was installed: another repair may have deleted our staged file first."""
        manifest, remaining = load_manifest(self._store), []
        checksums = manifest.checksums()
        installed = set(self._staging.installed)
        for name, problem in self._damaged.items():
            if name in installed:
                expected = checksums.get(name)
                if not (
                    expected and file_fault(self._store, name, self._store.stat(name), expected)
                ):
                    continue
                self._obstacles[name] = "it was rebuilt, and is damaged again. Repeat the repair"
            if obstacle := self._obstacles.get(name):
                message = f"{problem.message.removesuffix('.')}. Not repaired: {obstacle}."
                problem = replace(problem, message=message)
            remaining.append(problem)
        return remaining


def _with_shards(renewed: Mapping[Place, Shard], manifest: Manifest) -> Manifest:
    splits = {
        split: [renewed.get((split, number), shard) for number, shard in enumerate(shards)]
        for split, shards in manifest.splits.items()
    }
    return replace(manifest, splits=splits)


def _with_keys(version: int, part: int, table: KeyTable, manifest: Manifest) -> Manifest:
    commits = list(manifest.commits)
    old = commits[version - 1].keys
    commits[version - 1] = replace(
        commits[version - 1], keys=(*old[:part], table, *old[part + 1 :])
    )
    return replace(manifest, commits=commits)
