"""Views: reading from a simulated bucket, choosing among ten million records, and --update.

python -m benchmarks.views [--only bucket large update] [--records 10000000]
"""

from __future__ import annotations

import argparse
import os
import pickle
import resource
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from google_crc32c import value as crc32c

import shardkit
from benchmarks import measure, sets
from benchmarks.peers.common import SHARD_BYTES
from shardkit.format import index, keys, layout
from shardkit.format.manifest import Checksum, KeyTable, Manifest, Shard
from shardkit.text import format_size
from tests.support.gcs_server import ServerProcess
from tests.support.sources import write_tree

LATENCY = 0.02
BATCH = 64
ROUNDS = 5
SHARD_RECORDS = 10_000
RECORD_BYTES = 12_800
Row = tuple[str, str, str]  # what, measured, target


def medians(ways: dict[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(results[name] for results in rounds) for name in ways}


def halves(source: Path, folder: Path) -> dict[str, Path]:
    """Pack a dataset as two, so that a mix of them has the same work to do as the one."""
    packed = {name: folder / name for name in ("first", "second")}
    train = shardkit.open_dataset(source)["train"]
    for half, dest in zip(train.fold(0, of=2), packed.values(), strict=True):
        shardkit.pack(half, dest, shard_size=SHARD_BYTES)
    return packed


def bucket(given: argparse.Namespace) -> Iterator[Row]:
    def opened(name: str = "photos") -> shardkit.Split:
        return shardkit.open_dataset(f"gs://{name}")["train"]

    def part(share: float, name: str = "photos") -> shardkit.Split:
        split = opened(name)
        return split.select(np.random.default_rng(0).random(len(split)) < share)

    def rate(make: Callable[[], shardkit.Split]) -> float:
        """Return records a second over a whole epoch, from a cold start."""
        loader, started = make().loader(BATCH), time.perf_counter()
        return sum(map(len, loader)) / (time.perf_counter() - started)

    def mixed(weights: list[float] | None) -> shardkit.Split:
        return shardkit.mix([opened("first"), opened("second")], weights)

    folders = {name: sets.packed(name) for name in ("photos", "thumbs")}
    with (
        measure.scratch() as scratch,
        ServerProcess(folders | halves(folders["photos"], scratch), latency=LATENCY) as server,
        patch.dict(os.environ, server.environment()),
    ):
        measure.warm(folders["photos"])
        measure.warm(scratch)
        views: dict[str, Callable[[], shardkit.Split]] = {
            "all": opened,
            "A 50% view of photos": partial(part, 0.5),
            "A mix of its halves, packed as two datasets": partial(mixed, None),
            "The same, 0.7 to 0.3": partial(mixed, [0.7, 0.3]),
        }
        rates = medians({name: partial(rate, make) for name, make in views.items()})
        whole = rates.pop("all")
        for (name, found), target in zip(rates.items(), ("45%", "90%", "90%"), strict=True):
            yield name, f"{found:,.0f} records/s, {found / whole:.0%} of {whole:,.0f}", target
        for name in folders:
            loader = part(0.01, name).loader(BATCH, remainder="pad")
            own = sum(len(b.images[row]) for b in loader for row in np.flatnonzero(b.valid))
            fetched = f"{loader.stats.bytes / own:.2f}x its {format_size(own)}, indexes included"
            yield f"Fetched for a 1% view of {name}", fetched, "at most 3x"


def simulate(location: str, count: int) -> None:
    """Write the indexes and key table of `count` records with two meta columns, and no shard."""
    folder = Path(location)
    write_tree(folder / "seed", ["cat/1.jpg"])
    measure.shardkit("pack", folder / "seed", dest := folder / "large")
    manifest = Manifest.decode((dest / layout.MANIFEST).read_bytes(), "the seed")
    count -= count % SHARD_RECORDS
    order = np.random.default_rng(0).permutation(count).reshape(-1, SHARD_RECORDS)
    shard_of = np.empty(count, np.int32)
    shard_of[order] = np.arange(len(order))[:, None]

    def names(numbers: np.ndarray) -> pa.Array:
        digits = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 9, "0")
        return pc.binary_join_element_wise("photos/by-id/", digits, ".jpg", "")

    def checksum(data: bytes) -> Checksum:
        return Checksum(len(data), crc32c(data))

    shards, starts = [], np.arange(SHARD_RECORDS) * RECORD_BYTES
    for number, records in enumerate(order):
        same = partial(np.full, SHARD_RECORDS)
        places = starts, same(RECORD_BYTES), starts + 100, same(RECORD_BYTES - 400)
        hashes = pa.repeat(bytes(16), SHARD_RECORDS)
        nothing = pa.nulls(SHARD_RECORDS)
        columns = names(records), records % 1000, *places, 200 + records % 300, same(256), records
        table = pa.table([*columns, hashes, nothing, nothing], index.SCHEMA.names)
        path = dest / layout.index_name("train", number)
        pq.write_table(table.cast(index.SCHEMA), path, **index.PARQUET_OPTIONS)
        data = Checksum(SHARD_RECORDS * RECORD_BYTES, int(records[-1]))
        shards.append(Shard(SHARD_RECORDS, data, checksum(path.read_bytes()), Checksum(0, 0)))

    meta, numbers, path = (
        {"score": "float", "site": "int"},
        np.arange(count),
        dest / layout.keys_name(1),
    )
    rows = {"key": names(numbers).cast(pa.large_string()), "split": pa.repeat("train", count)}
    rows |= {"shard": shard_of, "meta/score": numbers % 97 / 97, "meta/site": numbers % 13}
    pq.write_table(pa.table(rows), path, row_group_size=keys.ROWS_PER_GROUP, compression="zstd")
    stored = path.read_bytes()
    footer = stored[-8 - int.from_bytes(stored[-8:-4], "little") :]
    commit = replace(
        manifest.commits[0],
        keys=(KeyTable(checksum(stored), checksum(footer)),),
        shards={"train": len(shards)},
        class_count=1000,
        meta_count=len(meta),
    )
    classes = [f"class {number}" for number in range(1000)]
    whole = replace(
        manifest, classes=classes, meta=meta, commits=[commit], splits={"train": shards}
    )
    (dest / layout.MANIFEST).write_bytes(whole.encode())


