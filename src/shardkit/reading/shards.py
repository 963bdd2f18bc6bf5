"""Records out of one split's shards: sliced by the index, each checked against its CRC32C."""

from __future__ import annotations

import shlex
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
from google_crc32c import extend
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from shardkit.errors import DamagedDataset, NotFound
from shardkit.format import layout
from shardkit.format.example import decode_meta
from shardkit.format.frames import FOOTER_BYTES
from shardkit.format.index import decode_index, max_index_bytes
from shardkit.format.manifest import Manifest
from shardkit.reading.cache import Cache
from shardkit.reading.index import Block, Index, Places
from shardkit.reading.manifests import find_manifest
from shardkit.reading.record import MultiLabelRecord, Record
from shardkit.storage import REMOTE_READ_BYTES, Excerpt, Parts, Store, Traffic
from shardkit.storage.threads import map_ahead

INDEX_CACHE_BYTES = 256 << 20
OPEN_FILES = 64  # macOS allows a process 256 by default
_LOCAL_BLOCK_BYTES = 2 << 20  # stays in the CPU's cache between the read and the copy


def repaired(store: Store, manifest: Manifest) -> Manifest:
    """Return the same version of the same dataset, with the checksums that it has now.

    A repair gives a shard its old bytes, but an index or key table may come out differently.
    """
    latest = find_manifest(store)
    if latest and latest.id == manifest.id and latest.version >= manifest.version:
        return latest.at(manifest.version)
    return manifest


