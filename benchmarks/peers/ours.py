"""shardkit's readers, in the same loops as the peers'."""

from __future__ import annotations

import time

import shardkit
import shardkit.reading.shards  # or the first record would pay for the import, unlike a peer's
from benchmarks.peers import common


def iterate(dest: str) -> dict[str, float]:
    return common.timed(record.image for record in shardkit.open_dataset(dest)["train"])


def load(dest: str) -> dict[str, float]:
    batches = shardkit.open_dataset(dest)["train"].loader(64, remainder="pad")
    return common.timed(image for batch in batches for image in batch.images)


def pick(dest: str) -> dict[str, float]:
    train = shardkit.open_dataset(dest)["train"]
    return common.timed(train[at].image for at in common.random_positions(len(train)))


def verify(dest: str) -> dict[str, float]:
    check = shardkit.verify
    started = time.perf_counter()
    if not check(dest).ok:
        raise SystemExit(f"{dest} is damaged.")
    return {"seconds": time.perf_counter() - started}
