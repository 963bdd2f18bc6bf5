"""Reading a window's records in stored order, and giving them out as shuffled batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, pairwise
from threading import Event
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardkit.errors import NotFound
from shardkit.format.index import RECORD_COLUMNS
from shardkit.loading.batch import Batch
from shardkit.loading.epoch import Window, mean_record_bytes
from shardkit.loading.permutations import Numbers
from shardkit.reading.cache import Cache
from shardkit.reading.index import Index
from shardkit.reading.shards import Shards
from shardkit.storage.excerpts import Excerpt, Parts
from shardkit.storage.heap import release_freed_memory
from shardkit.storage.threads import map_ahead, run_ahead

_INDEX_CACHE_BYTES = 96 << 20
_MAX_AHEAD_BYTES = 64 << 20
# A resumed window can have thousands of holes. Then reading through small ones saves requests.
_MAX_HOLES = 512
_LOCAL_HOLE_BYTES = 16 << 10
_REMOTE_HOLE_BYTES = 256 << 10

_NUMBERS = [*RECORD_COLUMNS[1:], "crc_before"]

_Columns = dict[str, Numbers]


class Encoded(NamedTuple):
    """A batch, with what cropping needs to know of its records."""

    batch: Batch
    numbers: Numbers
    widths: Numbers
    heights: Numbers


class _Located(NamedTuple):
    """A window's distinct records in stored order, and the reads that fetch them."""

    window: Window
    order: Numbers  # for each place in the window, which of these records fills it
    keys: pa.Array
    columns: _Columns
    cuts: list[int]  # the first record of each read, and the count of records


def read_batches(
    shards: Shards, windows: Iterable[Window], size: int, window_bytes: int
) -> Generator[Encoded]:
    """Yield each window's batches, while a thread reads the next. Closing ends the thread."""
    reader = _Reader(shards, size)
    with closing(run_ahead(reader.read(windows, window_bytes))) as loaded:
        try:
            for batches in loaded:
                batches.reverse()
                while batches:  # each batch's memory is free once the trainer drops it
                    yield batches.pop()
        finally:
            reader.stopped.set()


