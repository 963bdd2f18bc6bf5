"""Reading the records of a stored split, a window at a time.

For each window: look its records up in their shards' indexes, join neighbours into large reads,
and check what comes back. One stream of reads serves all windows, so storage never idles between.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DamagedDataset
from shardkit.format.frames import FOOTER_BYTES, contents_of, is_intact
from shardkit.format.index import RECORD_COLUMNS
from shardkit.loading.hashing import Numbers
from shardkit.loading.records import Reading, Rows, Span, fork
from shardkit.loading.state import Identity
from shardkit.reading.cache import Cache
from shardkit.reading.index import Index
from shardkit.reading.offsets import read_offsets
from shardkit.reading.shards import Shards
from shardkit.storage import Excerpt, Parts
from shardkit.storage.threads import map_ahead

_INDEX_CACHE_BYTES = 96 << 20
_LOADED_INDEX_BYTES = 100  # a record, roughly
_SMALL_INDEX_BYTES = 16 << 10
_BYTES_PER_INDEX_BYTE = 5  # a whole index is fetched only for five times as many bytes of records
# A resumed window can have thousands of holes. Then reading through small ones saves requests.
_MAX_HOLES = 512
_LOCAL_HOLE_BYTES = 16 << 10
_REMOTE_HOLE_BYTES = 256 << 10
_REMOTE_VIEW_HOLE_BYTES = 1 << 20
_HOLES_PER_BYTE = 1.1  # so that a view of every other record is read straight through
_LARGE_IMAGE_BYTES = 8 << 10

_NUMBERS = [*RECORD_COLUMNS[1:], "crc_before"]


class StoredRecords:
    """One split of one version of a dataset, as `Records`."""

    weights = None

    def __init__(self, shards: Shards) -> None:
        manifest, split = shards.manifest, shards.split
        self.shards = shards
        self.identity = Identity(manifest.id, manifest.version, split)
        self.classes, self.meta_types = manifest.classes, manifest.meta
        self.multi_label = shards.multi_label
        added = [count for commit in manifest.commits if (count := commit.shards.get(split))]
        commits = np.repeat(np.arange(len(added)), added).tolist()
        self.spans = [
            Span(shard.records, shard.data.bytes, commit)
            for shard, commit in zip(shards.entries, commits, strict=True)
        ]
        self._indexes: Cache[int, Index] = Cache(_INDEX_CACHE_BYTES)  # kept from epoch to epoch

    def read(self, windows: Iterable[Numbers], reading: Reading) -> Generator[Rows]:
        return _Reader(self.shards.metered(reading.traffic), self._indexes, reading).read(windows)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRecords, (self.shards,)


@dataclass
class _Located:
    """A window's records, and the reads that fetch them."""

    columns: dict[str, Numbers]  # shard, row and the index's numbers
    keys: list[str]
    unindexed: set[int] = field(default_factory=set)  # shards of which only offsets are known
    damage: dict[int, str] = field(default_factory=dict)
    reads: list[tuple[int, int]] = field(default_factory=list)  # first record, and stop


