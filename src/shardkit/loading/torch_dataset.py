"""`Split.to_torch`: whole batches as an IterableDataset, for a DataLoader that the user builds.

Each of that DataLoader's workers reads and decodes a part of the rank's share by itself.
"""

from __future__ import annotations

import _thread
import inspect
import json
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from itertools import count
from threading import Event, Thread
from types import FrameType
from typing import Any, NoReturn

from shardkit.errors import UsageError
from shardkit.loading.batch import Batch
from shardkit.loading.epoch import Window
from shardkit.loading.feed import Feed
from shardkit.loading.ranks import Place
from shardkit.loading.state import MAX_CHANGES, State
from shardkit.loading.torch_batches import tensor_fields, torch
from shardkit.loading.transforms import each_column

_STATE_BYTES = 1000 + 100 * MAX_CHANGES
_STATEFUL_DATALOADER = "torchdata.stateful_dataloader.stateful_dataloader"
_IN_WORKERS, _FINISHED = range(2)  # what is known of the last loop


@dataclass(slots=True, eq=False)
class TorchBatch(Batch):
    _state: dict[str, Any] = field(repr=False)  # the position after this batch

    def pin_memory(self) -> TorchBatch:
        """Called by DataLoader(pin_memory=True)."""

        def pinned(column: Any) -> Any:
            return column.pin_memory() if torch.is_tensor(column) and column.is_cpu else column

        columns = {f.name: each_column(pinned, getattr(self, f.name)) for f in fields(Batch)}
        return replace(self, **columns)


def _refuse_to_collate(batches: list[TorchBatch], **_: Any) -> NoReturn:
    raise UsageError("This dataset gives whole batches. Pass batch_size=None to the DataLoader.")


# Despite its path, this is the hook that the documentation of default_collate names.
torch.utils.data._utils.collate.default_collate_fn_map[TorchBatch] = _refuse_to_collate


