"""Which records each rank gets at each step. Pure arithmetic: nothing here reads a file.

The records not yet consumed form a *pool*, at first the whole block order. Each rank takes one
range of the pool, its *share*, and shuffles it a *window* at a time, so it reads only its own
blocks. When a run resumes with another layout, what every rank has left forms the next pool.

With virtual ranks, the pool is shared out among those, one record a step. A real rank stands for
several, and its batch is the next few records of each. So the order depends on neither the world
size nor the batch size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.loading.hashing import Numbers, derive, permutation
from shardkit.loading.order import MAX_RECORDS, BlockOrder
from shardkit.loading.records import Span, mean_record_bytes
from shardkit.loading.state import Layout, State, unusable

_RECORD_OVERHEAD = 300  # bytes of memory for a record's key and numbers


class Window(NamedTuple):
    """Whole batches of records, in the order of delivery. Those after `valid` are padding."""

    numbers: Numbers
    valid: int

    @property
    def draws(self) -> Numbers:
        """A number for each record, from which its crop and its transform draw."""
        return self.numbers


def window_records(spans: Sequence[Span], window_bytes: int) -> int:
    """Return how many records of the mean size fit a window."""
    return max(1, window_bytes // (mean_record_bytes(spans) + _RECORD_OVERHEAD))


class Epoch:
    """The rest of an epoch, shared out by `layout`. `len` is every rank's number of steps."""

    def __init__(
        self,
        spans: Sequence[Span],
        state: State,
        layout: Layout,
        *,
        pad: bool,
        virtual_ranks: int | None = None,
    ) -> None:
        count = sum(span.records for span in spans)
        if count > MAX_RECORDS:
            raise UsageError(
                f"This split has {count:,} records, and a loader takes up to {MAX_RECORDS:,}. "
                "Pack it as several splits."
            )
        self.state, self.layout = state, layout
        self._virtual = virtual_ranks is not None
        dealt = layout if virtual_ranks is None else _virtual_layout(layout, virtual_ranks)
        self._stride = layout.global_batch // dealt.global_batch  # the deal's steps in one of ours
        self._window = window_records(spans, state.window_bytes)
        key = derive(state.seed, state.epoch)
        shuffle = state.shuffle and count
        self._spans, self._order_key = spans, key if shuffle else None
        earlier, done = state.split_at(dealt)
        self._deals: list[_Deal] = []
        for turn, (used, steps) in enumerate((*earlier, (dealt, done))):
            deal_key = derive(key, "deal", turn) if shuffle else None
            deal = _Deal(count, used, steps, self._window, deal_key, state.format)
            self._deals.append(deal)
            count = deal.left
        self._whole_steps, self.remainder = divmod(count, layout.global_batch)
        self._steps = self._whole_steps + (pad and self.remainder > 0)

    def __len__(self) -> int:
        return self._steps

    @cached_property
    def _order(self) -> BlockOrder | None:
        """Made when first needed, since an epoch is often only checked or asked for its length."""
        if self._order_key is None:
            return None
        return BlockOrder(self._spans, self.state.window_bytes, self._order_key, self.state.format)

    def after(self, steps: int) -> State:
        """Return the state once every rank has made `steps` of these steps."""
        deal = self._deals[-1]
        possible = deal.steps + (deal.tail > 0) - deal.done
        return self.state.after(deal.layout, min(steps * self._stride, possible))

    def windows(self, rank: int, worker: int = 0, *, in_order: bool = False) -> Iterator[Window]:
        """Yield a rank's records. Of its batches from here on, worker `w` makes every one whose
        count leaves the remainder `w`, since a DataLoader always asks worker 0 first.

        The records of a padded step are spread evenly, or `in_order` fill the first ranks.
        """
        whole = self._virtual_windows if self._virtual else self._own_windows
        for numbers in whole(rank, worker):
            yield Window(numbers, len(numbers))
        if self._steps > self._whole_steps and self._whole_steps % self.layout.workers == worker:
            yield self._padded_step(rank, in_order)

    def _own_windows(self, rank: int, worker: int) -> Iterator[Numbers]:
        deal = self._deals[-1]
        for start, order, consumed in deal.windows((worker + deal.done) % deal.layout.workers):
            first = rank * deal.share + start
            yield self._numbers(np.arange(first, first + len(order)))[order[consumed:]]

    def _virtual_windows(self, rank: int, worker: int) -> Iterator[Numbers]:
        """The windows of several virtual ranks would exceed the budget, so yield slices of them."""
        deal, (world_size, batch_size, workers) = self._deals[-1], self.layout
        shares = np.arange(deal.layout.world_size).reshape(world_size, -1)[rank] * deal.share
        at_once = max(1, self._window // batch_size) * workers
        waiting, step = np.empty(0, np.int64), 0
        for start, order, consumed in deal.windows(0):
            waiting = np.append(waiting, start + order[consumed:])
            while count := min(at_once, len(waiting) // self._stride):
                steps, waiting = np.split(waiting, [count * self._stride])
                own = steps.reshape(count, 1, self._stride)[(worker - step) % workers :: workers]
                step += count
                if own.size:
                    yield self._numbers((own + shares[:, None]).ravel())

    def _part_of_remainder(self, rank: int, in_order: bool) -> Iterator[int]:
        """Yield where a rank's part of the padded step starts, and where it stops."""
        world_size, batch_size, _ = self.layout
        for r in (rank, rank + 1):
            yield (
                min(r * batch_size, self.remainder)
                if in_order
                else r * self.remainder // world_size
            )

    def _padded_step(self, rank: int, in_order: bool) -> Window:
        deal, (world_size, batch_size, _) = self._deals[-1], self.layout
        first, stop = self._part_of_remainder(rank, in_order)
        if self._virtual:
            own = deal.after(self._whole_steps * self._stride).unconsumed(np.arange(first, stop))
        else:
            own = world_size * deal.share + first + deal.shuffled(stop - first, "tail")
        padding = np.full(batch_size - len(own), own[0] if len(own) else 0)
        return Window(self._numbers(np.concatenate([own, padding])), len(own))

    def _numbers(self, positions: Numbers) -> Numbers:
        """Return the records at these positions of the last pool."""
        for deal in reversed(self._deals[:-1]):
            positions = deal.unconsumed(positions)
        return self._order.numbers(positions) if self._order else positions


def _virtual_layout(layout: Layout, virtual_ranks: int) -> Layout:
    if virtual_ranks % layout.world_size:
        raise UsageError(
            f"virtual_ranks is {virtual_ranks}, which the world size of {layout.world_size} does "
            "not divide. Run on a number of ranks that does."
        )
    if layout.global_batch % virtual_ranks:
        raise UsageError(
            f"Each rank stands for {virtual_ranks // layout.world_size} of the {virtual_ranks} "
            f"virtual_ranks, so batch_size must be a multiple of that, not {layout.batch_size}."
        )
    return Layout(virtual_ranks, 1)


class _Deal:
    """A pool shared out by one layout, of which `done` steps are consumed.

    The pool is each rank's share, then a tail of less than one global batch. A share is a lane for
    each worker. All ranks shuffle their windows alike, so one calculation tells what all have left.
    """

    def __init__(
        self, count: int, layout: Layout, done: int, window: int, key: int | None, format: int
    ) -> None:
        self.layout, self._count, self._key = layout, count, key
        self.steps, self.tail = divmod(count, layout.global_batch)
        if done > self.steps + (self.tail > 0):
            raise unusable("it counts more steps than the epoch has")
        self.done = done
        self.share = self.steps * layout.batch_size
        self._window_steps, self._round = max(1, window // layout.batch_size), 1
        if layout.batch_size == 1 and format > 1:
            # Windows end at round numbers, where the usual batches of virtual ranks end too.
            self._round = 1 << max(0, window.bit_length() - 3)
            self._window_steps -= self._round - 1

    @property
    def left(self) -> int:
        return max(0, self._count - self.done * self.layout.global_batch)

    def after(self, steps: int) -> _Deal:
        later = copy(self)
        later.done += steps
        return later

    def windows(self, lane: int) -> Iterator[tuple[int, Numbers, int]]:
        """Yield each open window's start in the share, its order and the records consumed."""
        size, workers = self.layout.batch_size, self.layout.workers
        before = lane * (self.steps // workers) + min(lane, self.steps % workers)
        steps, done = self._turns(lane, self.steps), self._turns(lane, self.done)
        count = -(-steps // self._window_steps)  # of like size: a runt would be poorly mixed

        def boundary(number: int) -> int:
            return steps if number == count else number * steps // count & -self._round

        for number in range(done * count // max(1, steps), count):
            first, stop = boundary(number), boundary(number + 1)
            if stop > done:
                order = self.shuffled((stop - first) * size, lane, number)
                yield (before + first) * size, order, max(0, done - first) * size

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

    def shuffled(self, count: int, *salt: int | str) -> Numbers:
        if self._key is None:
            return np.arange(count)
        return permutation(count, derive(self._key, *salt))
