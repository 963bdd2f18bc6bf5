"""Decoding a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardkit.loading.pixels import with_pillow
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
    failures = {}
    for row, jpeg in enumerate(jpegs):
        try:
            with_pillow.decode_into(out[row], jpeg, boxes[row].tolist(), mirrored[row], target)
        except ValueError as error:
            failures[row] = str(error)
    return failures


def decode_whole(jpeg: bytes) -> Image.Image:
    """Return the image in RGB, however large. Raises ValueError if it does not decode."""
    return with_pillow.decode_whole(jpeg)


def why_slow() -> str | None:
    """Return None if the compiled kernel is in use, or else one sentence on why it is not."""
    return "Images are decoded with Pillow."
