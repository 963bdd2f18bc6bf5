"""The loader's crops and, within rounding, its pixels, from TensorFlow's own operations."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from shardkit.errors import UsageError, import_extra
from shardkit.loading.crops import DRAWS, Crop
from shardkit.loading.hashing import derive
from shardkit.loading.pixels import Target

tf = import_extra("tensorflow", "tensorflow")

_RATIOS = (1, 2, 4, 8)  # by which a JPEG can be shrunk while it is decoded
# TensorFlow's name for a filter, and how many pixels it reaches to each side. It lacks "hamming",
# and its "box" and "nearest" choose other pixels than Pillow's where two are equally near.
_FILTERS = {"bilinear": ("triangle", 1), "bicubic": ("keyscubic", 2), "lanczos": ("lanczos3", 3)}


def crop_keys(seed: int, epochs: range) -> Any:
    """Return, for each epoch, the keys that `Crop.boxes_of` draws with. TensorFlow lacks XXH3."""
    keys = [derive(seed, epoch, "crop") for epoch in epochs]
    return tf.constant(np.array([[derive(k, n) for n in range(DRAWS)] for k in keys], np.uint64))


def boxes_of(crop: Crop, numbers: Any, widths: Any, heights: Any, keys: Any) -> tuple[Any, Any]:
    """Like `Crop.boxes_of`, with `hashing.fractions` written in TensorFlow."""
    bits = tf.cast(numbers, tf.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys[:, None]
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ tf.bitwise.right_shift(bits, np.uint64(shift))) * np.uint64(factor)
    draws = tf.cast(tf.bitwise.right_shift(bits, np.uint64(11)), tf.float64) * 2.0**-53
    sides = tf.cast(widths, tf.float64), tf.cast(heights, tf.float64)
    *box, mirrored = crop.boxes(tf, *sides, tf.unstack(draws))
    return tf.stack(box, axis=1), mirrored > 0


def decode_images(batches: Any, target: Target, size: int) -> Any:
    """Replace the JPEGs in each batch's "images" by the pixels of its "crop_boxes"."""
    if target.interpolation not in _FILTERS:
        raise UsageError(
            f"TensorFlow lacks Pillow's {target.interpolation} filter. Set interpolation to one of "
            f"{', '.join(_FILTERS)}, or pass native=False to have shardkit decode."
        )

    def decode(record: dict[str, Any]) -> dict[str, Any]:
        pixels = _resized(record["images"], record["crop_boxes"], record["sides"], target)
        image = tf.saturate_cast(pixels + 0.5, tf.uint8)
        image = tf.cond(record["flipped"], lambda: tf.reverse(image, [1]), lambda: image)
        return {**record, "images": tf.ensure_shape(_formed(image, target), target.shape)}

    # Only meta columns that hold lists come out ragged.
    return batches.unbatch().map(decode, tf.data.AUTOTUNE).ragged_batch(size, drop_remainder=True)


def _resized(jpeg: Any, box: Any, sides: Any, target: Target) -> Any:
    """Decode only the box and what the filter reaches. Each pair here is (down, across)."""
    kernel, reach = _FILTERS[target.interpolation]
    wanted = np.array([target.height, target.width])
    start, stop = box[1::-1], box[:1:-1]
    step = (stop - start) / wanted  # stored pixels for each of the result's

    def decoded(low: Any, high: Any, ratio: int) -> Any:
        window = tf.cast(tf.concat([low, high - low], 0), tf.int32)
        return tf.io.decode_and_crop_jpeg(
            jpeg, window, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE"
        )

    def filtered(ratio: int) -> Any:
        margin = reach * tf.maximum(step, ratio)
        low = tf.floor(tf.maximum(start - margin, 0) / ratio)
        high = tf.math.ceil(tf.minimum(stop + margin, tf.cast(sides, tf.float64)) / ratio)
        return tf.raw_ops.ScaleAndTranslate(
            images=decoded(low, high, ratio)[None],
            size=wanted,
            scale=tf.cast(ratio / step, tf.float32),
            translation=tf.cast((low * ratio - start) / step, tf.float32),
            kernel_type=kernel,
        )[0]

    if target.exact:
        return filtered(1)
    choice = tf.reduce_sum(tf.cast(tf.reduce_min(step) >= _RATIOS[1:], tf.int32))
    general = partial(tf.switch_case, choice, [partial(filtered, ratio) for ratio in _RATIOS])
    if target.interpolation != "bilinear":
        return general()
    # Enlarging needs no antialiasing, and the operation without it takes a fifth of the time.
    enlarges = tf.reduce_max(step) <= 1
    return tf.cond(enlarges, lambda: tf.image.resize(decoded(start, stop, 1), wanted), general)


def _formed(image: Any, target: Target) -> Any:
    if target.dtype != "uint8":
        # Whole rows of constants, because TensorFlow broadcasts three numbers slowly.
        shape = target.width, 3
        mean, std = (np.full(shape, value, np.float32) for value in (target.mean, target.std))
        image = tf.cast((tf.cast(image, tf.float32) / 255 - mean) / std, target.dtype)
    return tf.transpose(image, [2, 0, 1]) if target.channels_first else image
