"""Datasets of 10,000 and 100,000 shards: opening them, random access, and an epoch's start."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import shardkit
from benchmarks import measure, sets, tables
from benchmarks.peers.common import RANDOM_READS
from shardkit.format import layout
from shardkit.format.manifest import Manifest

_RANKS = 1024
_OPEN_FILES = 256
_SMALL_CACHE = 100_000  # these indexes are tiny, and would never fill the default cache


def report(given: Namespace) -> None:
    count, dest = sets.scaled(10_000), sets.work() / "outputs/thumbs/many-shards"
    if not (dest / "manifest.json").exists():
        measure.note(f"Packing thumbs into {count:,} shards")
        shardkit.pack(sets.source("thumbs"), dest, num_shards=count, check="header", restart=True)
    measure.warm(dest)

    fresh = partial(measure.call, "scale.fresh")
    opening = "import and `open_dataset`"
    reads = f"{RANDOM_READS:,} random reads, `ulimit -n {_OPEN_FILES}`"
    entered = {
        opening: partial(fresh, "open_dataset", dest),
        "`shardkit info`, whole process": partial(measure.shardkit, "info", dest),
        reads: partial(fresh, "pick", dest, _OPEN_FILES, None),
        f"{reads}, small cache": partial(fresh, "pick", dest, _OPEN_FILES, _SMALL_CACHE),
    }
    title = f"A dataset of {count:,} shards"
    runs = measure.alternate(title, entered, given.rounds)
    _costs_then_targets(title, runs)
    for work, its in runs.items():
        if work == opening:
            tables.at_most(work, measure.median(its), 0.2, " s")
        elif bound := its[0].result.get("bound"):
            tables.at_most(
                f"indexes held after {work}", its[0].result["cached"] / 1e6, bound / 1e6, " MB"
            )


def _costs_then_targets(title: str, runs: dict[str, list[measure.Run]]) -> None:
    tables.heading(title, "work", *tables.COST)
    for work, its in runs.items():
        tables.row(work, *tables.cost(its))
    tables.heading(f"{title}: the targets", *tables.TARGET)


def simulated(given: Namespace) -> None:
    """A billion records: 100,000 links to one real shard of 10,000 thumbnails, and its index."""
    count, records = 100_000, 10_000
    with measure.scratch() as folder:
        dest, fresh = _linked(folder, count, records), partial(measure.call, "scale.fresh")
        entered = {
            "import and `open_dataset`": partial(fresh, "open_dataset", dest),
            f"then the first batch of one of {_RANKS:,} ranks": partial(
                fresh, "start_epoch", dest, _RANKS // 2, _RANKS
            ),
        }
        title = f"{count * records:,} records in {count:,} shards (simulated)"
        runs = measure.alternate(title, entered, given.rounds)
    _costs_then_targets(title, runs)
    for work, its in runs.items():
        tables.at_most(work, measure.median(its), 2, " s")


def audit(given: Namespace) -> None:
    """The worst case for memory: all shards are one, so every record has many copies."""
    tables.heading("`audit` of copies of one shard (simulated)", "records", *tables.COST)
    for count in (400, 1_600):
        with measure.scratch() as folder:
            run = measure.call("scale.many_files", "audit", _linked(folder, count, 10_000))
        tables.row(f"{count * 10_000:,}", *tables.cost([run]))


def _linked(folder: Path, count: int, records: int) -> Path:
    thumbs = [path.read_bytes() for path in islice(sets.source("thumbs").glob("*/*"), 1_000)]
    sets.write_copies(folder / "source", thumbs, records, sets.CLASSES)
    shardkit.pack(folder / "source", dest := folder / "dest", num_shards=1)
    real = [dest / name for name in layout.shard_files("train", 0)[:2]]
    for number in range(1, count):
        for name, target in zip(layout.shard_files("train", number), real, strict=False):
            (dest / name).symlink_to(target)
    one = Manifest.decode((dest / layout.MANIFEST).read_bytes(), layout.MANIFEST)
    commits = [replace(one.commits[0], shards={"train": count})]
    many = replace(one, commits=commits, splits={"train": one.splits["train"] * count})
    (dest / layout.MANIFEST).write_bytes(many.encode())
    return dest
