"""An epoch in which records are drawn by weight. Like `epoch`, it is pure arithmetic.

The epoch is a row of *slots* in the order of time: step 0 takes the first global batch of them,
step 1 the next. The groups of `weights` take turns in the slots, in proportion to their draws, and
each goes round its own block order, a *pass* at a time. None of that depends on the layout, so the
proportions hold in every stretch and over all ranks, and a run resumes at the next slot.

Taken literally, that would scatter each block over all ranks. So the slots are cut into *rounds*
of one window for each reader. Within a round, the draws of one pass of one group are swapped about:
each reader gets consecutive records, and shuffles them. A round that has begun keeps its swaps
when the layout changes, so nothing is lost or repeated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardkit.loading.epoch import Epoch, Window
from shardkit.loading.hashing import Numbers, derive, scramble
from shardkit.loading.order import BlockOrder
from shardkit.loading.records import Group, Span, Weights, spans_of
from shardkit.loading.state import Layout, State


class _DrawnWindow(Window):
    """Its draws are its slots, so that two draws of one record are cropped differently."""

    slots: Numbers

    @property
    def draws(self) -> Numbers:
        return self.slots


class _Rounds(NamedTuple):
    """The slots from `start` to `stop`, dealt by a layout whose step 0 began at `origin`."""

    layout: Layout
    origin: int
    steps: int  # in a round
    start: int
    stop: int

    def turn(self, steps: Numbers) -> Numbers:
        """Return where in each step rank 0 comes. Were it fixed, two sources that alternate could
        each fall to their own ranks."""
        return (scramble(steps, 0) % np.uint64(self.layout.world_size)).astype(np.int64)

    def slots(self, steps: Numbers, ranks: Numbers) -> Numbers:
        world_size, size, _ = self.layout
        batches = steps[:, None] * world_size + (self.turn(steps)[:, None] + ranks) % world_size
        return (self.origin + batches[..., None] * size + np.arange(size)).ravel()

    def readers(self, slots: Numbers) -> Numbers:
        """Return a number for the round, the worker and the rank that each slot was dealt to."""
        world_size, size, workers = self.layout
        steps, place = np.divmod((slots - self.origin) // size, world_size)
        lanes = steps // self.steps * workers + steps % workers
        readers: Numbers = lanes * world_size + (place - self.turn(steps)) % world_size
        return readers

    def part_of(self, reader: int) -> tuple[Numbers, Numbers]:
        """Return a reader's slots, and as rising (start, stop) rows those of the readers before."""
        world_size, size, workers = self.layout
        lanes, rank = divmod(reader, world_size)
        number, lane = divmod(lanes, workers)
        steps = np.arange(number * self.steps, (number + 1) * self.steps)
        own = self.slots(steps[steps % workers == lane], np.array([rank]))
        before = np.select([steps % workers < lane, steps % workers == lane], [world_size, rank])
        turn = self.turn(steps)
        wrapped, end = np.maximum(turn + before - world_size, 0), turn + before
        places = np.column_stack([0 * turn, wrapped, turn, end - wrapped])
        earlier = self.origin + (steps[:, None] * world_size + places) * size
        own = own[(self.start <= own) & (own < self.stop)]
        return own, earlier.clip(self.start, self.stop).reshape(-1, 2)

    def bounds_of(self, reader: int) -> Numbers:
        """Return the first slot of a reader's round, and the first of the next."""
        number = reader // (self.layout.world_size * self.layout.workers)
        steps = np.array([number, number + 1]) * self.steps
        bounds: Numbers = self.origin + steps * self.layout.global_batch
        return bounds.clip(self.start, self.stop)


