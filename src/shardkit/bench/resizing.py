"""What `pack --resize` would give: a few images, packed that way in a temporary folder."""

from __future__ import annotations

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from shardkit.bench.cases import BATCH_SIZE, UNTUNED, Case
from shardkit.bench.results import NotRun, Resizing
from shardkit.bench.sample import Part, Sample, Target
from shardkit.bench.trials import CannotRun, Timer
from shardkit.bench.with_python import PythonReader
from shardkit.reading.manifests import load_manifest
from shardkit.storage import Access, open_store

_LEAST_SHRUNK_SHARE = 0.1
_COST_IN_LOADS = 10  # packing an image and timing it take about as long as loading it this often
_MOST_BYTES = 256_000_000  # in the temporary folder, which may be memory
_ROUNDS = 3


def shorter_side(image_size: int) -> int:
    """Leave the usual room to crop in: 256 for 224."""
    return round(image_size * 256 / 224)


def would_shrink(sample: Sample, image_size: int) -> bool:
    sides = [np.minimum(rows.index.width, rows.index.height) for rows in sample.rows.values()]
    return bool(np.mean(np.concatenate(sides) > shorter_side(image_size)) >= _LEAST_SHRUNK_SHARE)


def try_resizing(timer: Timer, case: Case, images: float) -> Resizing | NotRun:
    """Take about as long as the loader takes over `images` images."""
    sample, image_size = timer.reader.sample, timer.reader.image_size
    entries = sample.shards.entries
    stored = sum(entry.data.bytes for entry in entries)
    fitting = _MOST_BYTES * sum(entry.records for entry in entries) / stored
    batches = max(1, int(min(images / _COST_IN_LOADS, fitting)) // BATCH_SIZE)
    part, side = sample.take(batches * BATCH_SIZE), shorter_side(image_size)
    try:
        with tempfile.TemporaryDirectory(prefix="shardkit-bench-") as folder:
            resized = _packed(part, side, Path(folder))
            timers = timer, Timer(PythonReader(resized, image_size))
            rounds = [
                [one.trial(case, "shards", len(part), UNTUNED) for one in timers]
                for _ in range(_ROUNDS)
            ]
    except OSError as error:
        return NotRun("resize", f"the temporary folder cannot be written to: {error.strerror}")
    except CannotRun as error:
        return NotRun("resize", error.args[1])
    before, after = (median(t.rate for t in trials) for trials in zip(*rounds, strict=True))
    saved = rounds[0][0].bytes - rounds[0][1].bytes
    saved_share = saved / sum(size for _, size in part.spans())
    dataset = sample.target.store.url
    return Resizing(
        shorter_side=side,
        images=len(part),
        images_per_second_before=before,
        images_per_second=after,
        speedup=after / before,
        saved_share=saved_share,
        saved_bytes=round(saved_share * stored),
        command=shlex.join(["shardkit", "pack", dataset, f"{dataset}-{side}", f"--resize={side}"]),
    )


def _packed(part: Part, side: int, folder: Path) -> Sample:
    """Run the command that will be advised. In its own process, it can fork its workers."""
    source, dest = folder / "images", folder / "shards"
    (source / "all").mkdir(parents=True)
    for number, record in enumerate(part.split()):
        (source / "all" / f"{number}.jpg").write_bytes(record.image)
    arguments = "pack", str(source), str(dest), f"--resize={side}"
    command = [sys.executable, "-P", "-m", "shardkit", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise CannotRun("resize", f"packing failed: {last_line[:300]}")
    store = open_store(dest, Access())
    resized = Sample(Target(store, load_manifest(store), "train", open_store(source, Access())))
    if resized.images != len(part):
        raise CannotRun("resize", "some of the sampled images do not decode")
    return resized
