"""The images that a run may read: the first records of a few shards, and their raw files.

Packing shuffles, so the start of a shard is a random sample, and any reader can read just that.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from shardkit.bench.machine import memory_bytes
from shardkit.bench.originals import NAME_THE_SOURCE, File, Originals, main_commits
from shardkit.bench.settings import Side
from shardkit.errors import NotFound, ShardkitError
from shardkit.format.manifest import Manifest
from shardkit.reading.index import Index
from shardkit.reading.key_tables import commit_keys
from shardkit.reading.shards import Shards
from shardkit.storage import Store, is_remote
from shardkit.storage.threads import map_ahead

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


@dataclass(frozen=True)
class Rows:
    """The sampled start of one shard."""

    index: Index
    files: list[File]
    digests: list[bytes]
    converted: list[bool]


class Sample:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.shards = Shards(target.store, target.manifest, target.split)
        self.originals = Originals(target.source)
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
        """Return about `count` images. A smaller part lies wholly within a larger one."""
        everything, runs = list(self.rows.values()), []
        for first in range(0, len(everything), _SIDE_BY_SIDE):
            group = everything[first : first + _SIDE_BY_SIDE]
            held = sum(len(rows.index) for rows in group)
            if count > 0:
                runs += [(r, math.ceil(len(r.index) * min(count, held) / held)) for r in group]
            count -= held
        return Part(self, runs)

    def check_source(self, part: Part) -> None:
        """Raise unless each raw file of `part` is there, as it was packed."""

        def check(place: tuple[Rows, int]) -> None:
            rows, row = place
            path, size = rows.files[row]
            try:
                [data] = self.originals.read([(path, 0)])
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
        # A warm trial needs both copies of the sample to stay in memory.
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
        converted = table["note"].is_valid().to_pylist()
        files = [
            (self.originals.path(key), self._source_sizes.get(key, 0) if changed else size)
            for key, size, changed in zip(
                table["key"].to_pylist(), table["image_length"].to_pylist(), converted, strict=True
            )
        ]
        return Rows(Index(shard, table), files, table["content_hash"].to_pylist(), converted)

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
        files = [file for rows, count in self.runs for file in rows.files[:count]]
        return [files[place] for place in _shuffled(len(files))]

    def places(self) -> list[tuple[int, int]]:
        """Return each record's shard and row, in the order of `files`."""
        places = [(rows.index.shard, row) for rows, count in self.runs for row in range(count)]
        return [places[place] for place in _shuffled(len(places))]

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


def _shuffled(count: int) -> list[int]:
    order: list[int] = np.random.default_rng(0).permutation(count).tolist()
    return order
