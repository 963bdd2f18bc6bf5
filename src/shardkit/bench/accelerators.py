"""How long accelerators would idle, worked out from the measured rates and waits.

Accelerators that train one model take each step together, so all wait for whichever got its batch
last. The more there are, the more often one of them meets a rare long wait. `_idle_share` replays
that: each accelerator gets a feeder of its own, whose waits are the measured ones, begun at a
random place. It assumes that storage serves every feeder as well as it served this one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from shardkit.bench.cases import BATCH_SIZE, SIDES, Side
from shardkit.bench.results import Advice, Comparison, Stragglers, of_work

COUNTS = (8, 256, 1024)
FEWEST_WAITS = 8
PREFETCHED_BATCHES = 8  # or two for each worker, if that is more

_STEPS = 600
_WARM_UP_STEPS = 100


def advise(comparisons: Sequence[Comparison], consume: float | None) -> Iterator[Advice]:
    """Yield how each side's fastest pipeline would feed one accelerator."""
    reading = of_work(comparisons, "bytes")
    if consume is None or not reading:
        return
    for decode, rows in ((False, reading), (True, of_work(comparisons, "decode"))):
        for side in SIDES if rows else ():
            rate = max(row.side(side).images_per_second for row in rows)
            # Reading alone takes this share of the time that an image takes in all.
            reading_share = rate / reading[0].side(side).images_per_second
            limit: Literal["storage", "decoding"] = "storage" if reading_share > 0.5 else "decoding"
            yield Advice(
                side=side,
                decode=decode,
                images_per_second=rate,
                idle_share=max(0.0, 1 - rate / consume),
                accelerators=rate / consume,
                limit="none" if rate >= consume else limit,
            )


def stragglers(comparisons: Sequence[Comparison], consume: float | None) -> Iterator[Stragglers]:
    """Project each training race. Without `consume`, an accelerator takes what raw files give on
    average, so that they leave it idle only by being uneven."""
    for race in of_work(comparisons, "decode"):
        if min(len(_waits(race, side)) for side in SIDES) < FEWEST_WAITS:
            continue
        rate = consume or race.raw.images_per_second
        for count in COUNTS:
            raw, shards = (_idle_share(race, side, count, BATCH_SIZE / rate) for side in SIDES)
            yield Stragglers(
                reader=race.case.reader,
                accelerators=count,
                consume=rate,
                raw_idle_share=raw,
                shards_idle_share=shards,
            )


def _waits(race: Comparison, side: Side) -> list[float]:
    return [wait for trial in race.trials if trial.side == side for wait in trial.waits]


def _idle_share(race: Comparison, side: Side, accelerators: int, step_seconds: float) -> float:
    figures, waits = race.side(side), np.array(_waits(race, side))
    # The waits lack each trial's first. Stretching them makes their mean agree with the rate.
    mean = BATCH_SIZE / figures.images_per_second
    waits = waits * mean / waits.mean() if waits.any() else waits + mean
    ahead = max(PREFETCHED_BATCHES, 2 * figures.concurrency * (race.case.reader == "torch"))
    # Whole turns of the waits, or the result would depend on which of them were left out.
    steps = len(waits) * max(1, _STEPS // len(waits))
    places = np.random.default_rng(0).integers(len(waits), size=accelerators)
    ready = np.zeros(accelerators)  # when each feeder has its latest batch
    starts = deque([0.0] * ahead, maxlen=ahead)  # of the latest steps
    warm_up, idle = _WARM_UP_STEPS + ahead, 0.0
    for step in range(warm_up + steps):
        # A feeder whose queue is full goes on only when the oldest batch is taken.
        ready = np.maximum(ready, starts[0]) + waits[(places + step) % len(waits)]
        free = starts[-1] + step_seconds
        starts.append(max(free, float(ready.max())))
        idle += (starts[-1] - free) * (step >= warm_up)
    return round(idle / (idle + steps * step_seconds), 6)
