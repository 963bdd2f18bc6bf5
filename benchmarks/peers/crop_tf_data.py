"""tf.data, tuned as TensorFlow's own image models are: it decodes only the crop, in any order."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from benchmarks.peers.common import shards
from benchmarks.peers.crop_common import BATCH, SIDE, Maths, box, timed

_MATHS = Maths(tf.exp, tf.sqrt, tf.floor, tf.minimum)
_FEATURES = {
    "image/encoded": tf.io.FixedLenFeature([], tf.string),
    "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    "image/width": tf.io.FixedLenFeature([], tf.int64),
    "image/height": tf.io.FixedLenFeature([], tf.int64),
}


def crops(job: str, seconds: float, dest: str, antialias: bool) -> dict[str, float]:
    def parse(records: Any) -> tuple[Any, Any, Any]:
        parsed = tf.io.parse_example(records, _FEATURES)
        sides = (tf.cast(parsed[f"image/{side}"], tf.float32) for side in ("width", "height"))
        boxes = tf.stack(box(job, _MATHS, *sides, tf.random.uniform([4, BATCH])), axis=1)
        return parsed["image/encoded"], tf.cast(boxes, tf.int32), parsed["image/class/label"]

    def decode(jpeg: Any, window: Any, label: Any) -> tuple[Any, Any]:
        pixels = tf.io.decode_and_crop_jpeg(jpeg, window, channels=3)
        image = tf.cast(tf.image.resize(pixels, (SIDE, SIDE), antialias=antialias), tf.uint8)
        return tf.image.random_flip_left_right(image) if job == "training" else image, label

    auto, paths = tf.data.AUTOTUNE, shards(dest)
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths)).repeat()
    records = files.interleave(
        tf.data.TFRecordDataset, 4, num_parallel_calls=auto, deterministic=False
    )
    # Parsing and drawing boxes take less time for a batch at once.
    parsed = records.shuffle(1024).batch(BATCH, drop_remainder=True).map(parse).unbatch()
    batches = parsed.map(decode, auto, deterministic=False).batch(BATCH, drop_remainder=True)
    return timed((images for images, _ in batches.prefetch(auto)), seconds)
