"""A split as torch's IterableDataset of whole batches."""

from __future__ import annotations

import json
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NoReturn

from shardkit.errors import UsageError, import_extra
from shardkit.loading.batch import Batch
from shardkit.loading.feed import Feed
from shardkit.loading.settings import whole
from shardkit.loading.state import MAX_CHANGES, State

torch = import_extra("torch", "torch")

_STATE_BYTES = 1000 + 100 * MAX_CHANGES


@dataclass(slots=True, eq=False)
class TorchBatch(Batch):
    _state: dict[str, Any] = field(repr=False)  # the position after this batch

    def pin_memory(self) -> TorchBatch:
        """Called by DataLoader(pin_memory=True)."""
        arrays = {name: getattr(self, name) for name in ("images", "labels", "valid")}
        tensors = {name: a for name, a in arrays.items() if torch.is_tensor(a) and a.is_cpu}
        return replace(self, **{name: tensor.pin_memory() for name, tensor in tensors.items()})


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
        self._ran_in_workers = torch.zeros((), dtype=torch.bool).share_memory_()
        self._begin(feed.settings.start)

    @property
    def epoch(self) -> int:
        return self._start().epoch

    def __len__(self) -> int:
        """Return the batches in a loop, whatever the rank and the number of workers."""
        return len(self._feed.epoch(self._start()))

    def __iter__(self) -> Generator[TorchBatch]:
        info = torch.utils.data.get_worker_info()
        if info and self._feed.device != "cpu":
            raise UsageError("Decoding on the GPU needs no worker processes. Pass num_workers=0.")
        self._ran_in_workers.fill_(info is not None)
        self._last = None
        return self._loop(self._start(), *((info.id, info.num_workers) if info else (0, 1)))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's order. Naming the epoch just restored keeps its position."""
        epoch, start = whole("epoch", epoch, 0), self._start()
        fresh = replace(self._feed.settings.start, epoch=epoch)
        self._begin(start if epoch == start.epoch else fresh)

    def state_dict(self, *, after: Batch | None = None) -> dict[str, Any]:
        """Return the position after a batch: by default the last one, if there are no workers."""
        if after is None and self._ran_in_workers:
            raise UsageError(
                "Workers run ahead of the trainer, so the dataset cannot tell what was consumed. "
                "Pass the last batch that you trained on: state_dict(after=batch)."
            )
        if after is None:
            return self._last or self._start().encode(self._feed.identity)
        if not isinstance(after, TorchBatch):
            raise UsageError(f"after must be a batch of this dataset, not {type(after).__name__}.")
        return after._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from any rank's state, with any world size, batch size and number of workers."""
        self._begin(self._feed.restore(state))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        # Plain pickle and deepcopy give private tensors, which persistent workers could not follow.
        self.__dict__.update(attributes)
        self._shared_start.share_memory_()
        self._ran_in_workers.share_memory_()

    def _begin(self, start: State) -> None:
        text = json.dumps(start.encode(self._feed.identity)).encode().ljust(_STATE_BYTES)
        self._shared_start.copy_(torch.frombuffer(bytearray(text), dtype=torch.uint8))
        self._ran_in_workers.fill_(False)
        self._last = None

    def _start(self) -> State:
        return State.decode(json.loads(self._shared_start.numpy().tobytes()), self._feed.identity)

    def _loop(self, start: State, worker: int, workers: int) -> Generator[TorchBatch]:
        layout = self._feed.settings.layout._replace(workers=workers)
        with closing(self._feed.batches(start, worker, workers)) as batches:
            for steps, batch in zip(count(worker + 1, workers), batches):
                self._last = start.after(layout, steps).encode(self._feed.identity)
                images, device = batch.images, "cpu"
                if not isinstance(images, list):
                    images = torch.as_tensor(images).permute(0, 3, 1, 2)
                    device = images.device
                labels, valid = (
                    torch.from_numpy(array).to(device, non_blocking=True)
                    for array in (batch.labels, batch.valid)
                )
                yield TorchBatch(batch.keys, images, labels, batch.meta, valid, self._last)
