"""Decoding parsed batches to a fixed size with TensorFlow's own operations."""

from __future__ import annotations

from functools import partial
from typing import Any

from shardkit.errors import import_extra
from shardkit.loading.crops import DRAWS, Crop

tf = import_extra("tensorflow", "tensorflow")

_RATIOS = (1, 2, 4, 8)  # by which a JPEG can be shrunk while it is decoded


def decode_images(batches: Any, crop: Crop, size: int, seed: int) -> Any:
    """Replace each batch's "image/encoded" by uint8 (batch, height, width, RGB)."""

    def add_boxes(parsed: dict[str, Any], draw: Any) -> tuple[dict[str, Any], Any]:
        draws = tf.random.stateless_uniform([DRAWS, size], tf.stack([draw, 1]), dtype=tf.float64)
        widths, heights = (tf.cast(parsed[f"image/{s}"], tf.float64) for s in ("width", "height"))
        boxes = crop.boxes(tf, widths, heights, tf.unstack(draws))
        return parsed, tf.cast(tf.stack(boxes, axis=1), tf.int32)

    def decode(parsed: dict[str, Any], box: Any) -> dict[str, Any]:
        return {**parsed, "image/encoded": _decode(parsed["image/encoded"], box, crop)}

    draws = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    records = tf.data.Dataset.zip(batches, draws).map(add_boxes).unbatch()
    # Only meta columns that hold lists come out ragged.
    return records.map(decode, tf.data.AUTOTUNE).ragged_batch(size, drop_remainder=True)


def _decode(jpeg: Any, box: Any, crop: Crop) -> Any:
    left, top, right, bottom, mirrored = tf.unstack(box)
    width, height = right - left, bottom - top
    area = tf.stack([top, left, height, width])

    def shrunk(ratio: int) -> Any:
        return tf.io.decode_and_crop_jpeg(
            jpeg, area // ratio, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE"
        )

    spare = tf.minimum(width // crop.target.width, height // crop.target.height)
    choice = tf.reduce_sum(tf.cast(spare >= _RATIOS[1:], tf.int32))
    pixels = tf.switch_case(choice, [partial(shrunk, ratio) for ratio in _RATIOS])
    resized = tf.image.resize(pixels, (crop.target.height, crop.target.width), antialias=True)
    image = tf.cast(resized + 0.5, tf.uint8)
    return tf.cond(mirrored > 0, lambda: tf.reverse(image, [1]), lambda: image)
