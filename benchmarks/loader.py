"""The loader against plain iteration, its share of the bytes, and a hand-tuned tf.data pipeline.

    python -m benchmarks.loader DATASET [--only memory rate bytes tensorflow plan]

DATASET is on local disk, and is read with a warm page cache.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np
import psutil

import shardkit
from shardkit.format.manifest import Checksum, Shard
from shardkit.loading.epoch import Epoch, window_records
from shardkit.loading.state import Layout, State
from shardkit.reading.manifests import load_manifest
from shardkit.storage.excerpts import Excerpt, Parts
from shardkit.storage.local import LocalStore
from shardkit.text import format_size

BATCH = 256
WINDOW_BYTES = 128_000_000  # half the default memory
Row = tuple[str, str, str, str]  # what, measured, against, result


class CountingStore(LocalStore):
    """Counts the bytes of every shard and index that is read."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.sizes: list[int] = []

    def range_reader(self, name: str) -> Callable[[int, int], bytes]:
        read = super().range_reader(name)
        return lambda start, length: self._counted(read(start, length))

    def read_excerpts(
        self, excerpts: Iterable[Excerpt], *, ahead: int = 64 << 20
    ) -> Generator[Parts]:
        asked = list(excerpts)
        self.sizes += [excerpt.length for excerpt in asked]
        return super().read_excerpts(asked, ahead=ahead)

    def _counted(self, data: bytes) -> bytes:
        self.sizes.append(len(data))
        return data


def rates(passes: dict[str, Callable[[], float]], runs: int) -> dict[str, float]:
    """Return each one's median rate, from runs that alternate after one that warms up."""
    results = [{name: run() for name, run in passes.items()} for _ in range(runs + 1)][1:]
    return {name: statistics.median(result[name] for result in results) for name in passes}


def timed(batches: Iterable[Any], size: int) -> float:
    """Return records a second up to the last batch. tf.data can take a second more to close."""
    start, count = time.perf_counter(), 0
    for _ in batches:
        count += size
        last = time.perf_counter()
    return count / (last - start)


def rate(split: shardkit.Split) -> Iterator[Row]:
    def iterate() -> float:
        start = time.perf_counter()
        for _ in split:
            pass
        return len(split) / (time.perf_counter() - start)

    found = rates({"plain": iterate, "loader": lambda: timed(split.loader(BATCH), BATCH)}, 9)
    yield (
        "Shuffled loader, a whole epoch",
        f"{found['loader']:,.0f} records/s",
        f"{found['plain']:,.0f} for plain iteration",
        f"{found['loader'] / found['plain']:.0%} (target 70%)",
    )


