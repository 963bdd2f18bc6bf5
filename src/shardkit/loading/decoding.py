"""From encoded rows to a Batch: the fast crop, then the user's transform, if either was asked for.

A Decoder needs no storage and can be pickled, so it also works in a DataLoader's processes.
"""

from __future__ import annotations

import io
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import ShardkitError, UsageError
from shardkit.loading.batch import Batch, Encoded
from shardkit.loading.crops import Crop
from shardkit.loading.hashing import derive
from shardkit.loading.options import LoaderOptions, log
from shardkit.loading.pixels import decode_into, decode_whole
from shardkit.loading.records import Records, Rows
from shardkit.loading.transforms import seed_libraries, stack
from shardkit.reading.record import MultiLabelRecord, Record
from shardkit.storage import available_cores
from shardkit.storage.threads import map_ahead
from shardkit.text import printable

_BATCHES_AHEAD = 3
_LEAST_TASK = 8  # images; each hand-over to a thread needs the GIL
_MAX_DEFAULT_THREADS = 64
_MAX_DEFAULT_PYTHON_THREADS = 16  # beyond this, those of a transform mostly wait for the GIL


@dataclass
class Effort:
    """What went into one batch."""

    decoding: float = 0  # seconds, summed over threads
    transform: float = 0
    damage: list[str] = field(default_factory=list)  # a message for each record left out

    def log_damage(self) -> None:
        for message in dict.fromkeys(self.damage):
            log.warning("Skipped: %s", printable(message))


