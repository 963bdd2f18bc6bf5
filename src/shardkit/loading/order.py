"""An epoch's records as one sequence of shuffled blocks, whatever the number of ranks.

It is arithmetic on the manifest: any part can be computed alone, and none is stored. A record's
*number* is its place in the split's stored order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from shardkit.format.manifest import Shard
from shardkit.loading.permutations import Numbers, derive, permute

MAX_RECORDS = 3_000_000_000  # the square must fit 63 bits

# Changing any of these changes every order, and needs a new state.FORMAT.
_BLOCKS_PER_WINDOW = 32
_MAX_BLOCK_BYTES = 8 << 20
_MIN_BLOCKS = 256  # so that a small split is mixed too
_INDEX_BYTES = 64  # a record, roughly
_OPEN_INDEX_BYTES = 32 << 20
_BYTES_PER_INDEX_BYTE = 25


class BlockOrder:
    """Any long range of it holds whole blocks from all over the split, and its share of the bytes.

    Shards are sorted into strata by the size of their records, and the strata take turns in
    proportion. So large photos appended to thumbnails overfill neither a window nor a rank.
    """

    def __init__(self, shards: Sequence[Shard], window_bytes: int, key: int) -> None:
        self._count = sum(shard.records for shard in shards)
        members: dict[int, list[tuple[int, Shard]]] = defaultdict(list)
        start = 0
        for shard in shards:
            quarter_octave = ((shard.data.bytes // shard.records) ** 4).bit_length()
            members[quarter_octave].append((start, shard))
            start += shard.records
        block_bytes = min(_MAX_BLOCK_BYTES, window_bytes // _BLOCKS_PER_WINDOW)
        self._strata = [
            _Stratum(members[size], block_bytes, self._count // _MIN_BLOCKS, derive(key, size))
            for size in sorted(members)
        ]

    def numbers(self, positions: Numbers) -> Numbers:
        """Return the records at these positions of the sequence."""
        result, places = np.empty_like(positions), np.arange(len(positions))
        total = self._count
        for stratum in self._strata[:-1]:
            before, excess = np.divmod(positions * stratum.count + stratum.key % total, total)
            its = excess + stratum.count >= total
            result[places[its]] = stratum.numbers(before[its])
            positions, places = (positions - before)[~its], places[~its]
            total -= stratum.count
        result[places] = self._strata[-1].numbers(positions)
        return result


class _Stratum:
    """Shards with records of like size, cut into stretches that are shuffled.

    A stretch is one block, unless a shard's index is too large to load for a single block. Then it
    is several, and a few stretches at a time (the lanes) take turns block by block.
    """

    def __init__(
        self, members: list[tuple[int, Shard]], block_bytes: int, max_block: int, key: int
    ) -> None:
        self.key = key
        sizes = np.array([shard.records for _, shard in members])
        self.count = int(sizes.sum())
        self._ends = sizes.cumsum()
        self._shifts = np.array([start for start, _ in members]) - (self._ends - sizes)
        record_bytes = max(1, sum(shard.data.bytes for _, shard in members) // self.count)
        self._block = max(1, min(block_bytes // record_bytes, max_block))
        self._stretch, self._lanes = self._block, 1
        if self.count * _INDEX_BYTES > _OPEN_INDEX_BYTES:
            per_shard = self.count // len(members)
            index_bytes = per_shard * _INDEX_BYTES
            worthwhile = min(per_shard, index_bytes * _BYTES_PER_INDEX_BYTE // record_bytes)
            self._stretch *= max(1, -(-worthwhile // self._block))
            self._lanes = min(_BLOCKS_PER_WINDOW, max(4, _OPEN_INDEX_BYTES // index_bytes))

    def numbers(self, positions: Numbers) -> Numbers:
        blocks, within = np.divmod(positions, self._block)
        # Positions come in runs, and hashing once a block saves most of the time.
        changes = np.diff(blocks, prepend=-1) != 0
        firsts = self._first_records(blocks[changes])[changes.cumsum() - 1]
        # Each epoch cuts at other places, so that no records stay together.
        stored: Numbers = (firsts + within + derive(self.key, "cut") % self.count) % self.count
        stored += self._shifts[self._ends.searchsorted(stored, "right")]
        return stored

    def _first_records(self, blocks: Numbers) -> Numbers:
        firsts = blocks * self._block
        stretches = self.count // self._stretch
        whole = firsts < stretches * self._stretch  # what is left over stays at the end
        group, turn = np.divmod(blocks[whole], self._lanes * self._stretch // self._block)
        depth, lane = np.divmod(turn, np.minimum(self._lanes, stretches - group * self._lanes))
        chosen = permute(group * self._lanes + lane, stretches, self.key)
        firsts[whole] = chosen * self._stretch + depth * self._block
        return firsts
