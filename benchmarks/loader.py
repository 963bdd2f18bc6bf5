"""The loader's rate, memory, share of the bytes, mixing and planning.

    python -m benchmarks.loader DATASET [--only memory rate bytes meta mixing get plan]

DATASET is on local disk, and is read with a warm page cache. Only the first three parts use it.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import shardkit
from shardkit.loading.epoch import Epoch
from shardkit.loading.records import Span
from shardkit.loading.state import Layout, State
from shardkit.text import format_size
from tests.support import inline
from tests.support.gcs_server import Faults, GcsServer

BATCH = 256
WINDOW_BYTES = 128_000_000  # half the default memory
START = State(seed=0, epoch=0, shuffle=True, window_bytes=WINDOW_BYTES)
Row = tuple[str, str, str, str]  # what, measured, against, result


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
    total = sum(shard.data.bytes for shard in split._shards.entries)
    for ranks in (max(1, round(total / 1e9)), 72, 1024):
        fetched = []
        for rank in range(0, ranks, -(-ranks // 128)):
            fresh = shardkit.open_dataset(split._store.url)[split.name]
            loader = fresh.loader(16, rank=rank, world_size=ranks, remainder="pad")
            for _ in loader:
                pass
            fetched.append(loader.stats.bytes * ranks / total)
        yield (
            f"Bytes read by each of {ranks:,} ranks, indexes included",
            f"at most {format_size(max(fetched) * total / ranks)}",
            f"a share of {format_size(total / ranks)}",
            f"mean {statistics.mean(fetched):.2f}x, most {max(fetched):.2f}x",
        )


def _tiny_jpeg() -> bytes:
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


_GROWTH = """
import psutil, shardkit, sys
loader = shardkit.open_dataset(sys.argv[1])["train"].loader(256, memory="256MB")
before = psutil.Process().memory_info().rss
print(max(psutil.Process().memory_info().rss for _ in loader) - before)
"""


def meta(_: shardkit.Split) -> Iterator[Row]:
    """Enough records for several windows, each with a list of 256 integers."""
    with tempfile.TemporaryDirectory() as folder:
        root, image, ids = Path(folder), _tiny_jpeg(), list(range(300, 556))
        with open(root / "rows.jsonl", "w") as rows:
            for n in range(200_000):
                (root / f"{n}.jpg").write_bytes(image)
                print(json.dumps({"path": f"{n}.jpg", "label": "a", "ids": ids}), file=rows)
        shardkit.pack(root / "rows.jsonl", root / ".shards", check="header")
        grown = int(subprocess.check_output([sys.executable, "-c", _GROWTH, root / ".shards"]))
    what = "Growth of the process in an epoch of records with 256 integers each"
    yield what, format_size(grown), "memory=256MB", f"{grown / 256e6:.2f}x"


def mixing(_: shardkit.Split) -> Iterator[Row]:
    """Simulated: 600,000 images of 3 KB, then an append of 60,000 in new classes."""
    spans = [Span(40_000, 120_000_000)] * 15 + [Span(60_000, 180_000_000, 1)]

    def described(batches: Any) -> str:
        new = (batches >= 600_000).sum(axis=-1)  # by rank and step
        return f"{(new == 0).mean(axis=1).max():.1%} without, {new.mean():.1f} ± {new.std():.1f}"

    def neighbours(batches: Any) -> str:
        """How often two records of a batch lie within a block of each other in storage."""
        some = batches.reshape(-1, BATCH)[::20]
        near = (np.abs(some[:, :, None] - some[:, None, :]) < 1333).sum(axis=(1, 2)) - BATCH
        return f"{near.mean() / BATCH / (BATCH - 1):.1%}"

    for ranks in (1, 64):
        made = {}
        for version in (1, 2):
            epoch = Epoch(spans, replace(START, format=version), Layout(ranks, BATCH), pad=False)
            shares = [np.concatenate([w.numbers for w in epoch.windows(r)]) for r in range(ranks)]
            made[version] = np.reshape(shares, (ranks, -1, BATCH))
        true = np.random.default_rng(0).permutation(660_000)[: made[2].size].reshape(made[2].shape)
        for what, figure in (
            ("steps without an appended record on the worst rank; appended a step", described),
            ("pairs in a batch that are neighbours in storage", neighbours),
        ):
            against = f"true shuffle {figure(true)}; 1.0.0 {figure(made[1])}"
            yield f"{ranks} ranks (simulated), {what}", figure(made[2]), against, ""


def first_get(_: shardkit.Split) -> Iterator[Row]:
    latency = 0.1
    with tempfile.TemporaryDirectory() as folder, GcsServer() as server:
        source, dest = Path(folder, "source"), Path(folder, "shards")
        for n in range(111):
            for name in "az":
                (source / name).mkdir(parents=True, exist_ok=True)
                (source / name / f"{n}.jpg").write_bytes(_tiny_jpeg())
            inline.pack(source, dest, append=n > 0)
        server.make_bucket("bucket", folder=dest)
        os.environ.update(server.environment())
        train = shardkit.open_dataset("gs://bucket", anonymous=True)["train"]
        server.log.clear()
        server.faults, start = Faults(latency=latency), time.perf_counter()
        assert train.get("a/99.jpg")
        seconds, requests = time.perf_counter() - start, len(server.log)
    yield (
        "First `get` after 110 appends, simulated 100 ms bucket",
        f"{seconds:.2f} s",
        f"{requests} requests",
        f"the time of {seconds / latency:.0f} round trips",
    )


def plan(_: shardkit.Split) -> Iterator[Row]:
    """Simulated: a manifest of 10,000 shards from three commits, and log-normal record sizes."""
    per_shard, ranks = 7300, 1024
    means = np.repeat([100_000, 120_000, 900_000], [7000, 2900, 100])
    shards = [Span(per_shard, per_shard * mean, mean) for mean in means.tolist()]
    factors = np.random.default_rng(0).lognormal(-0.5, 1.0, 1_000_003)
    for name, state, world in (
        ("1,024 ranks", START, ranks),
        ("1,024 ranks resumed as 1,000", START.after(Layout(ranks, BATCH), 101), 1000),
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
    "meta": meta,
    "mixing": mixing,
    "get": first_get,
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