class _Reader:
    def __init__(self, shards: Shards, indexes: Cache[int, Index], reading: Reading) -> None:
        self._shards, self._indexes, self._reading = shards, indexes, reading
        records = sum(entry.records for entry in shards.entries)
        self._indexes_fit = records * _LOADED_INDEX_BYTES <= _INDEX_CACHE_BYTES

    def read(self, windows: Iterable[Numbers]) -> Generator[Rows]:
        if self._shards.store.remote:  # the next window's indexes come while this one is read
            places = map_ahead(self._locate, windows, threads=1)
        else:
            places = (self._locate(numbers) for numbers in windows)
        asked, expected = fork(places, 2)
        excerpts = chain.from_iterable(map(self._excerpts, asked))
        fetch = self._shards.fetch(excerpts, ahead=self._reading.ahead)
        with closing(places), closing(fetch) as fetched:
            for located in expected:
                if (rows := self._rows(located, fetched)) is None:
                    return
                yield rows
                del rows  # or it would stay while the next window is read

    # Where the records are

    def _locate(self, numbers: Numbers) -> _Located:
        shard, row = self._shards.places(numbers)
        columns = {name: np.zeros_like(numbers) for name in _NUMBERS} | {"shard": shard, "row": row}
        located = _Located(columns, [""] * len(numbers))
        firsts = np.flatnonzero(np.diff(shard, prepend=-1)).tolist()
        parts = [slice(*bounds) for bounds in pairwise([*firsts, len(numbers)])]

        def look_up(part: slice) -> None:
            try:
                self._look_up(located, part)
            except DamagedDataset as error:
                self._report(located, range(part.start, part.stop), error)

        remote = self._shards.store.remote
        list(map_ahead(look_up, parts, threads=32) if remote else map(look_up, parts))
        located.reads = [read for read in self._cut(columns) if read[0] not in located.damage]
        return located

    def _look_up(self, located: _Located, part: slice) -> None:
        shard, rows = int(located.columns["shard"][part.start]), located.columns["row"][part]
        if not self._is_index_worthwhile(shard, len(rows)) and (
            found := read_offsets(self._shards, shard, rows)
        ):
            located.unindexed.add(shard)
        else:
            index = self._index(shard)
            located.keys[part] = index.keys_at(rows)
            found = {name: np.asarray(getattr(index, name))[rows] for name in _NUMBERS}
        for name, column in found.items():
            located.columns[name][part] = column

    def _is_index_worthwhile(self, shard: int, records: int) -> bool:
        entry = self._shards.entries[shard]
        served = entry.data.bytes * records // entry.records
        if self._indexes_fit:  # then it also serves this epoch's later windows
            wanted = int(entry.data.bytes * self._reading.density)
            served = max(served, wanted // self._reading.readers)
        limit = max(_SMALL_INDEX_BYTES, served // _BYTES_PER_INDEX_BYTE)
        return entry.index.bytes <= limit or self._indexes.get(shard) is not None

    def _index(self, shard: int) -> Index:
        if (index := self._indexes.get(shard)) is None:
            index = self._shards.load_index(shard)
            self._indexes.add(shard, index, index.nbytes)
        return index

    # Reading them

    def _cut(self, columns: dict[str, Numbers]) -> Iterator[tuple[int, int]]:
        offset = columns["offset"]
        apart = np.diff(columns["shard"], prepend=-1) != 0
        holes = np.where(apart[1:], 0, np.diff(offset) - columns["length"][:-1])
        apart[1:] |= ~self._read_through(holes, int(columns["length"].sum()))
        into_run = offset - offset[apart][apart.cumsum() - 1]
        apart |= np.diff(into_run // self._shards.block_bytes, prepend=0) != 0
        return pairwise([*np.flatnonzero(apart).tolist(), len(offset)])

    def _read_through(self, holes: Numbers, wanted_bytes: int) -> NDArray[np.bool_]:
        """Say which holes between wanted records are fetched too, to save a request."""
        remote = self._shards.store.remote
        if self._reading.density == 1:
            small = _REMOTE_HOLE_BYTES if remote else _LOCAL_HOLE_BYTES
            return holes <= (small if np.count_nonzero(holes) > _MAX_HOLES else 0)
        # Every window of a view has holes, so their bytes are limited. The smallest go first.
        order, through = holes.argsort(kind="stable"), np.empty(len(holes), bool)
        through[order] = holes[order].cumsum() <= _HOLES_PER_BYTE * wanted_bytes
        return through & (holes <= (_REMOTE_VIEW_HOLE_BYTES if remote else _LOCAL_HOLE_BYTES))

    def _excerpts(self, located: _Located) -> Iterator[Excerpt]:
        places = SimpleNamespace(**{name: c.data for name, c in located.columns.items()})
        for first, stop in located.reads:
            shard = places.shard[first]
            if shard in located.unindexed:
                yield self._shards.frames(shard, places, first, stop)
                continue
            excerpt = self._shards.excerpt(shard, places, first, stop)
            # A view keeps all that was read, so it pays only for large images without holes.
            least = max(0.9 * excerpt.length, _LARGE_IMAGE_BYTES * (stop - first))
            yield excerpt._replace(borrow=self._reading.borrow and sum(excerpt.sizes) > least)

    def _rows(self, located: _Located, fetched: Iterator[Parts | None]) -> Rows | None:
        """Return None if the trainer has left the loop."""
        columns, count = located.columns, len(located.keys)
        numbers = columns["label"], columns["width"], columns["height"]
        rows = Rows(located.keys, [b""] * count, [b""] * count, *numbers, located.damage)
        for first, stop in located.reads:
            if self._reading.stopped.is_set():
                return None
            if (parts := next(fetched)) is None:
                for record in range(first, stop):
                    self._report_frame(located, record, None)
            elif columns["shard"][first] in located.unindexed:
                self._parse_frames(located, rows, first, parts.contents)
            else:
                if parts.suspect is not None:
                    self._check_each(located, first, stop, parts.suspect)
                rows.images[first:stop], meta = self._shards.images_and_meta(parts)
                if meta:
                    rows.meta[first:stop] = map(bytes, meta)
        return rows

    def _parse_frames(self, located: _Located, rows: Rows, first: int, frames: list[bytes]) -> None:
        for record, frame in enumerate(frames, first):
            if not is_intact(frame) or (found := contents_of(frame)) is None:
                self._report_frame(located, record, len(frame))
                continue
            rows.keys[record], rows.images[record] = (
                found.key,
                frame[found.image_start : found.image_end],
            )
            rows.labels[record] = found.label
            rows.widths[record], rows.heights[record] = found.width, found.height
            if self._shards.meta_types:
                rows.meta[record] = frame[found.image_end : -FOOTER_BYTES]

    # Damage

    def _check_each(self, located: _Located, first: int, stop: int, data: bytes) -> None:
        """One checksum covers a read, but also its holes, whose damage harms no one."""
        columns = located.columns
        index = self._index(int(columns["shard"][first]))
        for record in range(first, stop):
            row = int(columns["row"][record])
            rest = memoryview(data)[index.offset[row] - columns["offset"][first] :]
            if not index.is_intact(row, row + 1, rest[: index.length[row]]):
                self._report_frame(located, record, len(rest))

    def _report_frame(self, located: _Located, record: int, available: int | None) -> None:
        shard, row = (int(located.columns[name][record]) for name in ("shard", "row"))
        try:
            error = self._shards.bad_frame(self._index(shard), row, available)
        except DamagedDataset as bad_index:
            error = bad_index
        self._report(located, [record], error)

    def _report(self, located: _Located, records: Iterable[int], error: DamagedDataset) -> None:
        if not self._reading.skip_damage:
            raise error
        located.damage.update(dict.fromkeys(records, str(error)))
