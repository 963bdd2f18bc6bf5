"""`shardkit.pack` of a folder whose listing is invented, stopped once its plan is stored.

python -m benchmarks.scale.invented FOLDER COUNT

Only the disk's listing is replaced, so this runs with any release. Importing the module does that,
and a worker imports it as it receives a `Stretch`.
"""

from __future__ import annotations

import json
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import shardkit
from benchmarks.peers.common import PROCESSES
from shardkit.progress import Progress
from shardkit.storage import Access, listing, open_store

_CLASSES = 1_000
_ROWS_PER_BATCH = 62_500
_MEAN_BYTES = 110_000
_SIGMA = 1.2  # log-normal: a median of 54 KB, and one file in a million above 16 MB


class Stretch(NamedTuple):
    number: int
    stretches: int
    count: int


def scan(_: object, part: Stretch) -> Iterator[pa.RecordBatch]:
    """Yield ImageNet-like names, such as n00000042/n00000042_0123456789.JPEG.

    As in a real listing, a folder's files come together and in no order.
    """
    for start in range(0, part.count, _ROWS_PER_BATCH)[part.number :: part.stretches]:
        numbers = np.arange(start, min(part.count, start + _ROWS_PER_BATCH))
        random, folder = np.random.default_rng(start), _digits(numbers * _CLASSES // part.count, 8)
        file = _digits(numbers * 3**20 % 10**10, 10)  # coprime, so each name comes once
        names = pc.binary_join_element_wise("n", folder, "/n", folder, "_", file, ".JPEG", "")
        sizes = random.lognormal(np.log(_MEAN_BYTES) - _SIGMA**2 / 2, _SIGMA, len(numbers))
        versions = random.integers(16 * 10**17, 17 * 10**17, len(numbers))
        columns = [names, sizes.astype(np.int64) + 500, versions, pa.nulls(len(numbers))]
        yield pa.record_batch(columns, names=listing.SCHEMA.names).cast(listing.SCHEMA)


def _digits(numbers: np.ndarray, width: int) -> pa.Array:
    return pc.ascii_lpad(pa.array(numbers).cast(pa.string()), width, "0")


_Disk = type(open_store(".", Access()))
_Disk.scan = scan


class _Planned(Exception):
    pass


def plan(folder: Path, count: int) -> None:
    """Leave the plan in folder/dest, and in folder/result.json the stages' starts and the disk."""
    (source := folder / "source").mkdir(exist_ok=True)
    (source / "unlisted.jpg").touch()  # an empty source is refused before any listing
    started, starts, used = time.perf_counter(), {}, [shutil.disk_usage(folder).used]

    def stage(_: Progress, title: str, *args: object, **kwargs: object) -> None:
        starts[title] = time.perf_counter() - started
        if title == "Packing":
            raise _Planned

    _Disk.scan_parts = lambda _, __, parts: [Stretch(n, parts, count) for n in range(parts)]
    Progress.stage = stage
    Progress.advance = lambda *_: used.append(shutil.disk_usage(folder).used)
    with suppress(_Planned):
        shardkit.pack(source, folder / "dest", workers=PROCESSES)
    used.append(shutil.disk_usage(folder).used)
    (folder / "result.json").write_text(json.dumps({"starts": starts, "disk": max(used) - used[0]}))


if __name__ == "__main__":
    from benchmarks.scale import invented  # under its own name, which workers can import

    invented.plan(Path(sys.argv[1]), int(sys.argv[2]))
