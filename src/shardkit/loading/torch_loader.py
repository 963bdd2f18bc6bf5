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
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shardkit.errors import UsageError
from shardkit.loading.batch import Batch, Encoded
from shardkit.loading.decoding import Decoder, Effort
from shardkit.loading.feed import Feed
from shardkit.loading.loader import Loop
from shardkit.loading.options import DataLoaderOptions
from shardkit.loading.records import Records
from shardkit.loading.state import State
from shardkit.loading.stats import Stats
from shardkit.loading.torch_batches import tensor_fields, torch
from shardkit.loading.transforms import each_column
from shardkit.storage.threads import map_ahead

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
    sampler = Epochs(feed)
    loader = DataLoader(
        _Maker(feed.decoder, records, options),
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
        self._loop = None

    def state_dict(self) -> dict[str, Any]:
        identity, loop = self.feed.records.identity, self._loop
        if loop is None:
            return self._start.encode(identity)
        if loop.finished:
            return self.feed.options.start_of(self.epoch).encode(identity)
        return loop.epoch.after(loop.steps).encode(identity) | {"finished": self._is_through()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._start, self._loop, self._spent = self.feed.restore(saved), None, None
        if saved.get("finished"):
            self._start, self._spent = self.feed.options.start_of(self.epoch + 1), self._start

    def begin(self, *, whole: bool = False) -> tuple[Loop, int]:
        """Start a pass, and return it with the rank. `whole` ignores a restored position."""
        feed, place = self.feed, self.feed.place()
        feed.announce(place)
        # Lightning does not ask again after the last batch, so the steps decide.
        if self._is_through():
            self._start = feed.options.start_of(self._start.epoch + 1)
        elif self._loop and self._loop.steps > 2 and feed.options.shuffle:  # more than a peek
            feed.warn(
                f"The last pass was left before its end, so this one begins epoch {self.epoch} "
                "again, in the same order. To move on, call set_epoch."
            )
        if whole:
            self._start = replace(self._start, history=())
        self._loop, self._spent = Loop(feed.epoch(self._start, place)), None
        return self._loop, place.rank

    def __len__(self) -> int:
        """Return the steps of a whole epoch, even in a resumed one, as trainers expect."""
        return len(self.feed.epoch(self.feed.options.start_of(0), self.feed.place()))

    def __iter__(self) -> Iterator[Any]:
        return self.supply or self._for_another_loader()

    def _for_another_loader(self) -> Generator[_Parcel]:
        # Such a loader resumes by skipping batches, which it counts from the epoch's start.
        loop, rank = self.begin(whole=True)
        with closing(self.feed.encoded(loop.epoch, loop.epoch.windows(rank))) as encoded:
            for one in encoded:
                loop.steps += 1
                yield _Parcel(one)
        loop.finished = True

    def _is_through(self) -> bool:
        return self._loop is not None and self._loop.steps == len(self._loop.epoch)


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[name-defined,misc]
    """Yields `(images, labels)`. Each whole pass is the next epoch."""

    use_stateful_dataloader = True  # has accelerate's save_state and load_state include it
    _prepared = False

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
        loop, rank = epochs.begin()
        # accelerate gathers batches of one size, and then cuts the padding off the end.
        windows = loop.epoch.windows(rank, in_order=self._prepared)
        with (
            closing(epochs.feed.encoded(loop.epoch, windows)) as encoded,
            closing(epochs.feed.delivered(loop.epoch, self._made(encoded))) as batches,
            self._within_accelerate(loop) as placed,
        ):
            for batch in batches:
                loop.steps += 1
                self.end_of_dataloader = loop.steps == len(loop.epoch)
                yield placed(batch)
        loop.finished = True

    def _made(self, encoded: Iterator[Encoded]) -> Generator[tuple[Any, Effort]]:
        """Run torch's own machinery, for its workers and its pinning, on our batches."""
        keep_padding = self._prepared
        supply: Generator[Any]
        if self.num_workers:
            supply = map_ahead(lambda one: _Parcel(one).shared(keep_padding), encoded, threads=1)
        else:
            made = self.dataset.decoder.batches(encoded)
            supply = (_Ready(batch, effort, keep_padding) for batch, effort in made)
        with closing(supply):
            self.sampler.supply = supply
            try:
                batches = super().__iter__()
            finally:
                self.sampler.supply = None
            yield from batches

    # accelerate's `prepare` would divide the batches among the processes a second time. It leaves
    # alone a loader that says it is prepared, so this one then does what a prepared one does.

    @property
    def _is_accelerate_prepared(self) -> bool:
        self._prepared = True  # being asked is the only sign that `prepare` was called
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


class _Parcel:
    """An encoded batch on its way to `_Maker`, perhaps in another process.

    It is emptied when it is opened or sent, since Lightning's `predict` keeps every one.
    """

    def __init__(
        self, encoded: Encoded, joined: Any = None, keep_padding: bool | None = None
    ) -> None:
        self._contents = [(encoded, joined)]
        self.keep_padding = keep_padding  # None if another library's DataLoader asks

    def shared(self, keep_padding: bool) -> _Parcel:
        """Move the images to shared memory. Pickling them would hold the trainer's GIL."""
        encoded, _ = self._contents.pop()
        images = encoded.rows.images
        data = torch.frombuffer(
            bytearray().join([*images, b"\0"]), dtype=torch.uint8
        )  # never empty
        joined = data.share_memory_(), [0, *accumulate(map(len, images))]
        return _Parcel(
            encoded._replace(rows=replace(encoded.rows, images=[])), joined, keep_padding
        )

    def open(self) -> Encoded:
        encoded, joined = self._contents.pop()
        if joined:
            data = joined[0].numpy()
            encoded.rows.images = [data[start:end].tobytes() for start, end in pairwise(joined[1])]
        return encoded

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (*self._contents.pop(), self.keep_padding)


class _Ready(NamedTuple):
    """A batch that threads have decoded."""

    batch: Batch
    effort: Effort
    keep_padding: bool


class _Maker:
    """The DataLoader's dataset. It holds nothing of the storage, so workers start quickly."""

    def __init__(self, decoder: Decoder, records: Records, options: DataLoaderOptions) -> None:
        self.decoder = decoder
        self.classes = list(records.classes)
        self._count = sum(span.records for span in records.spans)
        self._as_dict, self._collate = options.as_dict, options.collate_fn

    def __len__(self) -> int:
        return self._count

    def __getitems__(self, item: _Parcel | _Ready) -> Any:
        if isinstance(item, _Ready):
            batch, effort = item.batch, item.effort
        else:
            info = torch.utils.data.get_worker_info()
            ((batch, effort),) = self.decoder.batches(
                [item.open()], info.num_workers if info else 0
            )
        formed = self._formed(batch, 0 if item.keep_padding else effort.padding)
        if item.keep_padding is not None:
            return formed, effort
        effort.log_damage()
        return formed

    def _formed(self, batch: Batch, padding: int) -> Any:
        columns = {name: c for name, c in tensor_fields(batch).items() if c is not None}
        if not self._as_dict:  # a pair cannot mark padding, so the last batch is shorter
            pair = columns["images"], columns.get("multi_hot", columns["labels"])
            kept = len(batch) - padding
            images, labels = each_column(lambda column: column[:kept], pair) if padding else pair
            if self._collate is None:
                return images, labels
            labels = labels.tolist() if labels.ndim == 1 else labels
            return self._collate(list(zip(images, labels, strict=True)))
        if self._collate is None:
            return columns
        rows = zip(*columns.values(), strict=True)
        return self._collate([dict(zip(columns, row, strict=True)) for row in rows])


def _as_is(batch: Any) -> Any:
    return batch