class Shards:
    """Safe to share between threads and to use after a fork.

    With `follow_repairs`, an index that `repair` has written since `manifest` is accepted too.
    """

    def __init__(
        self, store: Store, manifest: Manifest, split: str, *, follow_repairs: bool = False
    ) -> None:
        self.store = store
        self.manifest = manifest
        self._follow_repairs = follow_repairs
        self.split = split
        self.entries = manifest.splits[split]
        self.block_bytes = REMOTE_READ_BYTES if store.remote else _LOCAL_BLOCK_BYTES
        self._classes = len(manifest.classes)
        self.meta_types = manifest.meta
        self.multi_label = any(c.options.get("multi_label") for c in manifest.commits[:1])
        self._record = MultiLabelRecord if self.multi_label else Record
        self._starts = np.cumsum([0, *(entry.records for entry in self.entries)])
        self._indexes: Cache[int, Index] = Cache(INDEX_CACHE_BYTES)
        self._readers: Cache[int, Callable[[int, int], bytes]] = Cache(OPEN_FILES)

    def __reduce__(self) -> tuple[Any, ...]:
        opened = partial(Shards, follow_repairs=self._follow_repairs)
        return opened, (self.store, self.manifest, self.split)

    def metered(self, traffic: Traffic) -> Shards:
        """Return the same shards, with what is fetched of them counted in `traffic`."""
        store = self.store.metered(traffic)
        return Shards(store, self.manifest, self.split, follow_repairs=self._follow_repairs)

    def name(self, shard: int) -> str:
        return layout.shard_name(self.split, shard)

    def places(self, numbers: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the shard and the row of records, given their places in stored order."""
        shard = self._starts.searchsorted(numbers, "right") - 1
        return shard, numbers - self._starts[shard]

    def table(self, shard: int, columns: Sequence[str] = ()) -> pa.Table:
        """Read and check a shard's Parquet index, with more columns than records need."""
        name, entry = layout.index_name(self.split, shard), self.entries[shard]
        try:
            if entry.index.bytes > max_index_bytes(entry.records):
                raise ValueError("the manifest gives it an impossible size")
            data = self.store.range_reader(name)(0, entry.index.bytes + 1)
            if (len(data), crc32c(data)) != entry.index:
                if self._take_repairs() and self.entries[shard] != entry:
                    return self.table(shard, columns)
                raise ValueError("it does not match its checksum")
            return decode_index(data, entry, self._classes, columns)
        except (NotFound, ValueError) as error:
            fault = "is missing" if isinstance(error, NotFound) else f"is damaged: {error}"
            raise self._damaged(f"{name}, the index of {self.name(shard)}, {fault}") from error

    def _take_repairs(self) -> bool:
        if self._follow_repairs:
            self.entries = repaired(self.store, self.manifest).splits[self.split]
        return self._follow_repairs

    def load_index(self, shard: int) -> Index:
        """Read an index for one pass, without keeping it."""
        return self._indexes.get(shard) or Index(shard, self.table(shard))

    def index(self, shard: int) -> Index:
        """Return an index from the bounded cache."""
        if (index := self._indexes.get(shard)) is None:
            index = self.load_index(shard)
            self._indexes.add(shard, index, index.nbytes)
        return index

    def row_of(self, shard: int, key: str) -> int:
        """Return the row of a key that the key table puts in this shard."""
        row = self.index(shard).keys.index(key).as_py() if 0 <= shard < len(self.entries) else -1
        if row < 0:
            raise self._damaged(f"The key table puts {key} in {self.name(shard)}, which lacks it")
        return int(row)

    def record(self, shard: int, row: int) -> Record:
        """Fetch one record with one read."""
        if (index := self._indexes.get(shard)) is None:  # on a hit, one call less
            index = self.index(shard)
        offset, was_open = index.offset[row], self._readers.get(shard)
        try:
            read = was_open or self._readers.add(shard, self.store.range_reader(self.name(shard)))
            data = read(offset, index.length[row])
        except NotFound as error:
            raise self.bad_frame(index, row, None) from error
        if extend(index.crc_before[row], data) != index.crc32c[row]:
            self._readers.drop(shard)
            if was_open:  # a repair may have put another file in its place
                return self.record(shard, row)
            raise self.bad_frame(index, row, len(data))
        start = index.image_offset[row] - offset
        end = start + index.image_length[row]
        label = index.label[row]
        return self._record(
            index.key(row),
            data[start:end],
            None if label < 0 else label,
            index.width[row],
            index.height[row],
            decode_meta(data[end:-FOOTER_BYTES], self.meta_types) if self.meta_types else {},
        )

    def all_blocks(self) -> Generator[Block]:
        """Yield the whole split in stored order, loading indexes a little ahead."""
        numbers = range(len(self.entries))
        with closing(map_ahead(self.load_index, numbers, threads=1)) as indexes:
            for index in indexes:
                yield from index.blocks(self.block_bytes)

    def read(
        self, blocks: Iterable[Block], *, ahead: int = 64 << 20
    ) -> Generator[Iterator[Record]]:
        """Yield each block's records, fetching up to `ahead` bytes early."""
        asked: deque[Block] = deque()

        def ranges() -> Iterator[tuple[str, int, int]]:
            for block in blocks:
                asked.append(block)
                yield self.name(block.rows.shard), block.rows.offset[block.start], block.nbytes

        try:
            with closing(self.store.read_ranges(ranges(), ahead=ahead)) as reads:
                for data in reads:
                    index, first, stop = block = asked.popleft()
                    # Checked here and not by the reading threads. It lets go of the GIL, which
                    # they need between reads, and which a loop over small records never would.
                    if not index.is_intact(first, stop, data):
                        raise self.bad_block(block, data)
                    yield self._records(block, data)
        except NotFound as error:
            raise self.bad_frame(asked[0].rows, asked[0].start, None) from error

    def fetch(self, excerpts: Iterable[Excerpt], *, ahead: int) -> Generator[Parts | None]:
        """Yield each excerpt's parts, or None where its shard is missing."""
        waiting: deque[Excerpt] = deque()
        rest = iter(excerpts)

        def asked(again: list[Excerpt]) -> Iterator[Excerpt]:
            yield from again
            for excerpt in rest:
                waiting.append(excerpt)
                yield excerpt

        while True:  # a missing file ends the store's stream, so another takes up what follows
            try:
                with closing(self.store.read_excerpts(asked([*waiting]), ahead=ahead)) as reads:
                    for parts in reads:
                        waiting.popleft()
                        yield parts
                return
            except NotFound:
                waiting.popleft()
            yield None

    def excerpt(self, shard: int, places: Places, first: int, stop: int) -> Excerpt:
        """Ask for these rows' images and, if the dataset has meta columns, what follows each."""
        rows, start, last = slice(first, stop), places.offset[first], stop - 1
        offsets, sizes = places.image_offset[rows], places.image_length[rows]
        if self.meta_types:
            tails, ends = np.add(offsets, sizes), np.add(places.offset[rows], places.length[rows])
            offsets = np.column_stack([offsets, tails]).ravel().data
            sizes = np.column_stack([sizes, ends - FOOTER_BYTES - tails]).ravel().data
        length = places.offset[last] + places.length[last] - start
        crcs = places.crc_before[first], places.crc32c[last]
        return Excerpt(self.name(shard), start, length, *crcs, offsets, sizes)

    def frames(self, shard: int, places: Places, first: int, stop: int) -> Excerpt:
        """Ask for these rows' whole frames, when no index gives a checksum for the range."""
        start, end = places.offset[first], places.offset[stop - 1] + places.length[stop - 1]
        offsets, sizes = places.offset[first:stop], places.length[first:stop]
        return Excerpt(self.name(shard), start, end - start, 0, 0, offsets, sizes)

    def images_and_meta(self, parts: Parts) -> tuple[list[bytes], list[bytes]]:
        """Return what `excerpt` asked for. The second list is empty without meta columns."""
        contents = parts.contents
        return (contents[::2], contents[1::2]) if self.meta_types else (contents, [])

    def _records(self, block: Block, data: bytes) -> Iterator[Record]:
        """Cut each record out of a checked block only when it is asked for.

        A loop that drops its records then reuses memory that is still in the CPU's cache, and
        never wakes the garbage collector.
        """
        index, first, stop = block
        rows, base = slice(first, stop), index.offset[first]
        starts = np.subtract(index.image_offset[rows], base)
        ends = starts + index.image_length[rows]
        metas: Iterable[dict[str, Any] | None] = repeat(None)
        if self.meta_types:
            footers = np.add(index.offset[rows], index.length[rows]) - base - FOOTER_BYTES
            tails = zip(ends.tolist(), footers.tolist(), strict=True)
            metas = (decode_meta(data[start:end], self.meta_types) for start, end in tails)
        numbers = starts, ends, index.label[rows], index.width[rows], index.height[rows]
        columns = index.keys_of(first, stop), *(column.tolist() for column in numbers), metas
        kind, blank = self._record, object.__new__
        for key, start, end, label, width, height, meta in zip(*columns, strict=False):
            record = blank(kind)  # calling the class would take a third of a thumbnail's time
            record.key = key
            record.image = data[start:end]
            record.label = None if label < 0 else label
            record.width = width
            record.height = height
            record.meta = meta or {}
            yield record

    def bad_block(self, block: Block, data: bytes) -> DamagedDataset:
        """Name the first record at fault in a block that is not intact."""
        index, row, stop = block
        rest = memoryview(data)
        while row < stop - 1 and index.is_intact(row, row + 1, rest[: index.length[row]]):
            row, rest = row + 1, rest[index.length[row] :]
        return self.bad_frame(index, row, len(rest))

    def bad_frame(self, index: Index, row: int, available: int | None) -> DamagedDataset:
        """Name a record of which `available` bytes were read: None if its shard is missing."""
        if available is None:
            fault = "is missing"
        else:
            fault = "is cut short" if available < index.length[row] else "fails its checksum"
        return self._damaged(f"{self.name(index.shard)} {fault} at the record {index.key(row)}")

    def _damaged(self, fault: str) -> DamagedDataset:
        return DamagedDataset(f"{fault}. Run `shardkit repair {shlex.quote(self.store.url)}`.")
