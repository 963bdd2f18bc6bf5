"""Which records each rank gets at each step. Pure arithmetic: nothing here reads a file.

The records not yet consumed form a *pool*, at first the whole block order. Each rank takes one
range of the pool and shuffles it a *window* at a time, so it reads only its own blocks. When the
layout changes, what every rank has left forms the next pool.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.format.manifest import Shard
from shardkit.loading.order import MAX_RECORDS, BlockOrder
from shardkit.loading.permutations import Numbers, derive, permutation
from shardkit.loading.state import Layout, State, unusable

_RECORD_OVERHEAD = 300  # bytes of memory for a record's key and numbers


class Window(NamedTuple):
    """Whole batches of records, in the order of delivery. Those after `valid` are padding."""

    numbers: Numbers
    valid: int


def mean_record_bytes(shards: Sequence[Shard]) -> int:
    return sum(shard.data.bytes for shard in shards) // sum(shard.records for shard in shards)


def window_records(shards: Sequence[Shard], window_bytes: int) -> int:
    """Return how many records of the split's mean size fit a window."""
    return max(1, window_bytes // (mean_record_bytes(shards) + _RECORD_OVERHEAD))


class Epoch:
    """The rest of an epoch, shared out by `layout`. `len` is every rank's number of steps."""

    def __init__(self, shards: Sequence[Shard], state: State, layout: Layout, *, pad: bool) -> None:
        count = sum(shard.records for shard in shards)
        if count > MAX_RECORDS:
            raise UsageError(
                f"This split has {count:,} records, and a loader takes up to {MAX_RECORDS:,}. "
                "Pack it as several splits."
            )
        key = derive(state.seed, state.epoch)
        self._order = BlockOrder(shards, state.window_bytes, key) if state.shuffle else None
        window = window_records(shards, state.window_bytes)
        earlier, done = state.split_at(layout)
        self._deals: list[_Deal] = []
        for turn, (used, steps) in enumerate((*earlier, (layout, done))):
            shuffle = derive(key, "deal", turn) if state.shuffle else None
            self._deals.append(deal := _Deal(count, used, steps, window, shuffle))
            count = deal.left
        self._steps = deal.steps + (pad and deal.tail > 0)

    def __len__(self) -> int:
        return max(0, self._steps - self._deals[-1].done)

    def windows(self, rank: int, worker: int = 0) -> Iterator[Window]:
        """Yield a rank's records. Of its batches from here on, worker `w` makes every one whose
        count leaves the remainder `w`, since a DataLoader always asks worker 0 first."""
        deal = self._deals[-1]
        lane = (worker + deal.done) % deal.layout.workers
        for start, order, consumed in deal.windows(lane):
            first = rank * deal.share + start
            numbers = self._numbers(np.arange(first, first + len(order)))[order[consumed:]]
            yield Window(numbers, len(numbers))
        if deal.done <= deal.steps < self._steps and deal.steps % deal.layout.workers == lane:
            tail = deal.tail_of(rank)
            padding = np.full(deal.layout.batch_size - len(tail), tail[0] if len(tail) else 0)
            yield Window(self._numbers(np.concatenate([tail, padding])), len(tail))

    def _numbers(self, positions: Numbers) -> Numbers:
        for deal in reversed(self._deals[:-1]):
            positions = deal.unconsumed(positions)
        return self._order.numbers(positions) if self._order else positions


class _Deal:
    """A pool shared out by one layout, of which `done` steps are consumed.

    The pool is each rank's share, then a tail of less than one global batch. A share is a lane for
    each worker. All ranks shuffle their windows alike, so one calculation tells what all have left.
    """

    def __init__(self, count: int, layout: Layout, done: int, window: int, key: int | None) -> None:
        self.layout, self.done, self._key = layout, done, key
        global_batch = layout.world_size * layout.batch_size
        self.steps, self.tail = divmod(count, global_batch)
        if done > self.steps + (self.tail > 0):
            raise unusable("it counts more steps than the epoch has")
        self.share = self.steps * layout.batch_size
        self.left = max(0, count - done * global_batch)
        self._window_steps = max(1, window // layout.batch_size)

    def windows(self, lane: int) -> Iterator[tuple[int, Numbers, int]]:
        """Yield each open window's start in the share, its order and the records consumed."""
        size, workers = self.layout.batch_size, self.layout.workers
        before = lane * (self.steps // workers) + min(lane, self.steps % workers)
        steps, done = self._turns(lane, self.steps), self._turns(lane, self.done)
        count = -(-steps // self._window_steps)  # of like size: a runt would be poorly mixed
        for number in range(done * count // max(1, steps), count):
            first, stop = number * steps // count, (number + 1) * steps // count
            if stop > done:
                order = self._shuffled((stop - first) * size, lane, number)
                yield (before + first) * size, order, max(0, done - first) * size

    def tail_of(self, rank: int) -> Numbers:
        ranks = self.layout.world_size
        first, stop = rank * self.tail // ranks, (rank + 1) * self.tail // ranks
        return ranks * self.share + first + self._shuffled(stop - first, "tail")

    def unconsumed(self, positions: Numbers) -> Numbers:
        """Translate positions in the next pool to positions in this one."""
        consumed = self.done * self.layout.batch_size
        result = positions + self.layout.world_size * consumed  # right for the tail
        in_share = positions < self.left - self.tail
        if in_share.any():
            rank, place = np.divmod(positions[in_share], self.share - consumed)
            starts, shifts = self._gaps
            shift = shifts[starts.searchsorted(place, "right") - 1]
            result[in_share] = rank * self.share + place + shift
        return result

    @cached_property
    def _gaps(self) -> tuple[Numbers, Numbers]:
        """Return where each run of a share's unconsumed records starts, counting only those, and
        how many consumed records lie before it."""
        starts, shifts, left = [], [], 0
        for lane in range(min(self.layout.workers, self.steps)):
            if current := next(self.windows(lane), None):
                start, order, consumed = current
                # Later windows are untouched, so they extend the run at this one's end.
                offsets = start + np.append(np.sort(order[consumed:]), len(order))
                places = left + np.arange(len(offsets))
                starts.append(places)
                shifts.append(offsets - places)
                steps = self._turns(lane, self.steps) - self._turns(lane, self.done)
                left += steps * self.layout.batch_size
        return np.concatenate(starts), np.concatenate(shifts)

    def _turns(self, lane: int, steps: int) -> int:
        return len(range(lane, steps, self.layout.workers))

    def _shuffled(self, count: int, *salt: int | str) -> Numbers:
        if self._key is None:
            return np.arange(count)
        return permutation(count, derive(self._key, *salt))
