"""The images that a run may read: the first records of a few shards, and their raw files.

Packing shuffles, so the start of a shard is a random sample. A trial reads a *part* of the sample:
as a list of raw files, or as a `Split` of just those records, which the real loaders read in place.
"""

from __future__ import annotations

import os
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from shardkit.bench.cases import Side
from shardkit.bench.raw_files import NAME_THE_SOURCE, File, RawFiles, main_commits
from shardkit.dataset.splits import Split, StoredSplit
from shardkit.errors import NotFound, ShardkitError
from shardkit.format.manifest import Checksum, Manifest
from shardkit.reading.index import Index
from shardkit.reading.key_tables import commit_keys
from shardkit.reading.shards import Shards
from shardkit.storage import Store, Traffic, is_remote, memory_bytes
from shardkit.storage.threads import map_ahead

T = TypeVar("T")

MOST_IMAGES = 200_000
MOST_BYTES = 2_000_000_000

_SIDE_BY_SIDE = 8  # shards that even a small trial spreads over, so that readers can overlap them
_MOST_SHARDS = 128
_KEY_GROUPS = 8  # of the key table: the bound on looking up the sizes of converted images


@dataclass(frozen=True)
class Target:
    """What is measured. Small enough to send to another process."""

    store: Store
    manifest: Manifest
    split: str
    source: Store
    packed_from: str | None = None  # if that has no raw files. `source` then has the sample's


@dataclass(frozen=True)
class Rows:
    """The sampled start of one shard."""

    table: pa.Table
    index: Index
    files: list[File]
    digests: list[bytes]
    converted: list[bool]