class _Reader:
    def __init__(self, shards: Shards, batch_size: int) -> None:
        self.stopped = Event()
        self._shards, self._size = shards, batch_size
        self._indexes: Cache[int, Index] = Cache(_INDEX_CACHE_BYTES)

    def read(self, windows: Iterable[Window], window_bytes: int) -> Generator[list[Encoded]]:
        """One stream of reads serves all windows, so storage never idles between two."""
        # This thread may get another arena than the last loop's, whose windows would then stay.
        release_freed_memory()
        asked, expected = _fork(map(self._locate, windows))
        excerpts = chain.from_iterable(map(self._excerpts, asked))
        batch_bytes = self._size * mean_record_bytes(self._shards.entries)  # the least window
        ahead = min(_MAX_AHEAD_BYTES, max(window_bytes, batch_bytes))
        with closing(self._shards.store.read_excerpts(excerpts, ahead=ahead)) as reads:
            for one in expected:
                yield self._batches(one, reads)

    def _locate(self, window: Window) -> _Located:
        numbers, order = np.unique(window.numbers, return_inverse=True)
        keys, columns = self._look_up(numbers)
        return _Located(window, order, keys, columns, self._cut(columns))

    def _batches(self, located: _Located, reads: Iterator[Parts]) -> list[Encoded]:
        window, order, keys, columns, cuts = located
        images, meta = self._parse(columns, cuts, reads)
        if self.stopped.is_set():
            return []
        names = keys.take(order).to_numpy(zero_copy_only=False).tolist()
        labels, widths, heights = (columns[name][order] for name in ("label", "width", "height"))
        valid = np.arange(len(order)) < window.valid
        batches = []
        for first in range(0, len(order), self._size):
            rows = slice(first, first + self._size)
            picks = order[rows].tolist()
            batch = Batch(
                names[rows],
                [images[pick] for pick in picks],
                labels[rows].copy(),
                [meta[pick] for pick in picks] if meta else [{} for _ in picks],
                valid[rows].copy(),
            )
            batches.append(Encoded(batch, window.numbers[rows], widths[rows], heights[rows]))
        return batches

    def _look_up(self, numbers: Numbers) -> tuple[pa.Array, _Columns]:
        shard, row = self._shards.places(numbers)
        used, firsts = np.unique(shard, return_index=True)
        keys, parts = [], []
        for index, rows in zip(self._open(used.tolist()), np.split(row, firsts[1:]), strict=True):
            keys.append(index.keys.take(rows))
            parts.append([np.asarray(getattr(index, name))[rows] for name in _NUMBERS])
        joined = [np.concatenate(part, dtype=np.int64) for part in zip(*parts, strict=True)]
        columns = dict(zip(_NUMBERS, joined, strict=True), shard=shard, row=row)
        return pa.concat_arrays(keys), columns

    def _open(self, shards: list[int]) -> Iterator[Index]:
        if self._shards.store.remote:
            return map_ahead(self._index, shards, threads=16)
        return map(self._index, shards)

    def _index(self, shard: int) -> Index:
        if (index := self._indexes.get(shard)) is None:
            index = self._shards.load_index(shard)
            self._indexes.add(shard, index, index.nbytes)
        return index

    def _cut(self, columns: _Columns) -> list[int]:
        offset = columns["offset"]
        apart = np.diff(columns["shard"], prepend=-1) != 0
        holes = np.where(apart[1:], 0, np.diff(offset) - columns["length"][:-1])
        small = _REMOTE_HOLE_BYTES if self._shards.store.remote else _LOCAL_HOLE_BYTES
        apart[1:] |= holes > (small if np.count_nonzero(holes) > _MAX_HOLES else 0)
        into_run = offset - offset[apart][apart.cumsum() - 1]
        apart |= np.diff(into_run // self._shards.block_bytes, prepend=0) != 0
        return [*np.flatnonzero(apart).tolist(), len(offset)]

    def _excerpts(self, located: _Located) -> Iterator[Excerpt]:
        places = SimpleNamespace(**{name: c.data for name, c in located.columns.items()})
        for a, b in pairwise(located.cuts):
            yield self._shards.excerpt(places.shard[a], places, a, b)

    def _parse(
        self, columns: _Columns, cuts: list[int], reads: Iterator[Parts]
    ) -> tuple[list[bytes], list[dict[str, Any]]]:
        """Return the records' images and, if the dataset has any, their meta columns."""
        images: list[bytes] = []
        meta: list[dict[str, Any]] = []
        for a, b in pairwise(cuts):
            if self.stopped.is_set():
                break
            try:
                parts = next(reads)
            except NotFound as error:
                raise self._shards.bad_record(*self._place(columns, a), "is missing") from error
            if parts.suspect is not None:
                self._check_each(columns, a, b, parts.suspect)
            its_images, its_meta = self._shards.images_and_meta(parts)
            images += its_images
            meta += its_meta
        return images, meta

    def _check_each(self, columns: _Columns, first: int, stop: int, data: bytes) -> None:
        """One checksum covers a read, but also its holes, whose damage harms no one."""
        for record in range(first, stop):
            index, row = self._place(columns, record)
            rest = memoryview(data)[index.offset[row] - columns["offset"][first] :]
            if not index.is_intact(row, row + 1, rest[: index.length[row]]):
                raise self._shards.bad_frame(index, row, len(rest))

    def _place(self, columns: _Columns, record: int) -> tuple[Index, int]:
        return self._index(int(columns["shard"][record])), int(columns["row"][record])


def _fork(items: Iterator[_Located]) -> list[Iterator[_Located]]:
    """Like `itertools.tee`, which would keep dozens of windows after both sides are past them."""
    queues: list[deque[_Located]] = [deque(), deque()]

    def branch(own: deque[_Located]) -> Iterator[_Located]:
        while True:
            if not own:
                if (item := next(items, None)) is None:
                    return
                for queue in queues:
                    queue.append(item)
            yield own.popleft()

    return [branch(queue) for queue in queues]