class Decoder:
    def __init__(self, options: LoaderOptions, records: Records, *, stacked: bool = True) -> None:
        """Without `stacked`, a transform's results stay a list."""
        self.device = str(options.device)
        if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", self.device):
            raise UsageError(f'device must be "cpu", "cuda" or like "cuda:1", not {self.device!r}.')
        self.crop = Crop.of(options)
        self.function = _transform_of(options)
        self.takes_record = options.sample_transform is not None
        self.skips_damage = options.on_damage == "skip"
        self.stacked, self._threads = stacked, options.threads
        self.meta_types = dict(records.meta_types)
        self.multi_hot_classes = len(records.classes) if records.multi_label else None
        if self.device != "cpu":
            if self.crop is None:
                raise UsageError("device says where to decode. Give image_size too.")
            if self.function:
                raise UsageError("A transform runs on the CPU. Leave out device, or the transform.")
            from shardkit.loading.nvjpeg import check_device

            check_device(self.device, self.crop.target)

    @property
    def has_work(self) -> bool:
        return bool(self.crop or self.function)

    def batches(
        self, encoded: Iterable[Encoded], workers: int = 0
    ) -> Generator[tuple[Batch, Effort]]:
        """Yield the batches in order, made a few ahead by threads.

        `workers` counts the DataLoader's processes, if this is one of them.
        """
        jobs = (Job(self, one, seeded=workers > 0) for one in encoded)
        if self.device != "cpu":
            from shardkit.loading.nvjpeg import decode_on_gpu

            yield from (job.result() for job in decode_on_gpu(jobs, self.device))
            return
        # Seeding is for a whole process, so a worker transforms one image at a time.
        if not self.has_work or (workers and self.function):
            yield from (job.done().result() for job in jobs)
            return
        most = _MAX_DEFAULT_PYTHON_THREADS if self.function else _MAX_DEFAULT_THREADS
        threads = self._threads or min(most, max(1, available_cores() // max(1, workers)))

        def tasks() -> Iterator[tuple[Job, slice]]:
            for job in jobs:
                step = max(-(-len(job.rows) // threads), 1 if self.function else _LEAST_TASK)
                yield from ((job, slice(at, at + step)) for at in range(0, len(job.rows), step))

        def work(task: tuple[Job, slice]) -> Job | None:
            job, part = task
            job.work(part)
            return job if part.stop >= len(job.rows) else None

        worked = map_ahead(work, tasks(), threads=threads, budget=_BATCHES_AHEAD * threads)
        with closing(worked):
            yield from (job.result() for job in worked if job)


class Job:
    """One batch in the making. Several threads may each `work` on a part of its rows."""

    def __init__(self, decoder: Decoder, encoded: Encoded, *, seeded: bool) -> None:
        self.decoder, self._encoded, self._seeded = decoder, encoded, seeded
        self.rows = rows = encoded.rows
        self.damage = dict(rows.damage)
        self.seconds: list[tuple[float, float]] = []  # decoding and transform, for each part
        self.boxes: Any = None
        self.mirrored: Any = None
        self.pixels: Any = None
        if crop := decoder.crop:
            key = derive(encoded.seed, encoded.epoch, "crop")
            sizes = np.maximum(rows.widths, 1), np.maximum(rows.heights, 1)  # 0 if damaged
            self.boxes, self.mirrored = crop.boxes_of(encoded.draws, *sizes, key)
            self.pixels = crop.target.empty(len(rows)) if decoder.device == "cpu" else None
        self._results: list[Any] = [None] * len(rows)
        self._meta = self._decoded_meta() if decoder.takes_record else None

    def work(self, part: slice) -> None:
        decoder, start, in_transform = self.decoder, perf_counter(), 0.0
        if decoder.crop:
            inputs = self.rows.images[part], self.boxes[part], self.mirrored[part]
            for row, why in decode_into(self.pixels[part], *inputs, decoder.crop.target).items():
                self.fail(part.start + row, why)
        if decoder.function:
            for row in range(len(self.rows))[part]:
                if (image := self._image(row)) is not None:
                    before = perf_counter()
                    self._results[row] = self._transformed(row, image)
                    in_transform += perf_counter() - before
        self.seconds.append((perf_counter() - start - in_transform, in_transform))

    def done(self) -> Job:
        if self.decoder.has_work:
            self.work(slice(0, None))
        return self

    def fail(self, row: int, why: str) -> None:
        message = (
            f"The record {self.rows.keys[row]} does not decode ({why}). Pack the dataset again "
            "with `--check decode`, which leaves such images out."
        )
        if not self.decoder.skips_damage:
            raise ShardkitError(message)
        self.damage.setdefault(row, message)

    def result(self) -> tuple[Batch, Effort]:
        count, valid = len(self.rows), self._encoded.valid
        if len(self.damage) == count:
            spare = self._encoded.spare
            rows = spare.take(np.zeros(count, np.int64)) if spare else _blank(self.rows)
            filled = self._encoded._replace(rows=rows, valid=0, spare=None)
            (batch, _), *_ = self.decoder.batches([filled], workers=int(self._seeded))
        else:
            batch = self._batch()
        damage = [why for row, why in sorted(self.damage.items()) if row < valid]
        effort = Effort(damage=damage)
        for decoding, transform in self.seconds:
            effort.decoding += decoding
            effort.transform += transform
        return batch, effort

    def _batch(self) -> Batch:
        decoder, rows = self.decoder, self.rows
        images = self._results if decoder.function else self.pixels if decoder.crop else rows.images
        meta = self._meta or self._decoded_meta()
        valid = np.arange(len(rows)) < self._encoded.valid
        if self.damage:  # each such row becomes a copy of the first sound one
            sound = next(row for row in range(len(rows)) if row not in self.damage)
            columns: list[Any] = [rows.keys, images, rows.labels, meta, self.boxes, self.mirrored]
            for row in self.damage:
                valid[row] = False
                for column in columns:
                    if column is not None:
                        column[row] = column[sound]
        if decoder.function and decoder.stacked:
            images = stack(images, rows.keys, ragged=decoder.takes_record)
        batch = Batch(rows.keys, images, rows.labels, meta, valid)
        batch.crop_boxes, batch.flipped = self.boxes, self.mirrored
        if decoder.multi_hot_classes is not None:
            batch.multi_hot = np.zeros((len(rows), decoder.multi_hot_classes), np.float32)
            for row, values in enumerate(meta):
                batch.multi_hot[row, values.get("labels", [])] = 1
        return batch

    def _decoded_meta(self) -> list[dict[str, Any]]:
        for row in self.rows.damage:
            self.rows.meta[row] = b""
        return self.rows.decoded_meta(self.decoder.meta_types)

    def _image(self, row: int) -> Image.Image | None:
        if row in self.damage:
            return None
        if self.decoder.crop:
            image = Image.fromarray(self.pixels[row])
            image.info["crop_box"] = tuple(self.boxes[row].tolist())
            image.info["flipped"] = bool(self.mirrored[row])
            return image
        try:
            return decode_whole(self.rows.images[row])
        except ValueError as error:
            self.fail(row, str(error))
            return None

    def _transformed(self, row: int, image: Image.Image) -> Any:
        rows, encoded, function = self.rows, self._encoded, self.decoder.function
        assert function is not None
        arguments: list[Any] = [image]
        if self._meta is not None:
            label = int(rows.labels[row])
            size = int(rows.widths[row]), int(rows.heights[row])
            stored = rows.keys[row], rows.images[row], None if label < 0 else label
            kind = Record if self.decoder.multi_hot_classes is None else MultiLabelRecord
            arguments.append(kind(*stored, *size, self._meta[row]))
        if self._seeded:
            seed_libraries(derive(encoded.seed, encoded.epoch, "transform", encoded.draws[row]))
        try:
            return function(*arguments)
        except Exception as error:
            raise ShardkitError(
                f"The transform failed on the record {rows.keys[row]}: {error!r}"
            ) from error


def _transform_of(options: LoaderOptions) -> Any:
    given = {
        n: f for n in ("transform", "sample_transform") if (f := getattr(options, n)) is not None
    }
    if len(given) > 1:
        raise UsageError("Give transform or sample_transform, not both.")
    for name, function in given.items():
        if not callable(function):
            raise UsageError(f"{name} must be a function, not a {type(function).__name__}.")
        for form in ("channels_first", "dtype", "mean", "std"):
            if getattr(options, form) is not None:
                raise UsageError(f"{name} gets a PIL image, and sets the form. Leave out {form}.")
    return next(iter(given.values()), None)


def _blank(rows: Rows) -> Rows:
    """Return grey images without labels, for when there is no sound record at all to repeat."""
    count, file = len(rows), io.BytesIO()
    Image.new("RGB", (256, 256), "grey").save(file, "JPEG")
    sides = np.full(count, 256)
    grey = replace(rows, images=[file.getvalue()] * count, widths=sides, heights=sides)
    return replace(grey, meta=[b""] * count, labels=np.full(count, -1), damage={})