class Sample:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.shards = Shards(target.store, target.manifest, target.split)
        self.raw_files = RawFiles(target.source, unpacked=bool(target.packed_from))
        self._commits = main_commits(target.manifest, target.split)
        self.rows: dict[int, Rows] = {}
        chosen = self._choose()
        tables = map_ahead(self._start_of, chosen, threads=4)
        for (shard, _), table in zip(chosen, tables, strict=True):
            self.rows[shard] = self._rows(shard, table)
        self.images = sum(len(rows.index) for rows in self.rows.values())

    def remote(self, side: Side) -> bool:
        return (self.target.source if side == "raw" else self.target.store).remote

    def take(self, count: int) -> Part:
        """Return `count` images, or all. A smaller part lies wholly within a larger one."""
        counts = np.bincount(self._turns[:count]).tolist()
        return Part(self, [(r, n) for r, n in zip(self.rows.values(), counts, strict=False) if n])

    @cached_property
    def _turns(self) -> NDArray[np.int64]:
        """Which shard gives each image as a part grows: a few side by side, then the next few."""
        sizes = [len(rows.index) for rows in self.rows.values()]
        due = [n // _SIDE_BY_SIDE + np.arange(size) / size for n, size in enumerate(sizes)]
        return np.repeat(range(len(sizes)), sizes)[np.concatenate(due).argsort(kind="stable")]

    def unpack(self) -> None:
        """Make the raw files that the dataset never had."""
        try:
            for record in self.take(self.images).split():
                self.raw_files.write(record.key, record.image)
        except OSError as error:
            raise ShardkitError(
                f"The sample cannot be unpacked into {self.target.source.url}: {error.strerror}. "
                "Set TMPDIR to a folder with 2 GB free."
            ) from None
        os.sync()  # pages that are not yet on disk cannot be evicted

    def check_source(self, part: Part) -> None:
        """Raise unless each raw file of `part` is there, as it was packed."""

        def check(place: tuple[Rows, int]) -> None:
            rows, row = place
            path, size = rows.files[row]
            try:
                [data] = self.raw_files.read([(path, 0)])
            except (NotFound, FileNotFoundError, NotADirectoryError):
                fault = "is missing"
            except OSError as error:
                fault = f"cannot be read ({error.strerror})"
            else:
                if rows.converted[row] and size in (0, len(data)):
                    return
                if xxh3_128_digest(data) == rows.digests[row]:
                    return
                fault = "has changed since it was packed"
            where = self.target.source.locate(rows.index.key(row))
            raise ShardkitError(f"{where} {fault}. {NAME_THE_SOURCE}")

        places = ((rows, row) for rows, count in part.runs for row in range(count))
        for _ in map_ahead(check, places, threads=16):
            pass

    def check_shards(self, part: Part) -> None:
        """Raise unless each record of `part` matches its checksum."""
        size = self.shards.block_bytes
        for _ in self.shards.read(b for r, n in part.runs for b in r.index.blocks(size, 0, n)):
            pass

    def _choose(self) -> list[tuple[int, int]]:
        """Return shards and how many records to take of each."""
        manifest, split = self.target.manifest, self.target.split
        numbers = [n for commit in self._commits for n in manifest.added(commit.version, split)]
        random.Random(0).shuffle(numbers)
        # Reading the sample should not push all else out of the page cache.
        most_bytes = min(MOST_BYTES, memory_bytes() // 8)
        chosen: list[tuple[int, int]] = []
        left, most_of_one = 1.0, 1 / min(len(numbers), _SIDE_BY_SIDE)
        for number in numbers[:_MOST_SHARDS]:
            entry = self.shards.entries[number]
            share = max(entry.records / MOST_IMAGES, entry.data.bytes / most_bytes)
            taken = min(share, most_of_one, left)
            chosen.append((number, max(1, round(entry.records * taken / share))))
            if (left := left - taken) < 1e-9:
                break
        return chosen

    def _start_of(self, choice: tuple[int, int]) -> pa.Table:
        shard, count = choice
        return self.shards.table(shard, ["content_hash", "note"]).take(np.arange(count))

    def _rows(self, shard: int, table: pa.Table) -> Rows:
        converted = pc.and_(table["note"].is_valid(), not self.target.packed_from).to_pylist()
        files = [
            (self.raw_files.path(key), self._source_sizes.get(key, 0) if changed else size)
            for key, size, changed in zip(
                table["key"].to_pylist(), table["image_length"].to_pylist(), converted, strict=True
            )
        ]
        return Rows(table, Index(shard, table), files, table["content_hash"].to_pylist(), converted)

    @cached_property
    def _source_sizes(self) -> dict[str, int]:
        """Read from the start of the key table. A remote object may be listed at its gzip size."""
        commit = self._commits[0]
        if commit.kind == "dataset" or is_remote(commit.root):
            return {}
        sizes: dict[str, int] = {}
        columns = ["key", "split", "size", "shard"]
        groups = commit_keys(self.target.store, commit, columns)
        for group in islice(groups, _KEY_GROUPS):
            ours = pc.and_(pc.equal(group["split"], self.target.split), group["shard"].is_valid())
            rows = group.filter(ours)
            sizes.update(zip(rows["key"].to_pylist(), rows["size"].to_pylist(), strict=True))
        return sizes


@dataclass(frozen=True)
class Part:
    """The images of one trial: so many from the start of each of some shards."""

    sample: Sample
    runs: list[tuple[Rows, int]]

    def __len__(self) -> int:
        return sum(count for _, count in self.runs)

    @property
    def converted(self) -> int:
        return sum(sum(rows.converted[:count]) for rows, count in self.runs)

    def files(self) -> list[File]:
        """Return the raw files in shuffled order, as training reads them."""
        return _shuffled([file for rows, count in self.runs for file in rows.files[:count]])

    def sizes(self) -> list[tuple[int, int] | None]:
        """Return the width and height of each of `files`, or None where packing changed it."""
        return _shuffled(
            [
                None if rows.converted[row] else (rows.index.width[row], rows.index.height[row])
                for rows, count in self.runs
                for row in range(count)
            ]
        )

    def image_bytes(self, side: Side) -> int:
        """A converted image whose raw file is of unknown size counts with its stored size."""
        return sum(
            (side == "raw" and rows.files[row][1]) or rows.index.image_length[row]
            for rows, count in self.runs
            for row in range(count)
        )

    def keys(self) -> list[str]:
        return [key for rows, count in self.runs for key in rows.index.keys_of(0, count)]

    def split(self) -> Split:
        """Return a split of these records alone."""
        shards = _Starts(self)
        split = StoredSplit(shards.store, shards.manifest, shards.split)
        vars(split)["_shards"] = shards
        return split

    def spans(self) -> list[tuple[str, int]]:
        """Return each shard's full name, and how many of its bytes the part covers."""
        shards = self.sample.shards
        return [
            (
                shards.store.locate(shards.name(rows.index.shard)),
                rows.index.offset[count - 1] + rows.index.length[count - 1],
            )
            for rows, count in self.runs
        ]

    def missing(self, side: Side, delivered: Sequence[bytes]) -> int:
        """Return how many images are not among these content hashes.

        The raw file of a converted image has no stored hash, so it can only be counted.
        """
        expected = Counter(
            digest
            for rows, count in self.runs
            for digest, converted in zip(rows.digests[:count], rows.converted, strict=False)
            if side == "shards" or not converted
        )
        return max((expected - Counter(delivered)).total(), len(self) - len(delivered))


class _Starts(Shards):
    """The shards of a part, each seeming to end where the part does. The indexes are in memory."""

    def __init__(self, part: Part) -> None:
        whole, manifest = part.sample.shards, part.sample.target.manifest
        self._names = [whole.name(rows.index.shard) for rows, _ in part.runs]
        self._tables = [rows.table.slice(0, count) for rows, count in part.runs]
        entries = []
        for (rows, count), (_, size) in zip(part.runs, part.spans(), strict=True):
            entry = whole.entries[rows.index.shard]
            data = Checksum(size, rows.index.crc32c[count - 1])
            # An index of no bytes is always taken whole, and so never looked for in the store.
            entries.append(entry._replace(records=count, data=data, index=Checksum(0, 0)))
        commit = replace(manifest.commits[0], shards={whole.split: len(entries)})
        manifest = replace(manifest, commits=[commit], splits={whole.split: entries})
        super().__init__(whole.store, manifest, whole.split)

    def name(self, shard: int) -> str:
        return self._names[shard]

    def table(self, shard: int, columns: Sequence[str] = ()) -> pa.Table:
        return self._tables[shard]

    def metered(self, traffic: Traffic) -> Shards:
        return self  # a trial counts for itself


def _shuffled(items: list[T]) -> list[T]:
    return [items[place] for place in np.random.default_rng(0).permutation(len(items)).tolist()]