def memory(split: shardkit.Split) -> Iterator[Row]:
    """Decoding starts many threads, and each epoch's windows may land in another's arena."""
    total = sum(shard.data.bytes for shard in split._shards.entries)
    ranks = max(1, total // (4 * WINDOW_BYTES))
    loader = split.loader(BATCH, rank=0, world_size=ranks, image_size=32, threads=6)
    peaks = []
    for epoch in range(6):
        loader.set_epoch(epoch)
        peaks.append(max(psutil.Process().memory_info().rss for _ in loader))
    yield (
        f"Peak memory of the process in {len(peaks)} decoded epochs",
        format_size(max(peaks)),
        f"{format_size(peaks[0])} in the first",
        f"{max(peaks) / peaks[0]:.2f}x",
    )


def bytes_read(split: shardkit.Split) -> Iterator[Row]:
    store = CountingStore(split._store.url)
    manifest = load_manifest(store)
    total = sum(shard.data.bytes for shard in manifest.splits[split.name])
    for ranks in (max(1, round(total / 1e9)), 72):
        most = 0
        for rank in range(ranks):
            store.sizes.clear()
            fresh = shardkit.Split(store, manifest, split.name)
            for _ in fresh.loader(BATCH, rank=rank, world_size=ranks, remainder="pad"):
                pass
            most = max(most, sum(store.sizes))
        yield (
            f"Most bytes read by one of {ranks} ranks, indexes included",
            format_size(most),
            f"a share of {format_size(total / ranks)}",
            f"{most * ranks / total:.2f}x" + " (target 1.2x)" * (total / ranks > 5e8),
        )


def tensorflow(split: shardkit.Split) -> Iterator[Row]:
    import tensorflow as tf

    shards, auto = split._shards, tf.data.AUTOTUNE
    paths = [shards.store.locate(shards.name(number)) for number in range(len(shards.entries))]
    features = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }

    def by_hand(cycle: int, block: int, buffer: int) -> Callable[[], float]:
        files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
        records = files.interleave(
            lambda path: tf.data.TFRecordDataset(path, buffer_size=buffer),
            cycle,
            block,
            num_parallel_calls=auto,
            deterministic=False,
        )
        shuffled = records.shuffle(window_records(shards.entries, WINDOW_BYTES))
        batches = shuffled.batch(BATCH, drop_remainder=True)
        parsed = batches.map(lambda batch: tf.io.parse_example(batch, features), auto)
        return lambda: timed(parsed.prefetch(auto), BATCH)

    tunings = [(16, 1, 256 << 10), (8, 64, 1 << 20), (4, 16, 0), (4, 256, 256 << 10)]
    best = max((by_hand(*tuning) for tuning in tunings), key=lambda run: max(run(), run()))
    ours = split.to_tf_dataset(BATCH)
    found = rates({"hand": best, "ours": lambda: timed(ours, BATCH)}, 15)
    yield (
        "`to_tf_dataset`",
        f"{found['ours']:,.0f} records/s",
        f"{found['hand']:,.0f} for the best of {len(tunings)} interleaves",
        f"{found['ours'] / found['hand']:.2f}x (target 1x)",
    )


def plan(_: shardkit.Split) -> Iterator[Row]:
    """Simulated: a manifest of 10,000 shards from three commits, and log-normal record sizes."""
    per_shard, ranks, none = 7300, 1024, Checksum(0, 0)
    means = np.repeat([100_000, 120_000, 900_000], [7000, 2900, 100])
    shards = [Shard(per_shard, Checksum(per_shard * m, 0), none, none) for m in means.tolist()]
    factors = np.random.default_rng(0).lognormal(-0.5, 1.0, 1_000_003)
    fresh = State(seed=0, epoch=0, shuffle=True, window_bytes=WINDOW_BYTES)
    for name, state, world in (
        ("1,024 ranks", fresh, ranks),
        ("1,024 ranks resumed as 1,000", fresh.after(Layout(ranks, BATCH), 101), 1000),
    ):
        slowest, loads = 0.0, np.zeros(world)
        for rank in range(0, world, 16):
            start = time.perf_counter()
            epoch = Epoch(shards, state, Layout(world, BATCH), pad=False)
            next(epoch.windows(rank))
            slowest = max(slowest, time.perf_counter() - start)
        share = np.arange(len(epoch) * BATCH)
        for rank in range(world):
            numbers = epoch._numbers(rank * len(share) + share)  # all of its windows at once
            loads[rank] = (means[numbers // per_shard] * factors[numbers % len(factors)]).sum()
        what = f"73 million records, {name} (simulated)"
        yield f"{what}: slowest plan", f"{slowest:.3f} s", "", "target 1 s"
        yield (
            f"{what}: bytes per rank",
            f"at most {format_size(loads.max())}",
            f"at least {format_size(loads.min())}",
            f"{loads.max() / loads.min() - 1:.1%} apart (target 5%)",
        )


PARTS = {
    "memory": memory,
    "rate": rate,
    "bytes": bytes_read,
    "tensorflow": tensorflow,
    "plan": plan,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    split = max(shardkit.open_dataset(args.dataset).values(), key=len)
    if split._store.remote or len(split) < BATCH:
        parser.error(f"give a dataset on local disk with at least {BATCH} records")
    print("| What | Measured | Against | Result |\n|---|---|---|---|")
    for part in args.only:
        for row in PARTS[part](split):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
