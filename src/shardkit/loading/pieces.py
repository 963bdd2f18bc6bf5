"""A rank's epoch written out as tables, for a reader that cannot call Python while it runs.

A *piece* is a run of consecutive records: one read. A window is some pieces, and the order in which
their records are delivered. The tables take two to four bytes a record.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from shardkit.loading.epoch import Epoch, Window
from shardkit.loading.hashing import Numbers
from shardkit.loading.windows import StoredRecords
from shardkit.storage.threads import map_ahead

_PIECES_PER_WINDOW = 12  # fewer than its blocks, so that only joined blocks are cut
_MAX_PIECE_BYTES = 12 << 20


class Pieces(NamedTuple):
    """An item of each array is a piece. They are listed window by window."""

    shard: Numbers
    offset: Numbers
    first: Numbers  # the number of its first record
    records: Numbers


class Tables(NamedTuple):
    pieces: Pieces
    kinds: Numbers  # pieces of one kind can change places, and each window keeps its proportions
    reads: Numbers  # how many records each window reads
    bounds: Numbers  # where each window starts in `order`, and where the last ends
    order: Numbers  # for each place in each batch, which of its window's records fills it
    valid: int  # the places after these are padding


def tabulate(stored: StoredRecords, padded: Epoch, rank: int) -> Tables:
    shards, spans = stored.shards, stored.spans
    piece_bytes = min(_MAX_PIECE_BYTES, padded.state.window_bytes // _PIECES_PER_WINDOW)
    limits = np.array([max(1, piece_bytes * span.records // span.bytes) for span in spans])
    runs, orders, valid = [], [], 0
    for window in _windows(padded, rank):
        numbers, order = np.unique(window.numbers, return_inverse=True)
        shard, row = shards.places(numbers)
        apart = (np.diff(numbers, prepend=-2) != 1) | (row == 0)
        apart |= (row - row[apart][apart.cumsum() - 1]) % limits[shard] == 0
        runs.append([numbers[apart], np.diff(np.flatnonzero(apart), append=len(numbers))])
        orders.append(order.astype(np.min_scalar_type(len(numbers))))
        valid += window.valid
    first, records = np.concatenate(runs, axis=1)
    shard, row = shards.places(first)
    offset = np.empty_like(row)
    with closing(map_ahead(shards.load_index, np.unique(shard).tolist(), threads=4)) as indexes:
        for index in indexes:
            its = shard == index.shard
            offset[its] = np.asarray(index.offset)[row[its]]
    kinds = np.array([span.commit for span in spans])[shard] << 32 | records
    if not window.valid:  # a step of nothing but padding repeats a record that is not this rank's
        kinds[-1] = -1
    bounds = np.cumsum([0, *map(len, orders)])
    reads = np.array([lengths.sum() for _, lengths in runs])
    pieces = Pieces(shard, offset, first, records)
    return Tables(pieces, kinds, reads, bounds, np.concatenate(orders), valid)


def _windows(padded: Epoch, rank: int) -> Iterator[Window]:
    """Join the remainder to the window before it, so that the two can trade records."""
    windows, size = padded.windows(rank), padded.layout.batch_size
    held = next(windows)
    steps = len(held.numbers) // size
    for window in windows:
        steps += len(window.numbers) // size
        if steps == len(padded) and padded.remainder and window.valid:
            held = Window(np.append(held.numbers, window.numbers), held.valid + window.valid)
        else:
            yield held
            held = window
    yield held
