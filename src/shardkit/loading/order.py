"""An epoch's records as one sequence of shuffled blocks, whatever the number of ranks.

A *block* is a few megabytes of consecutive records: one read. A pack shuffles each commit, so a
block is a fair sample of its commit, but of no other. The records are therefore sorted into
*strata*, by commit and by size, each stratum shuffles its own blocks, and the strata take turns in
proportion. Any long range of the sequence then holds its share of every commit, and of the bytes.

It is arithmetic: any part can be computed alone, and none is stored.

A state of format 1 stands for an order that ignores commits, and that draws on a few shards at a
time if their indexes are large. It is kept so that such a state can finish its epoch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from shardkit.loading.hashing import Numbers, derive, permute
from shardkit.loading.records import Span
from shardkit.loading.state import FORMAT

MAX_RECORDS = 3_000_000_000  # the square must fit 63 bits

# Changing any of these changes every order, and needs a new state.FORMAT.
_BLOCKS_PER_WINDOW = 32
_MAX_BLOCK_BYTES = 8 << 20
_MIN_BLOCKS = 256  # so that a small split is mixed too


def block_size(window_bytes: int) -> int:
    """Return how many neighbouring bytes are shuffled as one, and so are read in one request."""
    return min(_MAX_BLOCK_BYTES, window_bytes // _BLOCKS_PER_WINDOW)


class BlockOrder:
    def __init__(
        self, spans: Sequence[Span], window_bytes: int, key: int, format: int = FORMAT
    ) -> None:
        self._format = format
        members: dict[tuple[int, int], list[tuple[int, Span]]] = defaultdict(list)
        count = 0
        for span in spans:
            size_class = ((span.bytes // span.records) ** 4).bit_length()  # 19% wide
            members[size_class, 0 if format == 1 else span.commit].append((count, span))
            count += span.records
        block_bytes = block_size(window_bytes)
        kind = _StratumOfFormat1 if format == 1 else _Stratum
        self._strata = []
        for size_class, commit in sorted(members):
            own_key = derive(key, size_class, commit) if commit else derive(key, size_class)
            its = members[size_class, commit]
            self._strata.append(kind(its, block_bytes, count // _MIN_BLOCKS, own_key))

    def numbers(self, positions: Numbers) -> Numbers:
        """Return the records at these positions of the sequence."""
        return self._interleaved(self._strata, positions)

    def _interleaved(self, strata: list[_Stratum], positions: Numbers) -> Numbers:
        """Divide the strata in two, and let the halves take turns as a line is drawn on pixels."""
        if len(strata) == 1 or not len(positions):
            return strata[0].numbers(positions)
        middle = 1 if self._format == 1 else len(strata) // 2
        first, second = strata[:middle], strata[middle:]
        count, total = (sum(stratum.count for stratum in some) for some in (first, strata))
        before, excess = np.divmod(positions * count + first[0].key % total, total)
        in_first = excess + count >= total
        result = np.empty_like(positions)
        result[in_first] = self._interleaved(first, before[in_first])
        result[~in_first] = self._interleaved(second, (positions - before)[~in_first])
        return result


class _Stratum:
    """Spans of one commit with records of like size, cut into blocks that are shuffled."""

    def __init__(
        self, members: list[tuple[int, Span]], block_bytes: int, max_block: int, key: int
    ) -> None:
        self.key = key
        sizes = np.array([span.records for _, span in members])
        self.count = int(sizes.sum())
        self._ends = sizes.cumsum()
        self._shifts = np.array([start for start, _ in members]) - (self._ends - sizes)
        self._record_bytes = max(1, sum(span.bytes for _, span in members) // self.count)
        self._block = max(1, min(block_bytes // self._record_bytes, max_block))

    def numbers(self, positions: Numbers) -> Numbers:
        blocks, within = np.divmod(positions, self._block)
        # Positions come in runs, and hashing once a block saves most of the time.
        changes = np.diff(blocks, prepend=-1) != 0
        firsts = self._shuffled(blocks[changes])[changes.cumsum() - 1] * self._block
        # Each epoch cuts at other places, so that no records stay together.
        stored: Numbers = (firsts + within + derive(self.key, "cut") % self.count) % self.count
        stored += self._shifts[self._ends.searchsorted(stored, "right")]
        return stored

    def _shuffled(self, blocks: Numbers) -> Numbers:
        count = self.count // self._block
        whole = blocks < count  # a last, short block stays at the end
        blocks[whole] = permute(blocks[whole], count, self.key)
        return blocks


class _StratumOfFormat1(_Stratum):
    """Shuffles stretches of blocks, of which a few at a time (the lanes) take turns."""

    def _shuffled(self, blocks: Numbers) -> Numbers:
        if self.count <= 1 << 19:
            return super()._shuffled(blocks)
        per_shard = self.count // len(self._ends)
        records = min(per_shard, per_shard * 1600 // self._record_bytes)
        stretch = max(1, -(-records // self._block))
        lanes = min(32, max(4, (1 << 19) // per_shard))
        count = self.count // (stretch * self._block)
        whole = blocks < count * stretch
        group, turn = np.divmod(blocks[whole], lanes * stretch)
        depth, lane = np.divmod(turn, np.minimum(lanes, count - group * lanes))
        blocks[whole] = permute(group * lanes + lane, count, self.key) * stretch + depth
        return blocks
