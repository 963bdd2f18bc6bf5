"""A trial cut into tasks for threads or worker processes, and the code that does one."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple

from PIL import Image

from shardkit.bench.sample import Part, Sample
from shardkit.bench.settings import BATCH_SIZE, Case, Side
from shardkit.reading.index import Block

_TASKS_A_WORKER = 8  # so that workers end together
_SMALLEST_READ = 1 << 20
_LOCAL_READ = 512 << 10  # a task checks and slices what it read, while its core's cache holds it
_BYTES_IN_FLIGHT = 256 << 20


class Task(NamedTuple):
    kind: Literal["files", "records", "block"]
    items: list[Any]  # raw files; shards and rows; or a block's shard, first row and end
    decode: bool


def cut(case: Case, side: Side, part: Part, concurrency: int) -> list[Task]:
    stored = sum(size for _, size in part.spans())
    shards = part.sample.shards
    most_bytes = shards.block_bytes if shards.store.remote else _LOCAL_READ
    most_bytes = min(most_bytes, _BYTES_IN_FLIGHT // concurrency)
    if side == "shards" and not case.random:
        # More tasks only even out the decoding, and each remote one costs a round trip.
        rounds = 1 if not case.decode else 2 if part.sample.remote(side) else _TASKS_A_WORKER
        even = stored // (concurrency * rounds)
        size = min(max(even, 1 if case.decode else _SMALLEST_READ), most_bytes)
        return [
            Task("block", [rows.index.shard, block.start, block.stop], case.decode)
            for rows, count in part.runs
            for block in rows.index.blocks(size, 0, count)
        ]
    items: list[Any] = part.files() if side == "raw" else part.places()
    even = len(items) // (concurrency * _TASKS_A_WORKER)
    step = max(1, min(even, BATCH_SIZE, most_bytes * len(items) // stored))
    return [
        Task("files" if side == "raw" else "records", items[first : first + step], case.decode)
        for first in range(0, len(items), step)
    ]


class Fetcher:
    """Does tasks. Shards go through the library's own reader, which checks every record's CRC."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        shards = sample.shards
        self._range_reader: Callable[[int], Callable[[int, int], bytes]] = cache(
            lambda shard: shards.store.range_reader(shards.name(shard))
        )
        # Off the clock, like the listing of the raw files.
        for shard in sample.rows:
            shards.index(shard)
        Image.init()

    def __call__(self, task: Task) -> list[bytes]:
        images = self._read(task)
        if task.decode:
            for data in images:
                _decode(data)
        return images

    def _read(self, task: Task) -> list[bytes]:
        shards = self._sample.shards
        if task.kind == "files":
            return self._sample.originals.read(task.items)
        if task.kind == "records":
            return [shards.record(shard, row).image for shard, row in task.items]
        shard, start, stop = task.items
        block = Block(self._sample.rows[shard].index, start, stop)
        data = self._range_reader(shard)(block.rows.offset[start], block.nbytes)
        return [record.image for record in shards.parse(block, data)]


def _decode(data: bytes) -> None:
    # A raw file that packing mended, or a record under `--check header`, may not decode. It has
    # cost what it would cost a trainer that skips it.
    with suppress(Exception), Image.open(io.BytesIO(data)) as image:
        image.load()
