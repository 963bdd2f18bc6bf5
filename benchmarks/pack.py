"""Packing, beside the peers: whole-process time with two workers and a warm source.

python -m benchmarks.pack [--rounds 3] [--sets photos] [--only default tf-decode] [--skip tfds]
"""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from functools import partial

from benchmarks import arguments, measure, sets, tables
from benchmarks.packers import PACKERS, pack_once
from shardkit.text import format_size

# Ours, the peer, how many times faster ours should be, and on which sets.
TARGETS = [
    ("default", "tf-decode", 2, sets.COUNTS),
    ("default", "tf-cheapest", 1, sets.COUNTS),
    ("default", "tfds", 1, sets.COUNTS),
    ("header", "tf", 2.5, sets.COUNTS),
    ("header", "litdata", 2.5, sets.COUNTS),
    ("header", "tar", 1, ["photos"]),
    ("direct", "beam", 5, ["thumbs"]),
    ("resize", "pillow", 1.5, ["photos"]),
]


def _disk(size: int) -> measure.Run:
    with measure.scratch() as folder:
        os.sync()
        return measure.call("peers.plain_write", "write", folder, size)


def compare(name: str, packers: Sequence[str], rounds: int, once: Collection[str]) -> None:
    files, size = sets.extent(name)
    entered = {p: partial(pack_once, p, name) for p in packers if name in PACKERS[p].sets}
    runs = measure.alternate(
        f"pack {name}", {**entered, "disk": partial(_disk, size)}, rounds, once
    )
    disk = runs.pop("disk", None)

    title = f"Pack {name}: {files:,} files, {format_size(size)}"
    tables.heading(title, "packer", "checks", "syncs", "images/s", *tables.COST)
    for key, its in runs.items():
        packer, rate = PACKERS[key], f"{files / measure.median(its):,.0f}"
        syncs = "yes" if packer.syncs else "no"
        tables.row(packer.title, packer.checks, syncs, rate, *tables.cost(its))
    if disk:
        tables.row("The disk alone, loop only", "nothing", "yes", "", *tables.cost(disk))

    tables.heading(f"Pack {name}: speed against the targets", *tables.TARGET)
    for ours, peer, target, names in TARGETS:
        if name in names and ours in runs and peer in runs:
            ratio = measure.median(runs[peer]) / measure.median(runs[ours])
            what = f"{PACKERS[ours].title} against {PACKERS[peer].title}"
            tables.at_least(what, ratio, target, "x")


def main() -> None:
    parser = arguments.parser(__doc__, PACKERS)
    parser.add_argument(
        "--once",
        nargs="*",
        choices=PACKERS,
        default=["array-record", "tfrecord", "webdataset", "lance", "mosaic"],
        help="run these in the first round only (default: those that no target depends on)",
    )
    given = parser.parse_args()
    for name in given.sets:
        compare(name, arguments.chosen(given), given.rounds, given.once)
    measure.finish()


if __name__ == "__main__":
    main()
