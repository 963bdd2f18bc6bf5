"""A rank's batches as a tf.data pipeline: read and parse pieces, shuffle, batch, decode.

On local disk the graph holds no Python. Records travel as whole pieces and batches wherever they
can, because tf.data spends microseconds on each element at each stage.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from shardkit.errors import import_extra
from shardkit.format.keys import META_PREFIX
from shardkit.loading.crops import Crop
from shardkit.loading.epoch import Epoch, Window, window_records
from shardkit.loading.feed import Planner
from shardkit.loading.hashing import derive, permutation
from shardkit.loading.options import TfOptions
from shardkit.loading.pieces import Pieces, find_pieces, read_examples
from shardkit.loading.state import Layout
from shardkit.loading.tf_decoding import decode_images
from shardkit.loading.windows import StoredRecords
from shardkit.reading.shards import Shards
from shardkit.storage import available_cores

tf = import_extra("tensorflow", "tensorflow")
Dataset = tf.data.Dataset

_LABEL = "image/class/label"
_PIECES_PER_WINDOW = 12  # fewer than its blocks, so that only joined blocks are cut
_MAX_PIECE_BYTES = 12 << 20
_MAX_READERS = 6
_LARGE_RECORD_BYTES = 32 << 10  # from here on, copying a record costs more than a stage
_BUFFER_BYTES = 128 << 10
_MISSING = {"string": "", "json": "", "int": -(1 << 63), "float": float("nan"), "bool": 0}


def tf_dataset(stored: StoredRecords, options: TfOptions) -> Any:
    shards, crop, as_dict = stored.shards, Crop.of(options), options.as_dict
    planner = Planner(stored, options)
    start, size, place = options.start_of(options.epoch), options.batch_size, planner.place()
    planner.announce(place)
    steps = len(planner.epoch(start, place))
    # The share includes its part of the remainder, so that each pass drops other records. Its
    # blocks are twice the loader's, because TensorFlow takes half a millisecond to open each.
    coarse = replace(start, window_bytes=2 * start.window_bytes)
    windows = Epoch(stored.spans, coarse, Layout(place.world_size, size), pad=True).windows(
        place.rank
    )
    piece_bytes = min(_MAX_PIECE_BYTES, start.window_bytes // _PIECES_PER_WINDOW)
    pieces = find_pieces(shards, windows, piece_bytes)
    records = int(pieces.records.sum())
    seed = derive(start.seed, start.epoch, place.rank) >> 34
    large = int(pieces.length.sum()) >= records * _LARGE_RECORD_BYTES

    features = _features(shards.meta_types if as_dict else {}, keys=as_dict, sizes=bool(crop))
    ragged = any(isinstance(feature, tf.io.RaggedFeature) for feature in features.values())
    parse = partial(tf.io.parse_example, features=features)

    def read(pieces: Pieces, seed: int | None) -> Any:
        if shards.store.remote:
            return _read_with_client(shards, pieces, seed).map(parse, tf.data.AUTOTUNE)
        return _read_natively(shards, pieces, seed, parse, 0 if large else _BUFFER_BYTES)

    def finish(step: Any, parsed: dict[str, Any]) -> dict[str, Any]:
        valid = step * size + tf.range(size, dtype=tf.int64) < records
        return {**_padded(parsed, size), "valid": valid}

    parsed = read(pieces, seed if start.shuffle else None)
    window = max(1, window_records(stored.spans, start.window_bytes) // size) * size
    if large or ragged:
        singles = parsed.unbatch()
        batches = (singles.shuffle(window, seed) if start.shuffle else singles).ragged_batch(size)
    else:
        batches = _shuffled(parsed, window, size, seed) if start.shuffle else parsed.rebatch(size)
    if records <= (steps - 1) * size:  # the last batch is all padding
        first = find_pieces(shards, [Window(np.zeros(1, np.int64), 1)], piece_bytes)
        batches = batches.concatenate(read(first, None))
    batches = batches.take(steps).enumerate().map(finish)
    if crop:
        batches = decode_images(batches, crop, size, seed)
    if as_dict:
        batches = batches.map(lambda parsed: _as_dict(parsed, shards.meta_types))
    else:
        batches = batches.map(lambda parsed: _as_tuple(parsed, weighted=options.pad))
    settings = tf.data.Options()
    # This is one rank's share already. Sharding it again would lose records.
    settings.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    batches = batches.apply(tf.data.experimental.assert_cardinality(steps))
    return batches.prefetch(2).with_options(settings)


def _read_natively(
    shards: Shards, pieces: Pieces, seed: int | None, parse: Any, buffer: int
) -> Any:
    """Return each piece's columns, parsed while its bytes are still in the CPU's cache."""
    paths = tf.constant([shards.store.locate(shards.name(n)) for n in range(len(shards.entries))])
    starts = np.cumsum([0, *(entry.records for entry in shards.entries)])
    advice = f"Run `shardkit repair {shlex.quote(shards.store.url)}`."

    def examples(shard: Any, offset: Any) -> Any:
        reader = tf.raw_ops.TFRecordDatasetV2(
            filenames=paths[shard], compression_type="", buffer_size=buffer, byte_offsets=offset
        )
        return tf.data.experimental.from_variant(reader, tf.TensorSpec([], tf.string))

    def fail(shard: Any, offset: Any, records: Any, first: Any) -> Any:
        # Only Python can read the key from the index, so this gives the record's position.
        intact = Dataset.zip(Dataset.range(records), examples(shard, offset)).ignore_errors()
        # Not `reduce`, which serialises its input: TensorFlow cannot do that for this reader.
        never_empty = intact.concatenate(Dataset.from_tensors((first, "")))
        rows, _ = never_empty.batch(records + 1).get_single_element()
        position = tf.as_string(first + tf.size(rows, tf.int64) - 1)
        fault = f" is damaged or unreadable at the record {shards.split}["
        message = tf.strings.join([paths[shard], fault, position, f"]. {advice}"])
        with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
            return tf.stack([message])

    def read(shard: Any, offset: Any, records: Any, first: Any) -> Any:
        # TensorFlow's errors name no file, so a failed read falls through to `fail`.
        # Zipping with one element allows one try: a missing file would fail for ever.
        once = Dataset.from_tensors((shard, offset, records, first))
        whole = examples(shard, offset).batch(records, drop_remainder=True)
        tried = Dataset.zip(once, whole).ignore_errors(log_warning=True)
        failed = Dataset.zip(once, once.map(fail))
        _, found = tried.concatenate(failed).take(1).get_single_element()
        return parse(found)

    firsts = starts[pieces.shard] + pieces.row
    listed = Dataset.from_tensor_slices((pieces.shard, pieces.offset, pieces.records, firsts))
    if seed is not None:
        listed = listed.shuffle(max(1, len(pieces.shard)), seed=seed)
    return listed.map(read, min(_MAX_READERS, 2 * available_cores()))


def _read_with_client(shards: Shards, pieces: Pieces, seed: int | None) -> Any:
    passes = count()

    def generate() -> Iterator[Any]:
        ordered = pieces
        if seed is not None:
            order = permutation(len(pieces.shard), derive(seed, next(passes)))
            ordered = Pieces(*(column[order] for column in pieces))
        with closing(read_examples(shards, ordered)) as read:
            for examples in read:
                yield np.array(examples, object)  # NumPy's own strings drop trailing zero bytes

    return Dataset.from_generator(generate, output_signature=tf.TensorSpec([None], tf.string))


def _shuffled(pieces: Any, window: int, size: int, seed: int) -> Any:
    """Gather batches from whole windows, which for small records is twice as fast as `shuffle`."""

    def deal(parsed: dict[str, Any], draw: Any) -> Any:
        noise = tf.random.stateless_uniform(tf.shape(parsed[_LABEL]), tf.stack([draw, 0]))
        picks = Dataset.from_tensors(tf.argsort(noise)).rebatch(size)
        return picks.map(lambda rows: _gathered(parsed, rows))

    draws = Dataset.random(seed, rerandomize_each_iteration=True)
    return Dataset.zip(pieces.rebatch(window), draws).flat_map(deal)


def _gathered(parsed: dict[str, Any], rows: Any) -> dict[str, Any]:
    return {name: tf.gather(column, rows) for name, column in parsed.items()}


def _padded(parsed: dict[str, Any], size: int) -> dict[str, Any]:
    found = tf.size(parsed[_LABEL])
    full = tf.cond(found < size, lambda: _gathered(parsed, tf.range(size) % found), lambda: parsed)
    return {n: tf.ensure_shape(c, [size]) if c.shape.rank == 1 else c for n, c in full.items()}


def _features(meta: Mapping[str, str], *, keys: bool, sizes: bool) -> dict[str, Any]:
    texts = ["image/encoded", *["image/filename"] * keys]
    numbers = [_LABEL, *["image/width", "image/height"] * sizes]
    features = {name: tf.io.FixedLenFeature([], tf.string) for name in texts}
    features |= {name: tf.io.FixedLenFeature([], tf.int64) for name in numbers}
    for name, kind in meta.items():
        item = kind.removeprefix("list<").removesuffix(">")
        dtype = {"int": tf.int64, "bool": tf.int64, "float": tf.float32}.get(item, tf.string)
        scalar = tf.io.FixedLenFeature([], dtype, _MISSING[item])
        features[META_PREFIX + name] = scalar if item == kind else tf.io.RaggedFeature(dtype)
    return features


def _as_tuple(parsed: dict[str, Any], *, weighted: bool) -> tuple[Any, ...]:
    pair = parsed["image/encoded"], parsed[_LABEL]
    return (*pair, tf.cast(parsed["valid"], tf.float32)) if weighted else pair


def _as_dict(parsed: dict[str, Any], types: Mapping[str, str]) -> dict[str, Any]:
    meta = {name: parsed[META_PREFIX + name] for name in types}
    return {
        "keys": parsed["image/filename"],
        "images": parsed["image/encoded"],
        "labels": parsed[_LABEL],
        "meta": {name: c != 0 if types[name] == "bool" else c for name, c in meta.items()},
        "valid": parsed["valid"],
    }
