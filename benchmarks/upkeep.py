"""Time `audit` and `report` on a large dataset, of which only the indexes are made.

python benchmarks/upkeep.py --records 2000000
"""

from __future__ import annotations

import argparse
import hashlib
import io
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

import shardkit
from shardkit.format import index, layout
from shardkit.format.manifest import Checksum, Shard
from shardkit.reading.manifests import load_manifest
from shardkit.storage import Access, Store, open_store
from shardkit.writing.sinks import write_parquet

PER_SHARD = 1000
CLASSES = 1000
RECORD_BYTES = 110_000


def write_index(store: Store, split: str, number: int, first: int, distinct: int) -> Shard:
    """Record n holds image n % distinct, so the last records repeat the first."""
    rows = np.arange(first, first + PER_SHARD)
    images = (rows % distinct).tolist()
    offset = np.arange(PER_SHARD) * RECORD_BYTES
    values = {
        "key": [f"{split}/n{n % CLASSES:08d}/photo_{n:09d}.jpg" for n in rows.tolist()],
        "label": rows % CLASSES,
        "offset": offset,
        "length": np.full(PER_SHARD, RECORD_BYTES),
        "image_offset": offset + 50,
        "image_length": 50_000 + rows * 7919 % 50_000,
        "width": 200 + rows * 31 % 600,
        "height": 200 + rows * 37 % 401,
        "crc32c": rows[-1] - rows,  # ends in the shard's, 0
        "content_hash": [hashlib.blake2s(b"%d" % n, digest_size=16).digest() for n in images],
        "group": [f"patient{n // 4}" for n in rows.tolist()],
        "note": [None] * PER_SHARD,
    }
    table, name = pa.table(values, index.SCHEMA), layout.index_name(split, number)
    checksum = write_parquet(store, name, index.SCHEMA, [table], index.PARQUET_OPTIONS)
    return Shard(PER_SHARD, Checksum(PER_SHARD * RECORD_BYTES, 0), checksum, Checksum(0, 0))


def make_dataset(folder: Path, records: int, repeated: float) -> Path:
    """Pack one picture for a true manifest, then give it made-up shards."""
    picture, dest = io.BytesIO(), folder / "dataset"
    Image.new("RGB", (8, 8)).save(picture, "JPEG")
    (folder / "source").mkdir()
    (folder / "source/0.jpg").write_bytes(picture.getvalue())
    shardkit.pack(folder / "source", dest, workers=1)
    store = open_store(dest, Access())
    store.delete_tree("index")
    total, distinct = records // PER_SHARD, round(records * (1 - repeated))
    counts = {"train": total - total // 20, "val": total // 20}
    firsts = iter(range(0, records, PER_SHARD))
    splits = {
        split: [write_index(store, split, n, next(firsts), distinct) for n in range(count)]
        for split, count in counts.items()
    }
    base = load_manifest(store)
    commits = [replace(base.commits[0], shards=counts, class_count=CLASSES)]
    classes = [f"n{n:08d}" for n in range(CLASSES)]
    manifest = replace(base, splits=splits, commits=commits, classes=classes)
    (dest / layout.MANIFEST).write_bytes(manifest.encode())
    return dest


def measure(verb: str, dest: Path, flag: str, out: Path) -> None:
    command = [sys.executable, "-m", "shardkit", verb, str(dest), flag, str(out)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        usage = os.wait4(process.pid, 0)[2]
    seconds, peak = time.perf_counter() - started, usage.ru_maxrss
    print(
        f"{verb}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{peak / (1e6 if sys.platform == 'darwin' else 1e3):,.0f} MB at peak, "
        f"{out.stat().st_size / 1e6:.1f} MB written"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=2_000_000, help="at least 20,000")
    parser.add_argument("--repeated", type=float, default=0.1, help="the share that are copies")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        dest = make_dataset(folder, arguments.records, arguments.repeated)
        print(f"{arguments.records:,} simulated records; no shards, so the page has no thumbnails")
        measure("audit", dest, "--write-exclude", folder / "drop.jsonl")
        measure("report", dest, "--out", folder / "report.html")


if __name__ == "__main__":
    main()
