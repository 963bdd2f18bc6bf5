"""Packing an archive of thumbnails against unpacking it first, and memory against a folder.

python -m benchmarks.archives [--rounds 3] [--only speed memory] [--kinds zip tar tar.gz]
                              [--checks decode header]

Needs the programs tar, zip and unzip. Both sides must give the same shards.
"""

from __future__ import annotations

import io
import os
import shutil
import subprocess
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from PIL import Image

from benchmarks import arguments, measure, sets, tables
from benchmarks.measure import Run
from benchmarks.packers import pack_with_shardkit, shardkit_records
from shardkit.reading.manifests import load_manifest
from shardkit.storage import Access, open_store
from shardkit.text import format_size

TARGETS = {"zip": 2, "tar": 2, "tar.gz": 1.3}

_MAKE = {
    "zip": "zip -qr {} .",
    "tar": "tar --hard-dereference -cf {} .",
    "tar.gz": "tar --hard-dereference -czf {} .",
}
_MANY, _CLASSES = 2_000_000, 1_000


def _archive(folder: Path, kind: str) -> Path:
    """Return an archive of a folder, which is made once."""
    path = sets.work() / f"outputs/thumbs/{folder.name}.{kind}"
    if not path.exists():
        measure.note(f"Making {path.name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partly = path.with_name(f"partly-{path.name}")
        partly.unlink(missing_ok=True)
        subprocess.run([w.format(partly) for w in _MAKE[kind].split()], cwd=folder, check=True)
        partly.rename(path)
    return path


def _pack(source: Path, check: str, count: int) -> Run:
    with measure.scratch() as folder:
        run = pack_with_shardkit(source, folder / "dest", "--check", check)
        measure.expect("records", shardkit_records(folder / "dest"), count)
        shards = load_manifest(open_store(folder / "dest", Access())).splits["train"]
    return replace(run, result={"shards": [shard.data for shard in shards]})


def _warmed(archive: Path) -> Path:
    os.sync()  # so that no run pays for the writes of the one before
    with archive.open("rb", 0) as file:
        while file.read(1 << 20):
            pass
    return archive


def _direct(archive: Path, check: str) -> Run:
    return _pack(_warmed(archive), check, sets.extent("thumbs").files)


def _unpacked_first(archive: Path, check: str, scratch: Path) -> Run:
    """The files are neither synced nor deleted in the time, which is in this side's favour."""
    folder, is_zip = Path(mkdtemp(dir=scratch)), archive.suffix == ".zip"
    unpack = ["unzip", "-q", archive, "-d"] if is_zip else ["tar", "-xf", archive, "-C"]
    _warmed(archive)
    first = measure.run([*unpack, folder])
    then = _pack(folder, check, sets.extent("thumbs").files)
    result = {**then.result, "unpacking": first.seconds}
    return replace(then, seconds=first.seconds + then.seconds, result=result)


def speed(given: Namespace, check: str) -> None:
    files, size = sets.extent("thumbs")
    title = f"An archive of {files:,} thumbnails, {format_size(size)}, `--check {check}`"
    # All unpacked files stay until the end, since ext4 is slow to reuse the inodes of deleted ones.
    with measure.scratch() as scratch:
        entered = {}
        for kind in given.kinds:
            archive = _archive(sets.source("thumbs"), kind)
            entered[f"{kind}, packed directly"] = partial(_direct, archive, check)
            entered[f"{kind}, unpacked first"] = partial(_unpacked_first, archive, check, scratch)
        runs = measure.alternate(title, entered, given.rounds)

    tables.heading(title, "source", "unpacking, seconds", *tables.COST)
    for name, its in runs.items():
        unpacking = "unpacking" in its[0].result and measure.median(
            measure.timing(its, "unpacking")
        )
        tables.row(name, f"{unpacking:.3g}" if unpacking else "", *tables.cost(its))
    with measure.reporting_failure(title):
        distinct = {repr(run.result["shards"]) for its in runs.values() for run in its}
        measure.expect("different sets of shards", len(distinct), 1)
    tables.heading(f"{title}: the targets", *tables.TARGET)
    for kind in given.kinds:
        ours, peer = runs.get(f"{kind}, packed directly"), runs.get(f"{kind}, unpacked first")
        if ours and peer:
            ratio = measure.median(peer) / measure.median(ours)
            tables.at_least(f"{kind} against unpacking it first", ratio, TARGETS[kind], "x")


def _many_files(count: int) -> Path:
    """Return class folders of hard links to tiny JPEGs. Memory depends on names, not on bytes."""
    folder = sets.work() / f"outputs/thumbs/{count}-links"
    if not folder.exists():
        measure.note(f"Making {count:,} files")
        shutil.rmtree(partly := folder.with_name("partly-links"), ignore_errors=True)
        original = ""
        for number in range(count):
            path = f"{partly}/{sets.key_of(number, count, min(count, _CLASSES))}"
            if os.path.dirname(original) == os.path.dirname(path):
                os.link(original, path)
                continue
            Image.new("L", (8, 8), number % 251).save(encoded := io.BytesIO(), "JPEG")
            os.makedirs(os.path.dirname(original := path))
            Path(path).write_bytes(encoded.getvalue())
        partly.rename(folder)
    return folder


def memory(given: Namespace) -> None:
    folder = _many_files(count := sets.scaled(_MANY))
    title = f"Memory at {count:,} members, `--check header`"
    sources = {"folder": folder} | {kind: _archive(folder, kind) for kind in given.kinds}
    entered = {name: partial(_pack, source, "header", count) for name, source in sources.items()}
    runs = measure.alternate(title, entered, 1)
    tables.heading(title, "source", *tables.COST)
    for name, its in runs.items():
        tables.row(name, *tables.cost(its))
    if of_folder := runs.pop("folder", None):
        tables.heading(f"{title}: the targets", *tables.TARGET)
        for kind, [run] in runs.items():
            ratio = run.memory.total / of_folder[0].memory.total
            tables.at_most(f"memory of all processes, {kind} against the folder", ratio, 1.5, "x")


def main() -> None:
    parser = arguments.parser(__doc__, ("speed", "memory"))
    parser.add_argument("--kinds", nargs="+", choices=TARGETS, default=list(TARGETS))
    checks = ["decode", "header"]
    parser.add_argument("--checks", nargs="+", choices=checks, default=checks)
    given = parser.parse_args()
    for check in given.checks if "speed" in arguments.chosen(given) else ():
        speed(given, check)
    if "memory" in arguments.chosen(given):
        memory(given)
    measure.finish()


if __name__ == "__main__":
    main()
