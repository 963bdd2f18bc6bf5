"""Decoding batches to a fixed size, in threads."""

from __future__ import annotations

import io
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from shardkit.errors import ShardkitError
from shardkit.loading.batch import Batch
from shardkit.loading.crops import Crop
from shardkit.loading.permutations import Numbers
from shardkit.storage.threads import map_ahead

_BATCHES_AHEAD = 3

_Task = tuple[Batch, Numbers, Batch, range]


def decode_batches(
    batches: Iterable[tuple[Batch, Numbers]], crop: Crop, threads: int
) -> Generator[Batch]:
    """Yield each batch with its images as one array of (batch, height, width, RGB)."""

    def tasks() -> Iterator[_Task]:
        for batch, boxes in batches:
            pixels = np.empty((len(batch), crop.height, crop.width, 3), np.uint8)
            decoded, step = replace(batch, images=pixels), -(-len(batch) // threads)
            for first in range(0, len(batch), step):
                yield batch, boxes, decoded, range(len(batch))[first : first + step]

    def fill(task: _Task) -> Batch | None:
        batch, boxes, decoded, rows = task
        for row in rows:
            box = boxes[row].tolist()
            decoded.images[row] = decode(batch.keys[row], batch.images[row], box, crop)
        return decoded if rows.stop == len(batch) else None

    ahead = _BATCHES_AHEAD * threads
    with closing(map_ahead(fill, tasks(), threads=threads, budget=ahead)) as filled:
        yield from filter(None, filled)


def decode(key: str, data: bytes, box: list[int], crop: Crop) -> NDArray[np.uint8]:
    """Return the box of one JPEG at the crop's size, decoding no more detail than that needs."""
    left, top, width, height, mirrored = box
    try:
        # Not Image.open, whose limit on pixels would refuse a panorama that is already packed.
        with JpegImageFile(io.BytesIO(data)) as jpeg:
            full_width, full_height = jpeg.size
            needed = -(-full_width * crop.width // width), -(-full_height * crop.height // height)
            drafted = jpeg.draft("RGB", needed)
            scale = drafted[1][2] / full_width if drafted else 1
            jpeg.decodermaxblock = len(data)  # one call, and so one wait for the GIL
            area = left * scale, top * scale, (left + width) * scale, (top + height) * scale
            image = jpeg.resize((crop.width, crop.height), Image.Resampling.BILINEAR, area)
    except (OSError, SyntaxError, ValueError) as error:
        raise ShardkitError(
            f"The record {key} does not decode ({error}). Pack the dataset again with "
            "`--check decode`, which leaves such images out."
        ) from error
    if mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
