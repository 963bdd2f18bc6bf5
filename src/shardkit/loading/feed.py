"""One rank's batches from a given state: plan, read, decode. It keeps no position of its own."""

from __future__ import annotations

import re
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from shardkit.errors import UsageError
from shardkit.loading.batch import Batch
from shardkit.loading.crops import Crop
from shardkit.loading.decoding import decode_batches
from shardkit.loading.epoch import Epoch
from shardkit.loading.permutations import derive
from shardkit.loading.settings import Settings, log, whole
from shardkit.loading.state import Identity, State
from shardkit.loading.windows import read_batches
from shardkit.storage.threads import available_cores

if TYPE_CHECKING:
    from shardkit.dataset.splits import Split

_MAX_DEFAULT_THREADS = 16  # beyond this, they mostly wait for the GIL


class Feed:
    def __init__(
        self, split: Split, settings: Settings, crop: Crop | None, device: str, threads: int | None
    ) -> None:
        self.settings = settings
        self.identity = Identity(split._manifest.id, split._manifest.version, split.name)
        self.device = str(device)
        self._split, self._crop = split, crop
        self._threads = None if threads is None else whole("threads", threads, 1, 1024)
        if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", self.device):
            raise UsageError(f'device must be "cpu", "cuda" or like "cuda:1", not {device!r}.')
        if self.device != "cpu":
            if crop is None:
                raise UsageError("device says where to decode. Give image_size too.")
            from shardkit.loading.nvjpeg import check_device

            check_device(self.device)
        settings.warn_if_empty(split.name, len(split))

    def epoch(self, state: State, workers: int = 1) -> Epoch:
        layout = self.settings.layout._replace(workers=workers)
        shards = self._split._manifest.splits[self._split.name]
        return Epoch(shards, state, layout, pad=self.settings.pad)

    def restore(self, saved: Mapping[str, Any]) -> State:
        state = State.decode(saved, self.identity)
        log.info("Resuming epoch %d with %d steps left.", state.epoch, len(self.epoch(state)))
        return state

    def batches(self, state: State, worker: int = 0, workers: int = 1) -> Generator[Batch]:
        windows = self.epoch(state, workers).windows(self.settings.rank, worker)
        size, crop = self.settings.layout.batch_size, self._crop
        encoded = read_batches(self._split._shards, windows, size, state.window_bytes)
        with closing(encoded):
            if crop is None:
                yield from (item.batch for item in encoded)
                return
            key = derive(state.seed, state.epoch, "crop")
            boxed = ((e.batch, crop.boxes_of(e.numbers, e.widths, e.heights, key)) for e in encoded)
            if self.device == "cpu":
                yield from decode_batches(boxed, crop, self._threads or _default_threads(workers))
            else:
                from shardkit.loading import nvjpeg

                yield from nvjpeg.decode_batches(boxed, crop, self.device)


def _default_threads(workers: int) -> int:
    cores = available_cores()
    return min(_MAX_DEFAULT_THREADS, max(1, cores // workers))
