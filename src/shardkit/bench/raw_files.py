"""The files that a dataset was packed from: where they are, and how to read one fastest."""

from __future__ import annotations

import os
from collections import Counter

from shardkit.errors import ShardkitError
from shardkit.format.manifest import Commit, Manifest
from shardkit.reading.manifests import find_manifest
from shardkit.storage import Access, Store, open_store, unescape_name

File = tuple[bytes, int]
"""A full path, or a name in a remote store, and its size: 0 where only the file can tell."""

NAME_THE_SOURCE = "Give --source with the folder that holds the images as they were packed."

_LONGEST_ANCESTRY = 20


class RawFiles:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._prefix = b"" if store.remote else os.fsencode(store.url).rstrip(b"/") + b"/"

    def path(self, key: str) -> bytes:
        return self._prefix + unescape_name(key)

    def read(self, files: list[File]) -> list[bytes]:
        if self.store.remote:
            return [self.store.read(name.decode(errors="surrogateescape")) for name, _ in files]
        return [_read_local(path, size) for path, size in files]


def _read_local(path: bytes, size: int) -> bytes:
    """Three system calls, where `open(path).read()` makes about seven."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = size or os.fstat(descriptor).st_size
        data = os.read(descriptor, size + 1)  # the extra byte shows a file that has grown
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def main_commits(manifest: Manifest, split: str) -> list[Commit]:
    """Return the commits from the one root that gave a split the most records."""
    records: Counter[str] = Counter()
    shards = manifest.splits[split]
    for commit in manifest.commits:
        records[commit.root] += sum(
            shards[n].records for n in manifest.added(commit.version, split)
        )
    root = records.most_common(1)[0][0]
    return [commit for commit in manifest.commits if commit.root == root]


def largest_split(manifest: Manifest) -> str:
    return max(manifest.splits, key=lambda name: sum(s.records for s in manifest.splits[name]))


def find_root(commit: Commit, split: str, access: Access) -> str:
    """Return what a commit's keys are relative to, through any datasets that it was copied from."""
    for _ in range(_LONGEST_ANCESTRY):
        if commit.kind != "dataset":
            return commit.root
        parent = find_manifest(open_store(commit.root, access))
        if parent is None or not parent.splits:
            break
        split = split if split in parent.splits else largest_split(parent)
        commit = main_commits(parent, split)[0]
    raise ShardkitError(
        f"This dataset was packed from the dataset {commit.root}, which no longer says where the "
        f"raw files are. {NAME_THE_SOURCE}"
    )
