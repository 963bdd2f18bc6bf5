"""Plain reads: the shards into one buffer, which is the limit for any reader, or the raw files."""

from __future__ import annotations

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.peers import common


def iterate(dest: str, threads: int) -> dict[str, float]:
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_read, common.shards(dest)))
    return {"seconds": time.perf_counter() - started}


def shuffled_files(source: str, threads: int) -> dict[str, float]:
    """Each thread has a share of the files, and drops each at once. Listing is not timed."""
    paths = [str(path) for path in Path(source).glob("*/*.jpg")]
    random.Random(0).shuffle(paths)

    def read_share(first: int) -> None:
        for path in paths[first::threads]:
            with open(path, "rb", 0) as file:
                file.read()

    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_share, range(threads)))
    return {"seconds": time.perf_counter() - started}


def _read(path: str) -> None:
    buffer = bytearray(1 << 20)
    with open(path, "rb", 0) as file:
        while file.readinto(buffer):
            pass