def choose(dest: str) -> dict[str, float]:
    """Runs in a process of its own, whose peak memory is the figure."""
    started = time.perf_counter()
    train = shardkit.open_dataset(dest)["train"]
    table = train.table()
    view = train.select(pc.less(table["score"], 0.5))
    seconds = time.perf_counter() - started
    number = int(table["key"][-1].as_py()[-13:-4])
    measure.expect("the last record's site", table["site"][-1].as_py(), number % 13)
    return {
        "seconds": seconds,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "each": len(pickle.dumps(view)) / len(view),
    }


def large(given: argparse.Namespace) -> Iterator[Row]:
    with measure.scratch() as folder:
        measure.call("views", "simulate", folder, given.records)
        found = measure.call("views", "choose", folder / "large").result
    yield (
        f"table() and select, {given.records:,} records with two meta columns",
        f"{found['seconds']:.1f} s, {format_size(found['peak'])}",
        "10 s, 2 GB",
    )
    yield (
        "That view, as a worker gets it",
        f"{found['each']:.1f} bytes a chosen record",
        "at most 8",
    )


def update(given: argparse.Namespace) -> Iterator[Row]:
    source = sets.packed("photos")
    train = shardkit.open_dataset(source)["train"]
    measure.warm(source)
    measure.warm(sets.source("photos"))
    with measure.scratch() as folder:
        rows = (
            f"{key},{train.classes[0]},true\n" for key in train.table()["key"].to_pylist()[::10]
        )
        (folder / "fixes.csv").write_text("key,label,checked\n" + "".join(rows))

        def seconds(origin: Path, *flags: object) -> float:
            started = time.perf_counter()
            measure.shardkit("pack", origin, folder / "new", *flags)
            taken = time.perf_counter() - started
            shutil.rmtree(folder / "new")
            return taken

        found = medians(
            {
                "update": partial(seconds, source, "--update", folder / "fixes.csv"),
                "files": partial(seconds, sets.source("photos"), "--check", "header"),
                "repack": partial(seconds, source, "--check", "header"),
            }
        )
    yield (
        "pack --update of a tenth of photos",
        f"{found['update']:.2f} s",
        f"--check header: {found['files']:.2f} s from files, {found['repack']:.2f} s from shards",
    )


def main() -> None:
    parts = {"bucket": bucket, "large": large, "update": update}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--records", type=int, default=10_000_000)
    given = parser.parse_args()
    print("| what | measured | target |\n|---|---|---|")
    for name in given.only:
        for row in parts[name](given):
            print("|", " | ".join(row), "|", flush=True)
    measure.finish()


if __name__ == "__main__":
    main()
