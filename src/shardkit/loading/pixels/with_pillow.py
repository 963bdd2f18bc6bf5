"""Decoding with Pillow, which defines the right pixels and takes every kind of JPEG."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from shardkit.loading.pixels.target import Target

# Before version 13, Pillow always resizes across first.
MAY_GO_DOWN_FIRST = int(PIL.__version__.split(".")[0]) >= 13


def decode_into(
    out: NDArray[Any], jpeg: bytes, box: Sequence[float], mirrored: bool, target: Target
) -> None:
    """Fill one image of a batch. Raises ValueError if the JPEG does not decode."""
    left, top, right, bottom = box
    with opened(jpeg) as stored:
        width, height = stored.size
        if not (0 <= left < right <= width and 0 <= top < bottom <= height):
            raise ValueError(f"the crop {tuple(box)} is not within its {width} x {height} pixels")
        scale = 1.0
        if not target.exact:
            needed = (
                math.ceil(width * target.width / (right - left)),
                math.ceil(height * target.height / (bottom - top)),
            )
            if drafted := stored.draft("RGB", needed):
                scale = drafted[1][2] / width
        # Grey is resized before it becomes RGB: the same pixels for a third of the work.
        image = stored if stored.mode in ("L", "RGB") else stored.convert("RGB")
        resampling = Image.Resampling[target.interpolation.upper()]
        if target.exact:
            # The order of the two passes shows in the pixels. Take the one that Pillow takes for
            # the whole picture, of which this box is a crop.
            to_width = int(target.width * width / (right - left) + 0.5)
            to_height = int(target.height * height / (bottom - top) + 0.5)
            if MAY_GO_DOWN_FIRST and height - to_height > max(2 * (width - to_width), 0):
                image = image.resize((width, target.height), resampling, (0, top, width, bottom))
                top, bottom = 0, target.height
            else:
                image = image.resize((target.width, height), resampling, (left, 0, right, height))
                left, right = 0, target.width
        image = image.resize(
            (target.width, target.height),
            resampling,
            (left * scale, top * scale, right * scale, bottom * scale),
        )
    if mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    levels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    channels_last = out.transpose(1, 2, 0) if target.channels_first else out
    if target.dtype == "uint8":
        channels_last[...] = levels
    else:
        for channel, values in enumerate(target.values):
            channels_last[..., channel] = values.take(levels[..., channel])


@contextmanager
def opened(jpeg: bytes) -> Iterator[JpegImageFile]:
    """Give the image with only its header read. Any failure to decode becomes a ValueError."""
    try:
        # Not Image.open, whose limit on pixels would refuse a panorama that is already packed.
        with JpegImageFile(io.BytesIO(jpeg)) as image:
            image.decodermaxblock = len(jpeg)  # one call, and so one wait for the GIL
            yield image
    except (OSError, SyntaxError) as error:
        raise ValueError(str(error)) from error
