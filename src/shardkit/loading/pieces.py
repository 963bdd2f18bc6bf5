"""A rank's share of an epoch as byte ranges, for a reader that does its own shuffling."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from shardkit.errors import NotFound
from shardkit.format.frames import FOOTER_BYTES, HEADER_BYTES, masked
from shardkit.loading.epoch import Window
from shardkit.loading.hashing import Numbers
from shardkit.reading.shards import Shards
from shardkit.storage.threads import map_ahead


class Pieces(NamedTuple):
    """Runs of consecutive records, an item of each array a run."""

    shard: Numbers
    row: Numbers
    records: Numbers
    offset: Numbers
    length: Numbers


def find_pieces(shards: Shards, windows: Iterable[Window], max_bytes: int) -> Pieces:
    """Cut the windows' valid records into runs of up to about `max_bytes`, in stored order."""
    limits = np.array([max(1, max_bytes * e.records // e.data.bytes) for e in shards.entries])
    runs = [np.empty((3, 0), np.int64)]
    for numbers, valid in windows:
        shard, row = shards.places(np.sort(numbers[:valid]))
        apart = (np.diff(shard, prepend=-1) != 0) | (np.diff(row, prepend=0) != 1)
        apart |= (row - row[apart][apart.cumsum() - 1]) % limits[shard] == 0
        firsts = np.flatnonzero(apart)
        runs.append(np.stack([shard[firsts], row[firsts], np.diff(firsts, append=valid)]))
    table = np.concatenate(runs, axis=1)
    shard, row, records = table[:, np.lexsort((table[1], table[0]))]
    offset, length = np.empty_like(row), np.empty_like(row)
    with closing(map_ahead(shards.load_index, np.unique(shard).tolist(), threads=8)) as indexes:
        for index in indexes:
            its = slice(*shard.searchsorted([index.shard, index.shard + 1]))
            bounds = np.append(index.offset, shards.entries[index.shard].data.bytes)
            offset[its] = bounds[row[its]]
            length[its] = bounds[row[its] + records[its]] - offset[its]
    return Pieces(shard, row, records, offset, length)


def read_examples(shards: Shards, pieces: Pieces) -> Generator[list[bytes]]:
    """Yield each piece's serialised Examples, checked against the checksums in their frames."""
    ranges = (
        (shards.name(shard), int(offset), int(length))
        for shard, offset, length in zip(pieces.shard, pieces.offset, pieces.length, strict=True)
    )
    with closing(shards.store.read_ranges(ranges)) as reads:
        for shard, row, records in zip(pieces.shard, pieces.row, pieces.records, strict=True):
            try:
                data = next(reads)
            except NotFound as error:
                raise shards.bad_frame(shards.load_index(shard), row, None) from error
            examples: list[bytes] = []
            start = 0
            for _ in range(records):
                end = start + HEADER_BYTES + int.from_bytes(data[start : start + 8], "little")
                example = data[start + HEADER_BYTES : end]
                if masked(crc32c(example)) != data[end : end + FOOTER_BYTES]:
                    index = shards.load_index(shard)
                    raise shards.bad_frame(index, row + len(examples), len(data) - start)
                examples.append(example)
                start = end + FOOTER_BYTES
            yield examples
