"""The loader: one rank's batches, and how far the trainer has got."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardkit.loading.batch import Batch
from shardkit.loading.epoch import Epoch
from shardkit.loading.feed import Feed
from shardkit.loading.state import State
from shardkit.loading.stats import Stats


@dataclass
class Loop:
    """One loop's progress. Each has its own, so an abandoned loop cannot move the position."""

    epoch: Epoch
    steps: int = 0
    finished: bool = False


class Loader:
    """One rank's batches of an epoch, from `Split.loader`.

    Each loop gives the same epoch until `set_epoch` names another. After `load_state_dict`, a loop
    gives the rest of the saved epoch; once one has finished it, loops give that epoch whole.
    """

    def __init__(self, feed: Feed) -> None:
        self.batch_size = feed.options.batch_size
        self._feed = feed
        self._start = feed.options.start_of(feed.options.epoch)
        self._loop: Loop | None = None

    @property
    def rank(self) -> int:
        return self._feed.place().rank

    @property
    def world_size(self) -> int:
        return self._feed.place().world_size

    @property
    def epoch(self) -> int:
        return self._start.epoch

    @property
    def stats(self) -> Stats:
        """What the steps so far have waited for, and what they have read."""
        return self._feed.stats

    def __len__(self) -> int:
        """Return the batches in the next loop, which every rank has equally many of."""
        return len(self._feed.epoch(self._start_of(self.epoch), self._feed.place()))

    def __iter__(self) -> Generator[Batch]:
        feed, place = self._feed, self._feed.place()
        feed.announce(place)
        if self._loop and self._loop.finished:
            feed.warn_of_repeat(self.epoch)
        self.set_epoch(self.epoch)
        self._loop = Loop(feed.epoch(self._start, place))
        return self._run(self._loop, place.rank)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's order. Naming the epoch just restored keeps its position."""
        self._start, self._loop = self._start_of(epoch), None

    def state_dict(self) -> dict[str, Any]:
        """Return, as a few hundred bytes of JSON types, the position after the last batch given.

        Ranks that have made the same number of steps return the same state.
        """
        state = self._loop.epoch.after(self._loop.steps) if self._loop else self._start
        return state.encode(self._feed.records.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from any rank's state, with any world size and batch size.

        The rest of that epoch keeps the state's seed, shuffle and memory.
        """
        self._start, self._loop = self._feed.restore(state), None

    def __repr__(self) -> str:
        return f"Loader({self._feed.records.identity.split}, epoch {self.epoch})"

    def _start_of(self, epoch: int) -> State:
        fresh = self._feed.options.start_of(epoch)
        finished = self._loop and self._loop.finished
        return self._start if fresh.epoch == self.epoch and not finished else fresh

    def _run(self, loop: Loop, rank: int) -> Generator[Batch]:
        with closing(self._feed.batches(loop.epoch, loop.epoch.windows(rank))) as batches:
            for batch in batches:
                loop.steps += 1
                yield batch
        loop.finished = True
