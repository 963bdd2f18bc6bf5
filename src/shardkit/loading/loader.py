"""The loader: one rank's batches, and how far the trainer has got."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from shardkit.loading.batch import Batch
from shardkit.loading.feed import Feed
from shardkit.loading.settings import whole
from shardkit.loading.state import State


class Loader:
    """One rank's batches of an epoch, from `Split.loader`.

    Each loop gives the same epoch until `set_epoch` names another. After `load_state_dict`, a loop
    gives the rest of the saved epoch; once one has finished it, loops give that epoch whole.
    """

    def __init__(self, feed: Feed) -> None:
        self.rank = feed.settings.rank
        self.world_size, self.batch_size, _ = feed.settings.layout
        self._feed = feed
        self._begin(feed.settings.start)

    @property
    def epoch(self) -> int:
        return self._start.epoch

    def __len__(self) -> int:
        """Return the batches in the next loop, which every rank has equally many of."""
        return len(self._feed.epoch(self._start_of(self.epoch)))

    def __iter__(self) -> Generator[Batch]:
        self.set_epoch(self.epoch)
        return self._loop(self._start, self._progress)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's order. Naming the epoch just restored keeps its position."""
        self._begin(self._start_of(whole("epoch", epoch, 0)))

    def state_dict(self) -> dict[str, Any]:
        """Return, as a few hundred bytes of JSON types, the position after the last batch given.

        Ranks that have made the same number of steps return the same state.
        """
        state = self._start.after(self._feed.settings.layout, self._progress.steps)
        return state.encode(self._feed.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from any rank's state, with any world size and batch size.

        The rest of that epoch keeps the state's seed, shuffle and memory.
        """
        self._begin(self._feed.restore(state))

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.world_size}"
        return f"Loader({self._feed.identity.split}, {place}, epoch {self.epoch})"

    def _start_of(self, epoch: int) -> State:
        if epoch == self.epoch and not self._progress.finished:
            return self._start
        return replace(self._feed.settings.start, epoch=epoch)

    def _begin(self, start: State) -> None:
        # A new counter, so that an abandoned loop cannot move the position.
        self._start, self._progress = start, _Progress()

    def _loop(self, start: State, progress: _Progress) -> Generator[Batch]:
        with closing(self._feed.batches(start)) as batches:
            for batch in batches:
                progress.steps += 1
                yield batch
        progress.finished = True


class _Progress:
    steps = 0
    finished = False