class _Stream:
    """A group's draws: pass after pass over its records."""

    def __init__(self, group: Group, spans: Sequence[Span], state: State, number: int) -> None:
        self._members, self.draws = group
        self.size = len(self._members)
        # A group with fewer draws than records takes several epochs over one pass.
        cycle, turn = divmod(state.epoch, -(-self.size // self.draws))
        self._first = turn * self.draws
        key, own = derive(state.seed, cycle, "group", number), spans_of(spans, self._members)
        self._order = BlockOrder(own, state.window_bytes, key) if state.shuffle else None

    def numbers(self, draws: Numbers) -> Numbers:
        places = (draws + self._first) % self.size
        if self._order:
            places = self._order.numbers(places)
        members = self._members
        return places + members.start if isinstance(members, range) else members[places]


class WeightedEpoch(Epoch):
    """It has the steps and the states of an epoch without weights, and other records in them."""

    def __init__(
        self,
        spans: Sequence[Span],
        weights: Weights,
        state: State,
        layout: Layout,
        *,
        pad: bool,
        virtual_ranks: int | None = None,
    ) -> None:
        super().__init__(spans, state, layout, pad=pad, virtual_ranks=virtual_ranks)
        self._weights = weights
        self._key = derive(state.seed, state.epoch, "weights")
        self._rounds: list[_Rounds] = []
        count, origin, start = sum(span.records for span in spans), 0, 0
        for deal in self._deals:
            size = deal.layout.global_batch
            steps = _round_steps(deal.layout, deal.steps + (deal.tail > 0), self._window)
            begun = origin - (-deal.done // steps) * steps * size
            stop = count if deal is self._deals[-1] else min(count, max(start, begun))
            self._rounds.append(_Rounds(deal.layout, origin, steps, start, stop))
            origin, start = origin + deal.done * size, stop
        self._next_slot = origin

    def windows(self, rank: int, worker: int = 0, *, in_order: bool = False) -> Iterator[Window]:
        rounds, done = self._rounds[-1], self._deals[-1].done
        world_size, size, workers = self.layout
        ranks = np.arange(rounds.layout.world_size).reshape(world_size, -1)[rank]
        dealt = lru_cache(2 * len(ranks))(self._dealt)
        for steps in self._steps_by_window():
            if len(own := steps[steps % workers == worker]):
                its = done + own[:, None] * self._stride + np.arange(self._stride)
                slots = rounds.slots(its.ravel(), ranks)
                yield self._window_at(slots, len(slots), dealt)
        if self._steps > self._whole_steps and self._whole_steps % workers == worker:
            first, stop = self._part_of_remainder(rank, in_order)
            start = self._next_slot + self._whole_steps * self.layout.global_batch
            slots = np.full(size, start + min(first, self.remainder - 1))
            slots[: stop - first] = start + np.arange(first, stop)
            yield self._window_at(slots, stop - first, dealt)

    def _steps_by_window(self) -> Iterator[Numbers]:
        """Cut the whole steps where rounds end, and wherever else the memory requires."""
        length, done = self._rounds[-1].steps, self._deals[-1].done
        ends = np.arange(length - done % length, self._whole_steps * self._stride, length)
        at_once = max(1, self._window // self.layout.batch_size) * self.layout.workers
        for first, stop in pairwise([0, *(ends // self._stride).tolist(), self._whole_steps]):
            for start in range(first, stop, at_once):
                yield np.arange(start, min(start + at_once, stop))

    def _window_at(
        self, slots: Numbers, valid: int, dealt: Callable[[_Rounds, int], tuple[Numbers, Numbers]]
    ) -> Window:
        numbers = np.empty_like(slots)
        for rounds in self._rounds:
            inside = np.flatnonzero((rounds.start <= slots) & (slots < rounds.stop))
            readers = rounds.readers(slots[inside])
            order = readers.argsort()
            distinct, firsts = np.unique(readers[order], return_index=True)
            for reader, places in zip(distinct, np.split(inside[order], firsts)[1:], strict=True):
                its_slots, its_numbers = dealt(rounds, int(reader))
                numbers[places] = its_numbers[its_slots.searchsorted(slots[places])]
        window = _DrawnWindow(numbers, valid)
        window.slots = slots
        return window

    def _dealt(self, rounds: _Rounds, reader: int) -> tuple[Numbers, Numbers]:
        """Return one reader's slots in one round, and the records in them."""
        slots, earlier = rounds.part_of(reader)
        marks = np.append(rounds.bounds_of(reader), earlier[earlier[:, 0] < earlier[:, 1]])
        noise = scramble(slots, self._key) if self.state.shuffle else slots
        numbers = np.empty_like(slots)
        for stream, places, draws, its in self._turns(
            self._streams, np.arange(len(slots)), slots, marks
        ):
            # The draws that may be swapped with each: those of the same pass and round.
            pass_start = draws - draws % stream.size
            low, high = np.maximum(pass_start, its[0]), np.minimum(pass_start + stream.size, its[1])
            taken = _count_below(its[2:], high) - _count_below(its[2:], low)
            swapped = low + taken + np.arange(len(draws)) - low.searchsorted(low)
            numbers[places[np.lexsort((noise[places], low))]] = stream.numbers(swapped)
        return slots, numbers

    def _turns(
        self, streams: list[_Stream], places: Numbers, slots: Numbers, marks: Numbers
    ) -> Iterator[tuple[_Stream, Numbers, Numbers, Numbers]]:
        """Yield each stream with the `places` of its slots, which of its draws those are, and how
        many draws it has made before each of the slots `marks`.

        The two halves of the streams take turns as a line is drawn on pixels.
        """
        if len(streams) == 1:
            yield streams[0], places, slots, marks
            return
        first, second = streams[: len(streams) // 2], streams[len(streams) // 2 :]
        count, total = (sum(stream.draws for stream in some) for some in (first, streams))
        before, excess = np.divmod(slots * count + self._key % total, total)
        marked = (marks * count + self._key % total) // total
        if (its := excess + count >= total).any():
            yield from self._turns(first, places[its], before[its], marked)
        if not its.all():
            yield from self._turns(second, places[~its], (slots - before)[~its], marks - marked)

    @cached_property
    def _streams(self) -> list[_Stream]:
        groups = self._weights.groups(self.state.seed, self.state.epoch)
        return [_Stream(group, self._spans, self.state, n) for n, group in enumerate(groups)]


def _round_steps(layout: Layout, steps: int, window: int) -> int:
    """Return the steps of a round, such that the last round is no runt."""
    rounds = max(1, -(-steps // (max(1, window // layout.batch_size) * layout.workers)))
    each = max(1, -(-steps // (rounds * layout.workers)))
    if layout.batch_size == 1 and rounds > 1:
        # At round numbers, the usual batches of virtual ranks end too.
        each &= -(1 << max(0, each.bit_length() - 4))
    return each * layout.workers


def _count_below(ranges: Numbers, limits: Numbers) -> Numbers:
    """Count the numbers below each limit in rising ranges, given as start, stop, start, ..."""
    starts, stops = np.append(0, ranges[::2]), np.append(0, ranges[1::2])
    last = starts.searchsorted(limits, "right") - 1
    counts: Numbers = (stops - starts).cumsum()[last] - np.maximum(stops[last] - limits, 0)
    return counts
