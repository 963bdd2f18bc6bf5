"""Reading with no framework: raw files in threads, against `split.loader`."""

from __future__ import annotations

import io
import platform
import random
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from shardkit.bench.cases import Case, Side
from shardkit.bench.sample import Part, Sample
from shardkit.bench.trials import Delivery, Reader, Stream, task_size
from shardkit.loading.crops import DRAWS, Crop
from shardkit.loading.options import Options
from shardkit.loading.pixels import decode_into
from shardkit.storage import available_cores
from shardkit.storage.threads import map_ahead

Size = tuple[int, int]


class PythonReader(Reader):
    name = "python"
    version = platform.python_version()

    def __init__(self, sample: Sample, image_size: int) -> None:
        super().__init__(sample, image_size)
        self._crop = training_crop(image_size)
        Image.init()

    def title(self, case: Case, side: Side) -> str:
        if side == "shards":
            return "split.loader"
        return "Pillow in threads" if case.work == "decode" else "threads"

    def raw_levels(self, case: Case) -> list[int]:
        if self.sample.remote("raw"):
            return [32, 128] if case.decode else [16, 64, 128]
        return [2, 16] if case.decode else [1, 4, 16, 64]

    def prepare(self, case: Case, side: Side, part: Part, concurrency: int) -> Stream:
        if side == "shards":
            return _from_loader(part.split().loader(**self.loader_options(case)), case.decode)
        files = part.files()
        step = task_size(len(files), max(concurrency, available_cores()))
        tasks = [range(len(files))[first : first + step] for first in range(0, len(files), step)]

        def read(places: range) -> Delivery:
            return Delivery(self.sample.raw_files.read(files[places.start : places.stop]), places)

        if concurrency == 1:  # small files are read fastest with no thread at all
            encoded = (read(task) for task in tasks)
        else:
            encoded = map_ahead(read, tasks, threads=concurrency, budget=4 * concurrency)
        if not case.decode:
            return encoded
        if case.same_decoder:
            return _decoded(partial(self._with_shardkit, part.sizes()), encoded)
        return _decoded(self._with_pillow, encoded)

    def _with_pillow(self, read: Delivery) -> Delivery:
        pairs = zip(read.images, read.names, strict=True)
        images = [crop_with_pillow(data, self._crop, int(place)) for data, place in pairs]
        return Delivery(np.stack(images), read.names)

    def _with_shardkit(self, sizes: list[Size | None], read: Delivery) -> Delivery:
        """Decode as the loader does. An image that does not decode has cost what it would."""
        places = np.array(read.names)
        pairs = zip(places.tolist(), read.images, strict=True)
        widths, heights = np.array([sizes[place] or _size_of(data) for place, data in pairs]).T
        out = self._crop.target.empty(len(places))
        boxes, mirrored = self._crop.boxes_of(places, widths, heights, 0)
        for row in decode_into(out, read.images, boxes, mirrored, self._crop.target):
            out[row] = crop_with_pillow(read.images[row], self._crop, places[row])  # a PNG, say
        return Delivery(out, read.names)


def training_crop(image_size: int) -> Crop:
    crop = Crop.of(Options(1, image_size=image_size, crop="random", flip=True))
    assert crop is not None
    return crop


def crop_with_pillow(data: bytes, crop: Crop, seed: int) -> Any:
    """Do what ImageFolder does: decode all, crop, resize, mirror. Black if it does not decode."""
    size, chance = (crop.target.width, crop.target.height), random.Random(int(seed))
    try:
        with Image.open(io.BytesIO(data)) as stored:
            image = stored.convert("RGB")
    except Exception:  # a raw file that packing had to mend; Pillow raises errors of many kinds
        return np.zeros((*size, 3), np.uint8)
    *box, mirrored = crop.boxes(np, *image.size, [chance.random() for _ in range(DRAWS)])
    image = image.resize(size, Image.Resampling.BILINEAR, tuple(box))
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image)


def _size_of(data: bytes) -> Size:
    with suppress(Exception), Image.open(io.BytesIO(data)) as image:
        return image.size
    return 1, 1


def _decoded(decode: Callable[[Delivery], Delivery], encoded: Stream) -> Stream:
    with closing(encoded):
        yield from map_ahead(decode, encoded, threads=available_cores())


def _from_loader(loader: Any, decode: bool) -> Stream:
    with closing(iter(loader)) as batches:
        for batch in batches:
            real = int(batch.valid.sum())
            yield Delivery(batch.images[:real], batch.keys[:real] if decode else ())
