"""The usual TensorFlow script: TFRecordWriter to pack, and tf.data to read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from benchmarks.peers import common

_BATCH = 64


def pack(source: str, dest: str, shards: int, check: str = "nothing") -> None:
    """`check` is "nothing", "decode" at full size, or "cheapest": in grey, at 1/8 scale."""
    common.write_shares(partial(_write, check=check), source, dest, shards)


def _write(path: str, items: Sequence[common.Item], check: str) -> None:
    import tensorflow as tf  # in the worker, since TensorFlow does not survive a fork

    with tf.io.TFRecordWriter(f"{path}.tfrecord") as writer:
        for first in range(0, len(items), _BATCH):
            some = items[first : first + _BATCH]
            images = [item.read() for item in some]
            if check == "decode":
                for image in images:
                    tf.io.decode_jpeg(image, channels=3)
            elif check == "cheapest":
                _cheapest_check()(tf.constant(images))
            for item, image in zip(some, images, strict=True):
                writer.write(common.serialized(tf.train.Example(), item.key, image, item.label))


@cache
def _cheapest_check() -> Any:
    """Decode as little as shardkit does, and a batch to a call, to spare Python's overhead."""
    import tensorflow as tf

    def pixel(image: Any) -> Any:  # returned, or the graph optimiser would remove the decoding
        options = {"fancy_upscaling": False, "dct_method": "INTEGER_FAST"}
        return tf.io.decode_jpeg(image, channels=1, ratio=8, **options)[0, 0, 0]

    def check(images: Any) -> Any:
        return tf.map_fn(pixel, images, fn_output_signature=tf.uint8)

    return tf.function(check, autograph=False).get_concrete_function(
        tf.TensorSpec([None], tf.string)
    )


def iterate(dest: str) -> dict[str, float]:
    import tensorflow as tf

    text, number = tf.io.FixedLenFeature([], tf.string), tf.io.FixedLenFeature([], tf.int64)
    features = {"image": text, "key": text, "label": number}
    batches = (
        tf.data.TFRecordDataset(
            common.shards(dest), buffer_size=8 << 20, num_parallel_reads=common.PROCESSES
        )
        .batch(256)
        .map(lambda batch: tf.io.parse_example(batch, features), tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
    )
    return common.timed(image for batch in batches for image in batch["image"].numpy())
