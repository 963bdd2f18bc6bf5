"""One timed pass over some images, and the proof that it delivered them.

A `Reader` knows how one framework reads either side. A `Timer` has it prepare off the clock, drops
the files from the page cache, takes batches as fast as they come, and then checks them.
"""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from shardkit.bench.cases import BATCH_SIZE, READERS, SIDE_NAMES, SIDES, Case, Side
from shardkit.bench.eviction import Evictor
from shardkit.bench.sample import Part, Sample
from shardkit.errors import ShardkitError, StorageError


class Delivery(NamedTuple):
    """Some images: a list of encoded ones, or an array of decoded ones and what they are."""

    images: Any
    names: Sequence[str | int] = ()  # the keys of records, or places in `Part.files`


Stream = Generator[Delivery]


class CannotRun(Exception):
    """A reader cannot do a case, through no fault of the data. Its arguments are who and why."""


class Reader(ABC):
    name: str
    version: str

    def __init__(self, sample: Sample, image_size: int) -> None:
        self.sample, self.image_size = sample, image_size

    @abstractmethod
    def title(self, case: Case, side: Side) -> str:
        """Name the pipeline as its users would."""

    @abstractmethod
    def raw_levels(self, case: Case) -> list[int]:
        """Return the concurrencies that are worth trying on raw files."""

    @abstractmethod
    def prepare(self, case: Case, side: Side, part: Part, concurrency: int) -> Stream:
        """Set up, and read nothing yet. The stream yields each image of `part` once."""

    def worker_cpu(self) -> float:
        """Return the CPU seconds that other processes have spent for this reader."""
        return 0.0

    def loader_options(self, case: Case) -> dict[str, Any]:
        """Return what any of shardkit's loaders takes to give every record once."""
        options = {"batch_size": BATCH_SIZE, "rank": 0, "world_size": 1, "remainder": "pad"}
        pixels = {"image_size": self.image_size, "crop": "random", "flip": True}
        return options | pixels if case.decode else options


def task_size(images: int, workers: int) -> int:
    """Return a batch, or less where a short trial would otherwise leave workers with none."""
    return max(1, min(BATCH_SIZE, images // (4 * workers)))


@dataclass(frozen=True, kw_only=True)
class Trial:
    side: Side
    reader: str
    pipeline: str
    concurrency: int
    images: int
    bytes: int  # of the encoded images
    seconds: float
    cpu_seconds: float
    first_batch_seconds: float
    waits: list[float]  # seconds, for each full batch after the first
    evicted: bool | None  # whether eviction was confirmed; None where none was tried
    eviction_seconds: float
    setup_seconds: float  # starting workers, building a graph, checking the images

    @property
    def rate(self) -> float:
        return self.images / self.seconds

    @property
    def cost(self) -> float:
        """The seconds that it took out of the budget."""
        return self.seconds + self.eviction_seconds + self.setup_seconds


class Timer:
    """Runs one reader's trials."""

    def __init__(self, reader: Reader, clock: Callable[[], float] = time.perf_counter) -> None:
        self.reader = reader
        self._clock = clock
        self._evictors = {side: Evictor() for side in SIDES}

    def version(self) -> str:
        return self.reader.version

    def raw_levels(self, case: Case) -> list[int]:
        return self.reader.raw_levels(case)

    def trial(self, case: Case, side: Side, count: int, concurrency: int) -> Trial:
        """Raises a ShardkitError unless the reader delivered exactly the images it was to read."""
        part = self.reader.sample.take(count)
        try:
            return self._measure(case, side, part, concurrency)
        except (_Wrong, StorageError):
            _blame_the_data(side, part)
            raise
        except Exception as error:
            _blame_the_data(side, part)
            if not case.decode:
                raise
            # Such as a format that TensorFlow lacks, or an image that `--check header` let in.
            last_line = str(error).strip().rpartition("\n")[2][:200]
            reason = f"it cannot decode the {SIDE_NAMES[side]}: {last_line}"
            raise CannotRun(self.reader.name, reason) from error

    def _measure(self, case: Case, side: Side, part: Part, concurrency: int) -> Trial:
        clock, size = self._clock, 0
        seen: list[Any] = []  # the names of decoded images, or the hashes of encoded ones
        ready: list[float] = []
        began = clock()
        with closing(self.reader.prepare(case, side, part, concurrency)) as stream:
            prepared = clock()
            evicted = self._evict(side, part)
            cpu, started = self._cpu(), clock()
            for images, names in stream:
                if case.decode:
                    self._check_form(images, len(names))
                    seen += names
                else:
                    seen += map(xxh3_128_digest, images)
                    size += sum(map(len, images))
                ready += [clock()] * (len(seen) // BATCH_SIZE - len(ready))
            ended, cpu = clock(), self._cpu() - cpu
        self._check_all_came(case, side, part, seen)
        return Trial(
            side=side,
            reader=self.reader.name,
            pipeline=self.reader.title(case, side),
            concurrency=concurrency,
            images=len(seen),
            bytes=size or part.image_bytes(side),
            seconds=ended - started,
            cpu_seconds=cpu,
            first_batch_seconds=(ready[0] if ready else ended) - started,
            waits=[round(later - earlier, 7) for earlier, later in pairwise(ready)],
            evicted=evicted,
            eviction_seconds=started - prepared,
            setup_seconds=prepared - began + clock() - ended,
        )

    def _check_form(self, images: Any, count: int) -> None:
        side, shape = self.reader.image_size, tuple(images.shape)
        if shape not in ((count, side, side, 3), (count, 3, side, side)) or (
            "uint8" not in str(images.dtype)
        ):
            raise self._wrong(f"gave a batch of {images.dtype} with the shape {shape}")

    def _check_all_came(self, case: Case, side: Side, part: Part, seen: list[Any]) -> None:
        if case.decode:
            expected = Counter(range(len(part)) if side == "raw" else part.keys())
            missing = (expected - Counter(seen)).total()
        else:
            missing = part.missing(side, seen)
        if missing or len(seen) != len(part):
            raise self._wrong(
                f"was asked for {len(part):,} images from {SIDE_NAMES[side]}, delivered "
                f"{len(seen):,} and missed {missing:,}"
            )

    def _wrong(self, fault: str) -> _Wrong:
        return _Wrong(
            f"The {READERS[self.reader.name]} reader {fault}, so its times mean nothing. "
            "Leave it out with --readers."
        )

    def _evict(self, side: Side, part: Part) -> bool | None:
        if part.sample.remote(side):
            return None
        spans = [(os.fsencode(path), size) for path, size in part.spans()]
        return self._evictors[side].evict(part.files() if side == "raw" else spans)

    def _cpu(self) -> float:
        return time.process_time() + self.reader.worker_cpu()


class _Wrong(ShardkitError):
    """A reader delivered something other than what was asked."""


def _blame_the_data(side: Side, part: Part) -> None:
    """Raise the error that names the file at fault, if one is. Frameworks' own errors do not."""
    (part.sample.check_source if side == "raw" else part.sample.check_shards)(part)
