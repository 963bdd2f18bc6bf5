"""What runs in a new interpreter and must pay for shardkit's imports, so imports nothing early."""

from __future__ import annotations

import resource
import time
from pathlib import Path

from benchmarks.peers import common


def open_dataset(dest: str) -> dict[str, float]:
    started = time.perf_counter()
    import shardkit

    records = len(shardkit.open_dataset(dest)["train"])
    return {"seconds": time.perf_counter() - started, "records": records}


def start_epoch(dest: str, rank: int, ranks: int) -> dict[str, float]:
    import shardkit

    train, started = shardkit.open_dataset(dest)["train"], time.perf_counter()
    batch = next(iter(train.loader(256, rank=rank, world_size=ranks)))
    return {"seconds": time.perf_counter() - started, "records": len(batch.images)}


def get_keys(dest: str, key_file: str) -> dict[str, float]:
    first, *later = Path(key_file).read_text().split()
    half = len(later) // 2
    times, started = {}, time.perf_counter()
    import shardkit

    train = shardkit.open_dataset(dest)["train"]
    for part, keys in (("seconds", [first]), ("next", later[:half]), ("last", later[half:])):
        for key in keys:
            record = train.get(key)
            if record is None or record.key != key:
                raise SystemExit(f"get({key!r}) gave {record}")
        times[part], started = time.perf_counter() - started, time.perf_counter()
    return times


def pick(dest: str, open_files: int, cache_bytes: int | None) -> dict[str, float]:
    """Read at random under a limit on open files, and weigh the indexes left in the cache."""
    import shardkit
    from shardkit.reading import shards

    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    shards.INDEX_CACHE_BYTES = cache_bytes or shards.INDEX_CACHE_BYTES
    train = shardkit.open_dataset(dest)["train"]
    result = common.timed(train[at].image for at in common.random_positions(len(train)))
    held = filter(None, map(train._shards._indexes.get, range(len(train._shards.entries))))
    cached = sum(index.nbytes for index in held)
    return {**result, "cached": cached, "bound": shards.INDEX_CACHE_BYTES}
