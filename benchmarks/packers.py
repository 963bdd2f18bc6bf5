"""Everything that packs a set: how it is run, what it promises, and how its output is counted."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import shardkit
from benchmarks import measure, sets
from benchmarks.measure import Run
from benchmarks.peers.common import PROCESSES, SHARD_BYTES

Pack = Callable[[str, Path], Run]  # takes a set's name and the destination


class Packer(NamedTuple):
    title: str
    checks: str
    syncs: bool
    pack: Pack
    count: Callable[[Path], int]
    sets: tuple[str, ...] = tuple(sets.COUNTS)


def pack_with_shardkit(source: Path, dest: Path, *flags: object) -> Run:
    """Pack in two processes, by default into an even number of 64 MB shards, as the peers do."""
    sized = {"--shard-size", "--num-shards"} & set(flags)
    size = () if sized else ("--shard-size", SHARD_BYTES, "--multiple-of", PROCESSES)
    return measure.shardkit("pack", source, dest, "--workers", PROCESSES, *size, *flags)


def shardkit_records(dest: Path) -> int:
    return shardkit.info(dest)["splits"]["train"]["records"]


def _ours(flags: str, checks: str, only: tuple[str, ...] = tuple(sets.COUNTS)) -> Packer:
    def pack(name: str, dest: Path) -> Run:
        return pack_with_shardkit(sets.source(name), dest, *flags.split())

    return Packer(f"`shardkit pack {flags}".strip() + "`", checks, True, pack, _frames, only)


def _peer(environment: str, module: str, *extra: object) -> Pack:
    def pack(name: str, dest: Path) -> Run:
        # An even count, so that neither process is left idle at the end.
        shards = PROCESSES * max(1, round(sets.extent(name).bytes / SHARD_BYTES / PROCESSES))
        arguments = (sets.source(name), dest, shards, *extra)
        return measure.call(f"peers.{module}", "pack", *arguments, peer=environment)

    return pack


def _tar(name: str, dest: Path) -> Run:
    dest.mkdir()
    script = 'tar cf "$1" -C "$2" . && sync "$1"'
    return measure.run(["sh", "-c", script, "sh", dest / "train.tar", sets.source(name)])


def _frames(dest: Path) -> int:
    count = 0
    for path in dest.rglob("*.tfrecord*"):
        with path.open("rb") as file:
            while length := file.read(8):
                file.seek(int.from_bytes(length, "little") + 8, os.SEEK_CUR)
                count += 1
    return count


def _members(dest: Path) -> int:
    listings = (subprocess.check_output(["tar", "tf", path]) for path in dest.glob("*.tar"))
    return sum(listing.count(b".jpg\n") for listing in listings)


def _chunk_items(dest: Path) -> int:
    chunks = json.loads((dest / "index.json").read_text())["chunks"]
    return sum(chunk["chunk_size"] for chunk in chunks)


def _array_records(dest: Path) -> int:
    return measure.call("peers.array_records", "count", dest, peer="array_record").result["records"]


def _lance_rows(dest: Path) -> int:
    return measure.call("peers.lance_table", "count", dest, peer="lance").result["records"]


def _mosaic_samples(dest: Path) -> int:
    shards = json.loads((dest / "index.json").read_text())["shards"]
    return sum(shard["samples"] for shard in shards)


def _files(dest: Path) -> int:
    return sum(1 for _ in dest.rglob("*.jpg"))


def _unsynced(title: str, pack: Pack, count: Callable[[Path], int] = _frames) -> Packer:
    return Packer(title, "nothing", False, pack, count)


_DECODES = "decodes every image"
_SCANS = "decodes every image in grey, at 1/8 scale"
_tensorflow = partial(_peer, "tensorflow")

PACKERS = {
    "default": _ours("", _SCANS),
    "tf-cheapest": Packer(
        "TF script, cheapest check", _SCANS, False, _tensorflow("tf_script", "cheapest"), _frames
    ),
    "tf-decode": Packer(
        "TF script with decode", _DECODES, False, _tensorflow("tf_script", "decode"), _frames
    ),
    "tfds": _unsynced("TFDS builder (one process)", _tensorflow("tfds_builder")),
    "header": _ours("--check header", "headers"),
    "tf": _unsynced("TF script", _tensorflow("tf_script")),
    "litdata": _unsynced("litdata", _peer("litdata", "litdata_chunks"), _chunk_items),
    "tar": Packer("`tar` and `sync` (one process)", "nothing", True, _tar, _members),
    "direct": _ours("--runner DirectRunner --check header", "headers"),
    "beam": Packer(
        "stock Beam", "nothing", False, _peer("beam", "stock_beam"), _frames, ("thumbs",)
    ),
    "resize": _ours("--resize 256", _DECODES, ("photos",)),
    "pillow": Packer(
        "Pillow resize script",
        _DECODES,
        False,
        _peer("pillow", "pillow_resize"),
        _files,
        ("photos",),
    ),
    "array-record": _unsynced(
        "ArrayRecord", _peer("array_record", "array_records"), _array_records
    ),
    "tfrecord": _unsynced("`tfrecord` package", _peer("tfrecord", "tfrecord_package")),
    "webdataset": _unsynced("webdataset", _peer("webdataset", "webdataset_tars"), _members),
    "lance": _unsynced("Lance (one process)", _peer("lance", "lance_table"), _lance_rows),
    "mosaic": _unsynced("Mosaic Streaming", _peer("mosaic", "mosaic_shards"), _mosaic_samples),
}

_KEPT_FOR_READING = {"tf", "litdata", "array-record", "webdataset", "lance", "mosaic"}


def pack_once(packer: str, name: str) -> Run:
    """Time one pack of a set onto a quiet disk, and check that every image arrived."""
    kept = _kept(packer, name)
    shutil.rmtree(kept, ignore_errors=True)
    with measure.scratch() as folder:
        dest = folder / "output"
        os.sync()
        measure.warm(sets.source(name))  # each time, since a kernel may reclaim idle pages
        run = PACKERS[packer].pack(name, dest)
        measure.expect("records", PACKERS[packer].count(dest), sets.extent(name).files)
        if packer in _KEPT_FOR_READING:
            measure.evict(dest)  # to leave room for the source
            kept.parent.mkdir(parents=True, exist_ok=True)
            dest.rename(kept)
    return run


def output(packer: str, name: str) -> Path:
    """Return a peer's last pack of a set, making one if there is none."""
    if not _kept(packer, name).exists():
        measure.note(f"Packing {name} with {packer}")
        pack_once(packer, name)
    return _kept(packer, name)


def _kept(packer: str, name: str) -> Path:
    return sets.work() / "outputs" / name / packer
