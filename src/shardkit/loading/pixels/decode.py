"""Decoding with the kernel where it can, and with Pillow where it cannot.

The kernel takes the JPEGs that nearly all datasets hold: 8-bit grey or YCbCr, baseline or
progressive. It leaves every other kind to Pillow, and any file in which it finds a fault, so that
Pillow alone decides what does not decode. Both give the same pixels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardkit.loading.pixels import compiled, with_pillow
from shardkit.loading.pixels.target import Target


def decode_into(
    out: NDArray[Any],
    jpegs: Sequence[bytes],
    boxes: NDArray[np.float64],
    mirrored: NDArray[np.bool_],
    target: Target,
) -> dict[int, str]:
    """Fill each row of `out` with a box of one JPEG. Return why, for the rows that do not decode.

    A box is left, top, right and bottom in the full image's pixels, and lies within the image.
    It may be fractional, and the filter reaches past it, as in Pillow's `resize(box=)`.
    """
    kernel = compiled.load()
    left: Sequence[int] = range(len(jpegs))
    if isinstance(kernel, compiled.Kernel):
        left = kernel.decode_into(out, jpegs, boxes, mirrored, target)
    failures = {}
    for row in left:
        try:
            box = boxes[row].tolist()
            with_pillow.decode_into(out[row], jpegs[row], box, mirrored[row], target)
        except ValueError as error:
            failures[row] = str(error)
    return failures


def decode_whole(jpeg: bytes) -> Image.Image:
    """Return the image in RGB, however large. Raises ValueError if it does not decode."""
    kernel = compiled.load()
    with with_pillow.opened(jpeg) as stored:
        if isinstance(kernel, compiled.Kernel):
            target = Target(stored.height, stored.width, "nearest")
            out, box = target.empty(1), np.array([[0, 0, *stored.size]], float)
            if not kernel.decode_into(out, [jpeg], box, np.zeros(1, bool), target):
                image = Image.frombytes("RGB", stored.size, out.data)
                image.info = stored.info  # a transform may want the EXIF tags or the profile
                return image
        return stored.convert("RGB")


def why_slow() -> str | None:
    """Return None if the compiled kernel is in use, or else one sentence on why it is not."""
    kernel = compiled.load()
    return kernel if isinstance(kernel, str) else None