class TorchDataset(torch.utils.data.IterableDataset):  # type: ignore[name-defined,misc]
    """One rank's batches, for `DataLoader(dataset, batch_size=None, num_workers=...)`.

    Every loop starts where `set_epoch` or `load_state_dict` last put it.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._last: dict[str, Any] | None = None
        # Persistent workers hold a copy of this object, so what may change is in shared memory.
        self._shared_start = torch.zeros(_STATE_BYTES, dtype=torch.uint8).share_memory_()
        self._last_loop = torch.zeros(2, dtype=torch.bool).share_memory_()
        # In a worker: the place of the process that started it, and a state of its own to resume.
        self._parent_place: Place | None = None
        self._unpickled_in: int | None = None
        self._worker_state: Mapping[str, Any] | None = None
        self._begin(feed.options.start_of(feed.options.epoch))

    @property
    def epoch(self) -> int:
        return self._start().epoch

    def __len__(self) -> int:
        """Return the batches in a loop, whatever the rank and the number of workers."""
        return len(self._feed.epoch(self._start(), self._place()))

    def __iter__(self) -> Generator[TorchBatch]:
        info, place = torch.utils.data.get_worker_info(), self._place()
        worker, workers = (info.id, info.num_workers) if info else (0, 0)
        if workers and self._feed.decoder.device != "cpu":
            raise UsageError("Decoding on the GPU needs no worker processes. Pass num_workers=0.")
        resumed, self._worker_state = self._worker_state, None
        start = self._feed.restore(resumed["start"]) if resumed else self._start()
        made = resumed["made"] if resumed else 0
        if worker == 0:
            self._announce(place, start)
            self._last_loop.copy_(torch.tensor([workers > 0, False]))
        self._last = {"start": self._encode(start), "made": made} if workers else None
        return self._loop(start, place, worker, workers, made)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's order. Naming the epoch just restored keeps its position."""
        fresh, start = self._feed.options.start_of(epoch), self._start()
        self._begin(start if fresh.epoch == start.epoch else fresh)

    def state_dict(self, *, after: Batch | None = None) -> dict[str, Any]:
        """Return the position after a batch: by default the last one, if there are no workers.

        In a worker, where a StatefulDataLoader calls it, it is that worker's own position.
        """
        if after is not None:
            if not isinstance(after, TorchBatch):
                kind = type(after).__name__
                raise UsageError(f"after must be a batch of this dataset, not {kind}.")
            return after._state
        if torch.utils.data.get_worker_info():
            return self._last or {"start": self._encode(self._start()), "made": 0}
        if self._last_loop[_IN_WORKERS]:
            raise UsageError(
                "Workers run ahead of the trainer, so the dataset cannot tell what was consumed. "
                "Pass the last batch that you trained on: state_dict(after=batch)."
            )
        return self._last or self._encode(self._start())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from any rank's state, with any world size, batch size and number of workers."""
        if torch.utils.data.get_worker_info():
            self._worker_state = state
            return
        saved = self._feed.restore(state)
        # A StatefulDataLoader loads as its loop starts, which is after set_epoch has moved on.
        late = self.epoch == saved.epoch + 1 and _is_called_by(_STATEFUL_DATALOADER)
        if not late or len(self._feed.epoch(saved, self._place())):
            self._begin(saved)

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is spawned, not forked, has no process group to ask.
        try:
            return self.__dict__ | {"_parent_place": self._feed.place()}
        except UsageError:
            return self.__dict__

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        # Plain pickle and deepcopy give private tensors, which persistent workers could not follow.
        self.__dict__.update(attributes)
        self._shared_start.share_memory_()
        self._last_loop.share_memory_()
        self._unpickled_in = os.getpid()

    def _place(self) -> Place:
        spawned = torch.utils.data.get_worker_info() and self._unpickled_in == os.getpid()
        return self._parent_place if spawned and self._parent_place else self._feed.place()

    def _announce(self, place: Place, start: State) -> None:
        self._feed.announce(place)
        if self._last_loop[_FINISHED]:
            self._feed.warn_of_repeat(start.epoch)
        if place.world_size > 1 and _is_called_by("accelerate.data_loader"):
            self._feed.warn(
                "accelerate divides this dataset among the processes, and so does shardkit: most "
                "records are never seen. Use split.dataloader(...), which `prepare` leaves whole."
            )

    def _begin(self, start: State) -> None:
        text = json.dumps(self._encode(start)).encode().ljust(_STATE_BYTES)
        self._shared_start.copy_(torch.frombuffer(bytearray(text), dtype=torch.uint8))
        self._last_loop.fill_(False)
        self._last = None

    def _start(self) -> State:
        saved = json.loads(self._shared_start.numpy().tobytes())
        return State.decode(saved, self._feed.records.identity)

    def _encode(self, state: State) -> dict[str, Any]:
        return state.encode(self._feed.records.identity)

    def _loop(
        self, start: State, place: Place, worker: int, workers: int, made: int
    ) -> Generator[TorchBatch]:
        feed, turn = self._feed, max(1, workers)
        epoch = feed.epoch(start, place, turn)
        windows = _without_first(epoch.windows(place.rank, worker), made * feed.options.batch_size)
        with closing(feed.batches(epoch, windows, workers)) as batches:
            for number, batch in zip(count(made), _until_shutdown(batches) if workers else batches):
                state = self._encode(epoch.after(number * turn + worker + 1))
                self._last = (
                    {"start": self._encode(start), "made": number + 1} if workers else state
                )
                columns = tensor_fields(batch)
                if self._is_channels_last_view:
                    columns["images"] = columns["images"].permute(0, 3, 1, 2)
                yield TorchBatch(**columns, _state=state)
        if worker == 0:
            self._last_loop[_FINISHED] = True

    @property
    def _is_channels_last_view(self) -> bool:
        """By default images have their channels first by shape, and last in memory."""
        decoder = self._feed.decoder
        plain = self._feed.options.channels_first is None and not decoder.function
        return plain and decoder.crop is not None


def _without_first(windows: Iterable[Window], records: int) -> Iterator[Window]:
    for numbers, valid in windows:
        if records < len(numbers):
            yield Window(numbers[records:], valid - records)
        records = max(0, records - len(numbers))


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _is_called_by(module: str) -> bool:
    """A forked worker keeps the stack of the call that started it, so this holds there too."""
    return any(frame.f_globals.get("__name__") == module for frame in _frames())


def _until_shutdown(batches: Iterator[Batch]) -> Iterator[Batch]:
    """In a worker, stop waiting for storage once the trainer has left the loop.

    A DataLoader would wait five seconds for each worker that an outage holds up. It tells its
    workers to end through an event, which only their main function holds.
    """
    events = (f.f_locals.get("done_event") for f in _frames() if f.f_code.co_name == "_worker_loop")
    shutdown = next(events, None)

    def watch(arrived: Event) -> None:
        while shutdown and not arrived.wait(0.5):
            if shutdown.is_set():
                return _thread.interrupt_main()  # a worker ends silently on KeyboardInterrupt
        return None

    while True:
        watcher = Thread(target=watch, args=[arrived := Event()], name="shardkit")
        watcher.start()
        try:
            batch = next(batches, None)
        finally:
            arrived.set()
            watcher.join()
        if batch is None:
            return
        yield batch
