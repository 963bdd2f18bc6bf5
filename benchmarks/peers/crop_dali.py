"""DALI on the CPU, reading shardkit's shards. It decodes only the crop, and antialiases."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nvidia.dali import fn, math, pipeline_def, tfrecord, types

from benchmarks.peers.common import shards
from benchmarks.peers.crop_common import BATCH, SIDE, Maths, box, timed

_MATHS = Maths(math.exp, math.sqrt, math.floor, math.min)


def crops(job: str, seconds: float, dest: str) -> dict[str, float]:
    @pipeline_def(batch_size=BATCH, num_threads=len(os.sched_getaffinity(0)), device_id=None)
    def pipeline() -> tuple[Any, Any]:
        features = {
            f"image/{name}": tfrecord.FixedLenFeature((), tfrecord.int64, 0)
            for name in ("width", "height", "class/label")
        }
        records = fn.readers.tfrecord(
            path=shards(dest),
            index_path=[f"{dest}/index/{Path(path).stem}.idx" for path in shards(dest)],
            features={"image/encoded": tfrecord.FixedLenFeature((), tfrecord.string, "")}
            | features,
            random_shuffle=True,
        )
        sides = (fn.cast(records[f"image/{s}"], dtype=types.FLOAT) for s in ("width", "height"))
        window = box(job, _MATHS, *sides, [fn.random.uniform(range=(0, 1)) for _ in range(4)])
        start, shape = (
            fn.cast(fn.stack(*pair), dtype=types.INT32) for pair in (window[:2], window[2:])
        )
        pixels = fn.decoders.image_slice(
            records["image/encoded"], start=start, shape=shape, axes=(0, 1), device="cpu"
        )
        images = fn.resize(pixels, size=(SIDE, SIDE))
        if job == "training":
            images = fn.flip(images, horizontal=fn.random.coin_flip())
        return images, records["image/class/label"]

    running = pipeline()
    batches = (running.run()[0] for _ in itertools.count())
    # DALI's batch is a list of images. Making one array of it is not held against it.
    return timed((SimpleNamespace(shape=(len(b), *b[0].shape())) for b in batches), seconds)
