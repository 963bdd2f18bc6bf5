"""`Split.dataloader`: a DataLoader whose passes are successive epochs.

The training process orders and reads the records, in threads. Workers, if there are any, only
decode and transform. So their number changes neither the order nor the state, and a rank has one
memory budget and one set of connections.

In torch's terms, the *batch sampler* yields encoded batches where others yield lists of indices,
and the *dataset* turns each into tensors. Libraries that build a DataLoader anew from those two
parts, as Lightning and accelerate sometimes do, therefore get the same batches.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from shardkit.errors import UsageError
from shardkit.loading.batch import Encoded
from shardkit.loading.decoding import Effort
from shardkit.loading.feed import Feed
from shardkit.loading.loader import Loop
from shardkit.loading.options import DataLoaderOptions
from shardkit.loading.records import Records
from shardkit.loading.state import State
from shardkit.loading.stats import Stats
from shardkit.loading.torch_batches import torch
from shardkit.loading.torch_workers import Maker, Parcel, Ready
from shardkit.storage.threads import map_ahead

_PEEK = 2  # batches; a pass that is left after so few was only a look at the data
_FOR_TORCH = (
    *("pin_memory", "prefetch_factor", "persistent_workers", "multiprocessing_context"),
    *("worker_init_fn", "timeout", "generator"),
)


def dataloader(records: Records, options: DataLoaderOptions) -> DataLoader:
    fixed_size = options.image_size is not None and options.transform is None
    if fixed_size and options.sample_transform is None and options.channels_first is None:
        options = replace(options, channels_first=True)
    feed = Feed(records, options, stacked=options.collate_fn is None)
    if options.num_workers and feed.decoder.device != "cpu":
        raise UsageError("Decoding on the GPU needs no worker processes. Pass num_workers=0.")
    arguments = {name: getattr(options, name) for name in (*_FOR_TORCH, "num_workers")}
    if not feed.decoder.has_work and not options.collate_fn:  # workers would only send it all back
        arguments = {"pin_memory": options.pin_memory, "generator": options.generator}
    if feed.decoder.device != "cpu":
        arguments["pin_memory"] = False
    if options.generator is not None:
        feed.warn(
            "generator does not choose the order or the crops. Pass seed, the same on all ranks."
        )
    sampler = Epochs(feed)
    loader = DataLoader(
        Maker(feed.decoder, records, options),
        batch_sampler=sampler,
        collate_fn=_as_is,
        **arguments,
    )
    # Scripts call `loader.sampler.set_epoch`, and so does Lightning. torch forbids assigning it.
    loader.__dict__.update(
        sampler=sampler, batch_size=options.batch_size, drop_last=not options.pad
    )
    return loader


class Epochs(torch.utils.data.DistributedSampler):  # type: ignore[name-defined,misc]
    """Knows where the next pass starts. Its base class keeps Lightning from dividing it again."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.supply: Iterator[Any] | None = None  # what our DataLoader wants torch to take
        self._start = feed.options.start_of(feed.options.epoch)
        self._loop: Loop | None = None
        self._spent: State | None = None  # a restored epoch that had no step left
        self._open: list[Loop] = []  # passes that have not ended; a peek makes two

    @property
    def rank(self) -> int:
        return self.feed.place().rank

    @property
    def num_replicas(self) -> int:
        return self.feed.place().world_size

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        return self._start.epoch + bool(self._loop and self._loop.finished)

    def set_epoch(self, epoch: int) -> None:
        fresh = self.feed.options.start_of(epoch)
        if self._spent and self._spent.epoch == fresh.epoch:
            self._start = self._spent
        elif fresh.epoch != self._start.epoch or self._is_through():
            self._start = fresh
        self._loop, self._open = None, []

    def state_dict(self) -> dict[str, Any]:
        identity, loop = self.feed.records.identity, self._loop
        if loop is None:
            return self._start.encode(identity)
        if loop.finished:
            return self.feed.options.start_of(self.epoch).encode(identity)
        return loop.epoch.after(loop.steps).encode(identity) | {"finished": self._is_through()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._start, self._loop, self._spent = self.feed.restore(saved), None, None
        self._open = []
        if saved.get("finished"):
            self._start, self._spent = self.feed.options.start_of(self.epoch + 1), self._start

    @contextmanager
    def passing(self, *, whole: bool = False) -> Iterator[tuple[Loop, int]]:
        """Yield a new pass and the rank. `whole` ignores a restored position."""
        feed, place = self.feed, self.feed.place()
        feed.announce(place)
        # Lightning does not ask again after the last batch, so the steps decide.
        if self._is_through():
            self._start = feed.options.start_of(self._start.epoch + 1)
        elif self._loop and self._loop.steps > _PEEK and feed.options.shuffle and not self._open:
            feed.warn(
                f"The last pass was left before its end, so this one begins epoch {self.epoch} "
                "again, in the same order. To move on, call set_epoch."
            )
        if whole:
            self._start = replace(self._start, history=())
        loop = Loop(feed.epoch(self._start, place))
        self._loop, self._spent = loop, None
        self._open.append(loop)
        try:
            yield loop, place.rank
            loop.finished = True
            self._follow(loop)
        finally:
            self._open = [other for other in self._open if other is not loop]
            if self._open and loop.steps <= _PEEK and not loop.finished:
                self._follow(self._open[-1])

    def step(self, loop: Loop) -> None:
        loop.steps += 1
        self._follow(loop)

    def _follow(self, loop: Loop) -> None:
        """Take the position from this pass, unless `set_epoch` or a load has overtaken it."""
        if any(other is loop for other in self._open):
            self._start, self._loop = loop.epoch.state, loop

    def __len__(self) -> int:
        """Return the steps of a whole epoch, even in a resumed one, as trainers expect."""
        return len(self.feed.epoch(self.feed.options.start_of(0), self.feed.place()))

    def __iter__(self) -> Iterator[Any]:
        return self.supply or self._for_another_loader()

    def _for_another_loader(self) -> Generator[Parcel]:
        # Such a loader resumes by skipping batches, which it counts from the epoch's start.
        with (
            self.passing(whole=True) as (loop, rank),
            closing(self.feed.encoded(loop.epoch, loop.epoch.windows(rank))) as encoded,
        ):
            for one in encoded:
                self.step(loop)
                yield Parcel(one)

    def _is_through(self) -> bool:
        return self._loop is not None and self._loop.steps == len(self._loop.epoch)


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[name-defined,misc]
    """Yields `(images, labels)`. Each whole pass is the next epoch."""

    use_stateful_dataloader = True  # has accelerate's save_state and load_state include it
    _prepared = False
    _passes = 0

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        return int(self.sampler.epoch)

    @property
    def stats(self) -> Stats:
        """What the steps so far have waited for, and what they have read."""
        stats: Stats = self.sampler.feed.stats
        return stats

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming the epoch just restored keeps its position."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch given. It is the same on every rank."""
        return dict(self.sampler.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from any rank's state, with any world size, batch size and number of workers."""
        self.sampler.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.sampler, Epochs):  # a library has built this one from our parts
            batches: Iterator[Any] = super().__iter__()
            return batches
        return self._run(self.sampler)

    def _run(self, epochs: Epochs) -> Generator[Any]:
        with epochs.passing() as (loop, rank), self._within_accelerate(loop) as placed:
            # accelerate gathers batches of one size, and then cuts the padding off the end.
            windows = loop.epoch.windows(rank, in_order=self._prepared)
            encoded = epochs.feed.encoded(loop.epoch, windows, decoded_here=not self.num_workers)
            with (
                closing(encoded),
                closing(epochs.feed.delivered(loop.epoch, self._made(encoded))) as batches,
            ):
                for batch in batches:
                    epochs.step(loop)
                    self.end_of_dataloader = loop.steps == len(loop.epoch)
                    yield placed(batch)

    def _made(self, encoded: Iterator[Encoded]) -> Generator[tuple[Any, Effort]]:
        """Run torch's own machinery, for its workers and its pinning, on our batches."""
        keep_padding = self._prepared
        supply: Generator[Any]
        if self.num_workers:
            supply = map_ahead(lambda one: Parcel(one).shared(keep_padding), encoded, threads=1)
        else:
            made = self.dataset.decoder.batches(encoded)
            supply = (Ready(batch, effort, keep_padding) for batch, effort in made)
        with closing(supply):
            self.sampler.supply = supply
            try:
                batches = super().__iter__()
            finally:
                self.sampler.supply = None
            self._passes = own = self._passes + 1
            for batch in batches:
                yield batch
                if self.persistent_workers and self._passes != own:
                    raise UsageError(
                        "Another pass has taken over this one's persistent workers. To look at "
                        "batches during a pass, make a second dataloader."
                    )

    # accelerate's `prepare` would divide the batches among the processes a second time. It leaves
    # alone a loader that says it is prepared, so this one then does what a prepared one does.

    @property
    def _is_accelerate_prepared(self) -> bool:
        # Being asked by accelerate is the only sign that `prepare_data_loader` was called.
        self._prepared |= sys._getframe(1).f_globals.get("__name__", "").startswith("accelerate.")
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._prepared = value

    @contextmanager
    def _within_accelerate(self, loop: Loop) -> Iterator[Any]:
        """Yield the function that puts a batch where the trainer expects it."""
        if not self._prepared:
            yield _as_is
            return
        accelerate = importlib.import_module("accelerate")
        gradients, device = accelerate.state.GradientState(), accelerate.PartialState().device
        self.end_of_dataloader = False
        self.remainder = 0 if self.drop_last else loop.epoch.remainder
        gradients._add_dataloader(self)
        try:
            yield lambda batch: accelerate.utils.send_to_device(batch, device, self.pin_memory)
        finally:
            gradients._remove_dataloader(self)


def _as_is(batch: Any) -> Any:
    return batch
