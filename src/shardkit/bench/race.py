"""Raw files against shards within a time budget.

1. The *sweep* gives each entrant, a reader at one concurrency, a short trial.
2. The *play-off* tries the leaders again, so that one lucky trial cannot pick a weak one.
3. In the *rounds*, which alone count, the best of each side take turns to go first.

More rounds can be added later, to settle a result that is in doubt.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from shardkit.bench.cases import BATCH_SIZE, SIDES, Case, Side
from shardkit.bench.trials import Trial

_SWEEP_SHARE = 0.22
_PLAYOFF_SHARE = 0.13
_ROUNDS_SHARE = 0.5  # at least, even if tuning overran
_LEADERS = 2
_FIRST_COUNT = 16
_MOST_GROWTH = 16
_FASTER_SIDE_SHARE = 0.25  # of a round


class Timing(Protocol):
    """A Timer, here or in another process."""

    def version(self) -> str: ...

    def raw_levels(self, case: Case) -> list[int]: ...

    def trial(self, case: Case, side: Side, count: int, concurrency: int) -> Trial: ...


class Entrant(NamedTuple):
    timer: Timing
    case: Case
    side: Side
    concurrency: int

    def run(self, count: int) -> Trial:
        return self.timer.trial(self.case, self.side, count, self.concurrency)


Ran = tuple[Entrant, Trial]


@dataclass
class Race:
    """`most` is the number of images in the sample."""

    most: int
    clock: Callable[[], float] = time.monotonic
    sweep: list[Trial] = field(default_factory=list)
    playoff: list[Trial] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)  # two for each round
    _finalists: list[tuple[Entrant, int]] = field(default_factory=list)  # and their image counts

    @property
    def case(self) -> Case:
        """That of the best reader of raw files."""
        return self._finalists[0][0].case

    @property
    def rounds(self) -> int:
        return len(self.trials) // 2

    @property
    def round_seconds(self) -> float:
        return sum(trial.cost for trial in self.trials[-2:])

    def run(self, entrants: Sequence[Entrant], seconds: float, rounds: int) -> Race:
        deadline = self.clock() + seconds
        each = seconds * _SWEEP_SHARE / len(entrants)
        swept = [(entrant, self._short_trial(entrant, each)) for entrant in entrants]
        self.sweep = [trial for _, trial in swept]
        best = [self._best(swept, side, seconds * _PLAYOFF_SHARE) for side in SIDES]
        self._first_round(best, max(deadline - self.clock(), seconds * _ROUNDS_SHARE) / rounds)
        while self.rounds < rounds:
            self.add_round()
        return self

    def add_round(self) -> None:
        order = self._finalists[::-1] if self.rounds % 2 else self._finalists
        self.trials += [entrant.run(count) for entrant, count in order]

    def _short_trial(self, entrant: Entrant, seconds: float) -> Trial:
        """Grow a trial until it takes a fair part of `seconds`."""
        # A loader would pad fewer images to a whole batch.
        count = max(_FIRST_COUNT, 2 * entrant.concurrency) if entrant.side == "raw" else BATCH_SIZE
        while True:
            trial = entrant.run(min(count, self.most))
            grown = int(count * min(0.7 * seconds / _reading(trial), _MOST_GROWTH))
            if _reading(trial) > seconds / 4 or count >= self.most:
                return trial
            count = grown

    def _best(self, swept: list[Ran], side: Side, seconds: float) -> Ran:
        leaders = _ranked([ran for ran in swept if ran[1].side == side])[:_LEADERS]
        if len(leaders) == 1:
            return leaders[0]
        count = self._count([trial for _, trial in leaders], seconds)
        again = [(entrant, entrant.run(count)) for entrant, _ in leaders]
        self.playoff += [trial for _, trial in again]
        return _ranked(again)[0]

    def _first_round(self, best: list[Ran], seconds: float) -> None:
        """Find how many images fill a round. Short trials are mostly start-up, and so mislead."""
        entrants, self.trials = [entrant for entrant, _ in best], [trial for _, trial in best]
        counts: list[int] = []
        while not counts or self.round_seconds < seconds / 2:
            # Both read the same images. If that would take one side no time, it reads more too.
            same = self._count(self.trials, seconds)
            planned = [
                max(same, self._count([trial], seconds * _FASTER_SIDE_SHARE))
                for trial in self.trials
            ]
            if counts and sum(planned) < 1.5 * sum(counts):
                break
            counts, self.trials = planned, []
            self._finalists = list(zip(entrants, counts, strict=True))
            self.add_round()

    def _count(self, trials: list[Trial], seconds: float) -> int:
        """Return how many images, in whole batches, these entrants would read in turn."""
        count = int(seconds / sum(_reading(trial) / trial.images for trial in trials))
        count = max(count, BATCH_SIZE, *(2 * trial.concurrency for trial in trials))
        return min(count - count % BATCH_SIZE, self.most)


def _reading(trial: Trial) -> float:
    """The seconds that grow with the number of images."""
    return trial.seconds + trial.eviction_seconds


def _ranked(ran: list[Ran]) -> list[Ran]:
    return sorted(ran, key=lambda one: one[1].rate, reverse=True)
