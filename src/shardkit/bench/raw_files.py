"""The files that a dataset was packed from: where they are, and how to read one fastest."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from shardkit.errors import ShardkitError
from shardkit.format.manifest import Commit, Manifest
from shardkit.reading.manifests import find_manifest
from shardkit.sources.containers.names import NO_ROOT, inside_archive
from shardkit.storage import Access, Store, open_store, unescape_name
from shardkit.text import some

File = tuple[bytes, int]
"""A full path, or a name in a remote store, and its size: 0 where only the file can tell."""

NAME_THE_SOURCE = "Give --source with the folder that holds the images as they were packed."

_LONGEST_ANCESTRY = 20


class RawFiles:
    def __init__(self, store: Store, *, unpacked: bool = False) -> None:
        """Files that were `unpacked` for the run are named by a hash, since a key is any text."""
        self.store, self._unpacked = store, unpacked
        self._prefix = b"" if store.remote else os.fsencode(store.url).rstrip(b"/") + b"/"

    def path(self, key: str) -> bytes:
        if self._unpacked:
            name = xxh3_128_hexdigest(key.encode())
            return self._prefix + f"{name[:2]}/{name}.jpg".encode()
        return self._prefix + unescape_name(key)

    def write(self, key: str, image: bytes) -> None:
        path = Path(os.fsdecode(self.path(key)))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(image)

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


def container_of(commit: Commit, access: Access) -> str | None:
    """Name what held a commit's images, if they had no files of their own."""
    if commit.root == NO_ROOT:
        return "rows of bytes"
    if commit.kind in ("archive", "records"):
        return some(commit.source, 2)
    return commit.root if inside_archive(commit.root, access) else None


def first_pack(commit: Commit, split: str, access: Access) -> Commit:
    """Return the commit that read a commit's images, through any datasets they were copied from."""
    for _ in range(_LONGEST_ANCESTRY):
        if commit.kind != "dataset":
            return commit
        parent = find_manifest(open_store(commit.root, access))
        if parent is None or not parent.splits:
            break
        split = split if split in parent.splits else largest_split(parent)
        commit = main_commits(parent, split)[0]
    raise ShardkitError(
        f"This dataset was packed from the dataset {commit.root}, which no longer says where the "
        f"raw files are. {NAME_THE_SOURCE}"
    )
