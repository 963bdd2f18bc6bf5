"""An epoch of shuffled JPEG bytes in tf.data: from shardkit, or from a hand-tuned interleave."""

from __future__ import annotations

import sys
import time
from functools import cache
from typing import Any

import tensorflow as tf

from benchmarks.peers.common import shards

BATCH = 256
_TUNINGS = [(16, 1, 256 << 10), (8, 64, 1 << 20), (4, 16, 0), (4, 256, 256 << 10)]
_FEATURES = {
    "image/encoded": tf.io.FixedLenFeature([], tf.string),
    "image/class/label": tf.io.FixedLenFeature([], tf.int64),
}


def ours(dest: str) -> dict[str, float]:
    return _timed(_warmed_up(dest))


def released(dest: str, sources: str) -> dict[str, float]:
    sys.path.insert(0, sources)
    import shardkit

    if not shardkit.__file__.startswith(sources):
        raise SystemExit(f"shardkit came from {shardkit.__file__}, not from {sources}.")
    return ours(dest)


def by_hand(dest: str, window: int) -> dict[str, float]:
    return _timed(_best_interleave(dest, window))


@cache
def _warmed_up(dest: str) -> Any:
    import shardkit

    _timed(batches := shardkit.open_dataset(dest)["train"].to_tf_dataset(BATCH))
    return batches


@cache
def _best_interleave(dest: str, window: int) -> Any:
    def tuned(cycle: int, block: int, buffer: int) -> Any:
        auto, paths = tf.data.AUTOTUNE, shards(dest)
        files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
        records = files.interleave(
            lambda path: tf.data.TFRecordDataset(path, buffer_size=buffer),
            cycle,
            block,
            num_parallel_calls=auto,
            deterministic=False,
        )
        batches = records.shuffle(window).batch(BATCH, drop_remainder=True)
        return batches.map(lambda batch: tf.io.parse_example(batch, _FEATURES), auto).prefetch(auto)

    return max((tuned(*tuning) for tuning in _TUNINGS), key=lambda one: _timed(one)["rate"])


def _timed(batches: Any) -> dict[str, float]:
    """Time up to the last batch, since tf.data can take a second more to close."""
    start, cpu_before, count = time.perf_counter(), time.process_time(), 0
    for _ in batches:
        count += BATCH
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_before
    return {"rate": count / seconds, "cpu": cpu / count}
