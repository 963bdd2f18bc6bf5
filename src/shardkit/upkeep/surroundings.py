"""The files that the manifest has no checksum for: derived ones, and those that do not belong."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from shardkit.commit.derived import derived_files
from shardkit.commit.protocol import CommitProtocol
from shardkit.commit.work_files import folder_of, folders_up_to
from shardkit.format import layout
from shardkit.format.manifest import Manifest
from shardkit.format.tfds import tfds_files
from shardkit.reading.manifests import load_manifest
from shardkit.storage import Store
from shardkit.storage.base import WORK
from shardkit.upkeep.checks import MISSING, Problem, problem

_SHARD_LIKE = re.compile(r"(index/)?[a-z][a-z0-9_]*-\d{5}\.(?(1)parquet|tfrecord)")
_STALE = "stale", "does not agree with the manifest"
_STRAY = "stray", "is not part of the dataset, but a glob for its files would take it. Move it away"


def derived_problems(store: Store, manifest: Manifest, *, exact: bool) -> list[Problem]:
    """Unless `exact`, the key tables are not read, and skipped.jsonl's lines are only counted."""
    wanted = dict(derived_files(store, manifest)) if exact else tfds_files(manifest)
    lines = sum(manifest.commits[-1].left_out.values())
    problems = []
    for name in dict.fromkeys([layout.SKIPPED, *wanted]):
        if (data := CommitProtocol(store).find(name)) is None:
            problems.append(problem(name, MISSING))
        elif data != wanted[name] if name in wanted else data.count(b"\n") != lines:
            problems.append(problem(name, _STALE))
    return problems


def is_settled(store: Store, manifest: Manifest) -> bool:
    """Say whether the last commit has had its turn to write the derived files, and no later one."""
    finishing = store.children(folder_of(manifest.commits[-1].plan), 1)
    return not finishing and load_manifest(store).version == manifest.version


def strays(store: Store, manifest: Manifest, present: Collection[str]) -> tuple[list[Problem], int]:
    """Return the files that pass for shards or indexes, and how many more a commit is adding."""
    prefixes = tuple(f"{split}-" for split in manifest.splits)
    alike = {name for name in present if name.startswith(prefixes) or _SHARD_LIKE.fullmatch(name)}
    if not (unknown := alike.difference(_names(manifest))):
        return [], 0
    # In this order: a commit's work is cleared away only once the manifest holds it.
    arriving = unknown.intersection(_being_committed(store, manifest))
    unknown.difference_update(arriving, _names(load_manifest(store)))
    return [problem(name, _STRAY) for name in sorted(unknown)], len(arriving)


def _names(manifest: Manifest) -> Iterator[str]:
    for split, shards in manifest.splits.items():
        for number in range(len(shards)):
            yield layout.shard_name(split, number)
            yield layout.index_name(split, number)


def _being_committed(store: Store, manifest: Manifest) -> Iterator[str]:
    for folder in folders_up_to(store, load_manifest(store).version + 1):
        pending = CommitProtocol(store).pending_commit(folder.removeprefix(f"{WORK}/"))
        if pending and pending.commit.version > manifest.version:
            yield from (target for _, target in pending.moves)
