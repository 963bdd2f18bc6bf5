"""One rank's batches from a given state: plan, read, decode. It keeps no position of its own."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from threading import Event
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardkit.errors import DamagedDataset
from shardkit.loading.batch import Batch, Encoded
from shardkit.loading.decoding import Decoder, Effort
from shardkit.loading.epoch import Epoch, Window
from shardkit.loading.options import LoaderOptions, Options, log
from shardkit.loading.ranks import Place, find_place
from shardkit.loading.records import Reading, Records, fork, mean_record_bytes
from shardkit.loading.state import Layout, State
from shardkit.loading.stats import Stats, Wait
from shardkit.loading.weighted_epoch import WeightedEpoch
from shardkit.storage import Traffic, release_freed_memory
from shardkit.storage.threads import run_ahead

T = TypeVar("T")

_MAX_AHEAD_BYTES = 64 << 20
_MIN_SKIPPED = 100  # a loop may skip this many damaged records, or 1% of its records


class Planner:
    """Settles which rank this is, and shares an epoch out."""

    def __init__(self, records: Records, options: Options) -> None:
        self.records, self.options = records, options
        self._said: set[str] = set()
        if options.rank is not None or options.world_size is not None:
            self.epoch(options.start_of(0), self.place())  # refuses what is wrong, at once

    def place(self) -> Place:
        return find_place(self.options.rank, self.options.world_size)

    def epoch(self, state: State, place: Place, workers: int = 1) -> Epoch:
        options = self.options
        layout = Layout(place.world_size, options.batch_size, workers)
        spans, weights, virtual = self.records.spans, self.records.weights, options.virtual_ranks
        if weights:
            return WeightedEpoch(
                spans, weights, state, layout, pad=options.pad, virtual_ranks=virtual
            )
        return Epoch(spans, state, layout, pad=options.pad, virtual_ranks=virtual)

    def restore(self, saved: Mapping[str, Any]) -> State:
        state = State.decode(saved, self.records.identity)
        Epoch(self.records.spans, state, Layout(1, 1), pad=False)  # refuses an impossible history
        log.info("Resuming epoch %d.", state.epoch)
        return state

    def announce(self, place: Place) -> None:
        """Say, as a loop starts, which rank reads and what looks wrong."""
        log.info("Reading as rank %d of %d, from %s.", *place[:3])
        if place.doubt:
            self.warn(
                f"{place.doubt}, but no distributed job was found, so this process reads all the "
                "records. If the tasks train one model, join them before the loop or pass rank and "
                "world_size. If not, pass world_size=1."
            )
        count, size = sum(span.records for span in self.records.spans), self.options.batch_size
        if not self.options.pad and count < place.world_size * size:
            self.warn(
                f"{self.records.identity.split} has {count} records, fewer than one global batch "
                f"of {place.world_size} x {size}, so it gives no batches. Lower batch_size or "
                'pass remainder="pad".'
            )

    def warn_of_repeat(self, epoch: int) -> None:
        if self.options.shuffle or self.options.crop == "random" or self.options.flip:
            self.warn(
                f"This loop repeats epoch {epoch}, in the same order and with the same crops. Call "
                "set_epoch before each loop, or use dataloader(), which moves on by itself."
            )

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)


class Feed(Planner):
    """Reads and decodes what a Planner shares out, and measures how long that keeps the trainer."""

    options: LoaderOptions

    def __init__(self, records: Records, options: LoaderOptions, *, stacked: bool = True) -> None:
        self.decoder = Decoder(options, records, stacked=stacked)
        super().__init__(records, options)
        self._meter = _Meter()

    @property
    def stats(self) -> Stats:
        return self._meter.snapshot()

    def batches(
        self, epoch: Epoch, windows: Iterable[Window], workers: int = 0
    ) -> Generator[Batch]:
        """`workers` counts the DataLoader's processes, if this is one of them."""
        with closing(self.encoded(epoch, windows, decoded_here=True)) as encoded:
            yield from self.delivered(epoch, self.decoder.batches(encoded, workers))

    def encoded(
        self, epoch: Epoch, windows: Iterable[Window], *, decoded_here: bool = False
    ) -> Generator[Encoded]:
        """Yield each window's batches, while a thread reads the next. Closing ends the thread.

        Images that only this process's decoder will see need not be `bytes`.
        """
        stopped = Event()
        borrow = decoded_here and bool(self.decoder.crop) and not self.decoder.takes_record
        with closing(run_ahead(self._read(epoch, windows, stopped, borrow))) as loaded:
            try:
                for batches in self._meter.as_storage(loaded):
                    batches.reverse()
                    while batches:  # each batch's memory is free once the trainer drops it
                        yield batches.pop()
            finally:
                stopped.set()

    def delivered(self, epoch: Epoch, made: Generator[tuple[T, Effort]]) -> Generator[T]:
        """Pass batches to the trainer, noting its wait for each, and the damage in it."""
        allowed = max(_MIN_SKIPPED, len(epoch) * epoch.layout.batch_size // 100)
        skipped, asked = 0, perf_counter()
        with closing(made):
            for batch, effort in made:
                self._meter.step(perf_counter() - asked, effort)
                effort.log_damage()
                if (skipped := skipped + len(effort.damage)) > allowed:
                    raise DamagedDataset(
                        f"More than {allowed:,} records of this epoch are damaged, which is all "
                        f'that on_damage="skip" allows. The last: {effort.damage[-1]}'
                    )
                yield batch
                asked = perf_counter()

    def _read(
        self, epoch: Epoch, windows: Iterable[Window], stopped: Event, borrow: bool
    ) -> Generator[list[Encoded]]:
        # This thread may get another arena than the last loop's, whose windows would then stay.
        release_freed_memory()
        state, (world_size, size, workers) = epoch.state, epoch.layout
        least_window = size * mean_record_bytes(self.records.spans)
        reading = Reading(
            ahead=min(_MAX_AHEAD_BYTES, max(state.window_bytes, least_window)),
            readers=world_size * workers,
            skip_damage=self.decoder.skips_damage,
            traffic=self._meter.traffic,
            stopped=stopped,
            borrow=borrow,
        )
        spare = None
        asked, expected = fork(map(_sorted, windows), 2)
        with closing(self.records.read((one.distinct for one in asked), reading)) as reads:
            for window, _, order in expected:
                if (rows := next(reads, None)) is None:
                    return
                if reading.skip_damage:
                    sound = (row for row in range(len(rows)) if row not in rows.damage)
                    spare = rows.take(np.fromiter(islice(sound, 1), np.int64)) or spare
                yield [
                    Encoded(
                        rows.take(order[at : at + size]),
                        min(size, window.valid - at),
                        window.draws[at : at + size],
                        state.seed,
                        state.epoch,
                        spare,
                    )
                    for at in range(0, len(order), size)
                ]
                del rows


class _Sorted(NamedTuple):
    window: Window
    distinct: Any  # its records in stored order, as they are read
    order: Any  # for each place in the window, which of these fills it


def _sorted(window: Window) -> _Sorted:
    return _Sorted(window, *np.unique(window.numbers, return_inverse=True))


class _Meter:
    def __init__(self) -> None:
        self.traffic = Traffic()
        self._stats = Stats()
        self._storage = 0.0  # seconds since the last step

    def __reduce__(self) -> tuple[Any, ...]:
        return _Meter, ()

    def as_storage(self, items: Iterator[T]) -> Iterator[T]:
        """Count the time that each item takes to come as a wait for storage."""
        asked = perf_counter()
        for item in items:
            self._storage += perf_counter() - asked
            yield item
            asked = perf_counter()

    def step(self, seconds: float, effort: Effort) -> None:
        wait = Wait.of(seconds, self._storage, effort.decoding, effort.transform)
        stats, self._storage = self._stats, 0.0
        steps, skipped = stats.steps + 1, stats.skipped + len(effort.damage)
        if wait.seconds > stats.slowest.seconds:
            stats = replace(stats, slowest=wait, slowest_step=steps)
        self._stats = replace(
            stats, steps=steps, waited=stats.waited + wait, last=wait, skipped=skipped
        )

    def snapshot(self) -> Stats:
        names = "bytes", "requests", "retries", "second_requests"
        return replace(self._stats, **{name: getattr(self.traffic, name) for name in names})
