"""shardkit's loaders, today's or an earlier release's, in the same loop as the peers'."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.peers.crop_common import BATCH, RESIZE, SIDE, timed

_OPTIONS: dict[str, dict[str, Any]] = {
    "training": {"crop": "random", "flip": True},
    "evaluation": {"resize": RESIZE},
}


def loader(job: str, seconds: float, dest: str) -> dict[str, float]:
    return timed(_epochs(dest, _OPTIONS[job]), seconds)


def released(job: str, seconds: float, dest: str, sources: str) -> dict[str, float]:
    sys.path.insert(0, sources)
    import shardkit

    if not shardkit.__file__.startswith(sources):
        raise SystemExit(f"shardkit came from {shardkit.__file__}, not from {sources}.")
    # Release 1.0.0 has no `resize`. This is the same box.
    options = {"crop_area": (SIDE / RESIZE) ** 2} if job == "evaluation" else _OPTIONS[job]
    return timed(_epochs(dest, options), seconds)


def tf_dataset(job: str, seconds: float, dest: str, native: bool = True) -> dict[str, float]:
    batches = _train(dest).to_tf_dataset(BATCH, image_size=SIDE, native=native, **_OPTIONS[job])
    return timed((images for images, _ in batches.repeat()), seconds)


def one_epoch(dest: str) -> dict[str, float]:
    """Decode training crops in one thread, which leaves a core for whoever watches."""
    batches = _train(dest).loader(BATCH, image_size=SIDE, threads=1, **_OPTIONS["training"])
    before = time.process_time()
    images = sum(map(len, batches))
    return {"images": images, "cpu": time.process_time() - before}


def _train(dest: str) -> Any:
    import shardkit

    return shardkit.open_dataset(dest)["train"]


def _epochs(dest: str, options: dict[str, Any]) -> Iterator[Any]:
    batches = _train(dest).loader(BATCH, image_size=SIDE, **options)
    for epoch in itertools.count():
        batches.set_epoch(epoch)
        yield from (batch.images for batch in batches)
