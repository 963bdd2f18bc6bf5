"""TensorFlow: a tf.data pipeline over the files, against `split.to_tf_dataset`.

The file pipeline is the fast one of TensorFlow's own ImageNet trainers: it decodes only the crop,
and resizes without antialiasing.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shardkit.bench.cases import BATCH_SIZE, Case, Side
from shardkit.bench.sample import Part, Sample
from shardkit.bench.trials import Delivery, Reader, Stream
from shardkit.storage import available_cores


class TensorFlowReader(Reader):
    name = "tensorflow"
    version = str(tf.__version__)

    def __init__(self, sample: Sample, image_size: int) -> None:
        super().__init__(sample, image_size)
        self._last: dict[Side, tuple[Any, Any]] = {}  # building takes time, and trials repeat

    def title(self, case: Case, side: Side) -> str:
        return "tf.data" if side == "raw" else "split.to_tf_dataset"

    def raw_levels(self, case: Case) -> list[int]:
        cores = available_cores()
        return [cores, 8 * cores] if case.decode else [4, 16, 64]

    def prepare(self, case: Case, side: Side, part: Part, concurrency: int) -> Stream:
        asked = case, len(part), concurrency
        if side not in self._last or self._last[side][0] != asked:
            options = tf.data.Options()
            options.experimental_warm_start = False  # or reading would begin before the clock does
            if side == "raw":
                dataset = self._of_files(case, part, concurrency)
                options.deterministic = False
                # The default pool has a thread a core, which would cap the reads in flight.
                options.threading.private_threadpool_size = max(concurrency, available_cores())
            else:
                given = self.loader_options(case)
                dataset = part.split().to_tf_dataset(**given, native=False, as_dict=True)
            self._last[side] = asked, dataset.with_options(options)
        batches = iter(self._last[side][1])
        return _from_files(batches, case.decode) if side == "raw" else _from_shards(batches)

    def _of_files(self, case: Case, part: Part, calls: int) -> Any:
        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def load(place: Any, path: Any) -> Any:
            data = tf.io.read_file(path)
            return place, _random_crop(data, self.image_size) if case.decode else data

        paths = tf.data.Dataset.from_tensor_slices(tf.constant([path for path, _ in part.files()]))
        return paths.enumerate().map(load, num_parallel_calls=calls).batch(BATCH_SIZE).prefetch(4)


def _random_crop(data: Any, side: int) -> Any:
    def box(shape: Any) -> tuple[Any, Any]:
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.concat([shape[:2], [3]], 0),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        return corner, extent

    def of_jpeg() -> Any:
        corner, extent = box(tf.image.extract_jpeg_shape(data))
        return tf.io.decode_and_crop_jpeg(data, tf.concat([corner[:2], extent[:2]], 0), channels=3)

    def of_another_format() -> Any:
        image = tf.io.decode_image(data, channels=3, expand_animations=False)
        return tf.slice(image, *box(tf.shape(image)))

    crop = tf.cond(tf.io.is_jpeg(data), of_jpeg, of_another_format)
    resized = tf.image.resize(tf.ensure_shape(crop, [None, None, 3]), (side, side))
    return tf.image.random_flip_left_right(tf.cast(resized, tf.uint8))


def _from_files(batches: Any, decode: bool) -> Stream:
    for places, images in batches:
        yield Delivery(images if decode else images.numpy().tolist(), places.numpy().tolist())


def _from_shards(batches: Any) -> Stream:
    for batch in batches:
        keys = [key.decode() for key in batch["keys"].numpy()[batch["valid"].numpy()]]
        images = batch["images"]
        yield Delivery(images if len(keys) == BATCH_SIZE else images[: len(keys)], keys)
