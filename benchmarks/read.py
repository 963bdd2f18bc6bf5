"""Reading the encoded images, beside the peers. Only the loop is timed, in a new process each run.

python -m benchmarks.read [--rounds 3] [--sets photos] [--only warm cold random] [--readers ...]
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import arguments, measure, packers, sets, tables
from benchmarks.measure import Run
from benchmarks.peers.common import RANDOM_READS
from shardkit.text import format_size


class Reader(NamedTuple):
    module: str
    checks: str
    environment: str | None = None
    packer: str | None = None  # whose output it reads


READERS = {
    "shardkit": Reader("ours", "CRC32C"),
    "tf.data": Reader("tf_script", "CRC32C", "tensorflow", "tf"),
    "ArrayRecord": Reader("array_records", "HighwayHash", "array_record", "array-record"),
    "tfrecord": Reader("tfrecord_package", "nothing", "tfrecord", "tf"),
    "litdata": Reader("litdata_chunks", "nothing", "litdata", "litdata"),
    "webdataset": Reader("webdataset_tars", "nothing", "webdataset", "webdataset"),
    "Lance": Reader("lance_table", "nothing", "lance", "lance"),
    "Mosaic": Reader("mosaic_shards", "nothing", "mosaic", "mosaic"),
}

# The module, the function and its further arguments. The faster plain read is the limit.
_PLAIN = {
    "plain read, 1 thread": ("peers.plain_read", "iterate", 1),
    "plain read, 4 threads": ("peers.plain_read", "iterate", 4),
}
_COLD = {
    "shuffled loader": ("peers.ours", "load"),
    "iteration": ("peers.ours", "iterate"),
    "verify": ("peers.ours", "verify"),
    **_PLAIN,
}
_RAW_THREADS = {f"raw files, shuffled, {threads} threads": threads for threads in (8, 32)}
_COLD_TARGETS = {"shuffled loader": 80, "iteration": 80, "verify": 70}


def warm(name: str, rounds: int, readers: Collection[str]) -> None:
    files, size = sets.extent(name)

    def iterate(reader: str) -> Run:
        run = _read_warm(READERS[reader], "iterate", name)
        measure.expect("records", run.result["records"], files)
        measure.expect("bytes", run.result["bytes"], size)
        return run

    title = f"Iterate {name}, warm"
    runs = measure.alternate(title, {r: partial(iterate, r) for r in readers}, rounds)
    _compare(title, runs, files)


def at_random(name: str, rounds: int, readers: Collection[str]) -> None:
    title = f"{RANDOM_READS:,} random reads of {name}, warm"
    able = [
        reader for reader in readers if reader in ("shardkit", "ArrayRecord", "Lance", "Mosaic")
    ]
    entered = {reader: partial(_read_warm, READERS[reader], "pick", name) for reader in able}
    _compare(title, measure.alternate(title, entered, rounds), RANDOM_READS)


def _read_warm(reader: Reader, function: str, name: str) -> Run:
    dest = packers.output(reader.packer, name) if reader.packer else sets.packed(name)
    measure.warm(dest)
    return measure.call(f"peers.{reader.module}", function, dest, peer=reader.environment)


def _compare(title: str, runs: Mapping[str, Sequence[Run]], records: int) -> None:
    tables.heading(title, "reader", "checks", "records/s", *tables.COST)
    times = {reader: measure.median(its) for reader, its in runs.items()}
    for reader, its in runs.items():
        rate = f"{records / times[reader]:,.0f}"
        tables.row(reader, READERS[reader].checks, rate, *tables.cost(its))
    if (ours := times.pop("shardkit", None)) and times:
        fastest = min(times, key=times.__getitem__)
        tables.heading(f"{title}: speed against the target", *tables.TARGET)
        tables.at_least(f"against the fastest peer, {fastest}", times[fastest] / ours, 1.5, "x")


def cold(name: str, rounds: int, readers: Collection[str]) -> None:
    dest, size = sets.packed(name), sets.extent(name).bytes

    def read(folder: Path, module: str, function: str, *more: object) -> Run:
        measure.evict(folder)
        run = measure.call(module, function, folder, *more)
        if run.disk_bytes < 0.95 * size:
            raise measure.Failed(f"only {format_size(run.disk_bytes)} came from the disk")
        return run

    title = f"Read {name}, cold"
    entered = {work: partial(read, dest, *how) for work, how in _COLD.items()}
    raw = partial(read, sets.source(name), "peers.plain_read", "shuffled_files")
    entered |= {work: partial(raw, threads) for work, threads in _RAW_THREADS.items()}
    # In a virtual machine, the cost of filling the page cache depends on what ran just before.
    runs = measure.alternate(title, entered, rounds, shuffle=True)
    times = {work: measure.median(its) for work, its in runs.items()}
    limit = min((times[work] for work in _PLAIN if work in times), default=float("nan"))
    tables.heading(title, "work", "rate", "of a plain read", *tables.COST)
    for work, its in runs.items():
        rate = f"{format_size(size / times[work])}/s"
        tables.row(work, rate, f"{limit / times[work]:.0%}", *tables.cost(its))
    if name == "photos":
        tables.heading(f"{title}: speed against the targets", *tables.TARGET)
        for work, target in _COLD_TARGETS.items():
            if work in times:
                share = 100 * limit / times[work]
                tables.at_least(f"{work} against the faster plain read", share, target, "%")
        gain = min(times[work] for work in _RAW_THREADS) / times["shuffled loader"]
        tables.at_least("shuffled loader against the faster reader of raw files", gain, 1, "x")


def main() -> None:
    parts = {"warm": warm, "cold": cold, "random": at_random}
    parser = arguments.parser(__doc__, parts)
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    given = parser.parse_args()
    for name in given.sets:
        for part in arguments.chosen(given):
            parts[part](name, given.rounds, given.readers)
    measure.finish()


if __name__ == "__main__":
    main()
