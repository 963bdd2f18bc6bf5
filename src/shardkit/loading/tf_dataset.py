"""A rank's batches as a tf.data.Dataset, whose first pass is the loader's epoch.

The batches come one of two ways, both as a dictionary of columns:

- A plain split on local disk becomes a graph with no Python in it (`tf_reading`, `tf_decoding`).
- For anything else the loader feeds TensorFlow, and each pass is its next epoch.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

import numpy as np

from shardkit.errors import import_extra
from shardkit.format.example import encode_meta
from shardkit.format.keys import META_PREFIX
from shardkit.loading.batch import Batch
from shardkit.loading.crops import Crop
from shardkit.loading.feed import Feed, Planner
from shardkit.loading.options import LoaderOptions, Options, TfOptions
from shardkit.loading.ranks import Place
from shardkit.loading.records import Records, fork
from shardkit.loading.tf_decoding import boxes_of, crop_keys, decode_images
from shardkit.loading.tf_reading import pass_reader
from shardkit.loading.windows import StoredRecords

tf = import_extra("tensorflow", "tensorflow")

_COUNTED_PASSES = 1024
_MISSING = {"int": -(1 << 63), "float": float("nan"), "bool": 0}
_FEATURES = {
    "keys": ("image/filename", tf.string),
    "images": ("image/encoded", tf.string),
    "labels": ("image/class/label", tf.int64),
    "heights": ("image/height", tf.int64),
    "widths": ("image/width", tf.int64),
}


# AutoGraph would take seconds to rewrite the functions below, and none needs it.
@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def tf_dataset(records: Records, options: TfOptions) -> Any:
    planner = Planner(records, options)
    place = planner.place()  # now, and not as a pass starts, because the cardinality depends on it
    planner.announce(place)
    steps = len(planner.epoch(options.start_of(options.epoch), place))
    wanted = records.meta_types if options.as_dict else ["labels"] * records.multi_label
    meta = {META_PREFIX + name: _meta_feature(records.meta_types[name]) for name in wanted}
    # Virtual ranks take scattered records, and must agree on every epoch and not only the first.
    native = options.native and steps and not options.virtual_ranks
    if native and isinstance(records, StoredRecords) and not records.shards.store.remote:
        batches = _from_graph(records, options, place, meta, steps)
    else:
        batches = _from_loader(records, options, place, meta)
    batches = batches.map(lambda columns: _element(columns, records, options))
    settings = tf.data.Options()
    # This is one rank's share already. Sharding it again would lose records.
    settings.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    batches = batches.apply(tf.data.experimental.assert_cardinality(steps))
    return batches.prefetch(2).with_options(settings)


def _turn() -> Any:
    """Return a dataset of one number: how many passes over it were begun before this one.

    The only state that tf.data keeps from pass to pass is a random stream. So list a stream's first
    draws, and look up the draw of its twin. Once the list is used up, the draw itself serves.
    """

    def draw() -> Any:
        stream = tf.raw_ops.RandomDatasetV2(  # Dataset.random would mix in tf.random.set_seed
            seed=1,
            seed2=1,
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            rerandomize_each_iteration=True,
            output_types=[tf.int64],
            output_shapes=[[]],
        )
        return tf.data.experimental.from_variant(stream, tf.TensorSpec([], tf.int64)).take(1)

    listed = draw().repeat().batch(_COUNTED_PASSES).take(1).get_single_element()
    # The tf.data service would give each of its workers a draw, and so a whole pass. It gives the
    # element of `from_tensors` only to one, so the others fail their cardinality and say so.
    return tf.data.Dataset.zip(tf.data.Dataset.from_tensors(listed), draw()).map(
        lambda known, drawn: tf.concat([tf.where(known == drawn)[:, 0], [drawn]], 0)[0]
    )


def _from_graph(
    stored: StoredRecords, options: TfOptions, place: Place, meta: Mapping[str, Any], steps: int
) -> Any:
    if crop := Crop.of(options):
        keys = crop_keys(options.seed, range(options.epoch, options.epoch + _COUNTED_PASSES))
    names = ["images", "labels", *["keys"] * options.as_dict, *["heights", "widths"] * bool(crop)]
    features = {_FEATURES[n][0]: tf.io.FixedLenFeature([], _FEATURES[n][1]) for n in names}

    def parse(examples: Any, numbers: Any, turn: Any) -> dict[str, Any]:
        parsed = tf.io.parse_example(examples, {**features, **meta})
        columns = {name: parsed.pop(_FEATURES[name][0]) for name in names}
        if crop:
            heights, widths = columns.pop("heights"), columns.pop("widths")
            boxes, flipped = boxes_of(crop, numbers, widths, heights, keys[turn % _COUNTED_PASSES])
            columns |= {"crop_boxes": boxes, "flipped": flipped}
            columns["sides"] = tf.stack([heights, widths], axis=1)
        return {**columns, **parsed}

    # Reading the padded epoch, and leaving out its last step, lets each pass drop other records.
    planner = Planner(stored, replace(options, remainder="pad"))
    padded = planner.epoch(options.start_of(options.epoch), place)
    lists = any(isinstance(feature, tf.io.RaggedFeature) for feature in meta.values())
    read = pass_reader(stored, padded, place.rank, parse, lists=lists)
    batches = _turn().flat_map(read).take(steps)
    return decode_images(batches, crop.target, options.batch_size) if crop else batches


def _from_loader(
    records: Records, options: TfOptions, place: Place, meta: Mapping[str, Any]
) -> Any:
    shared = {field.name: getattr(options, field.name) for field in fields(Options)}
    feed = Feed(records, LoaderOptions(**shared))
    kinds: dict[str, tuple[Any, ...]]  # each column's type, then the shape of an item
    kinds = {"images": (tf.string,), "labels": (tf.int64,), "valid": (tf.bool,)}
    kinds |= dict.fromkeys(["keys"] * options.as_dict + ["meta"] * bool(meta), (tf.string,))
    if crop := feed.decoder.crop:
        kinds["images"] = crop.target.dtype, *crop.target.shape
        kinds |= {"crop_boxes": (tf.float64, 4), "flipped": (tf.bool,)}
    spec = {n: tf.TensorSpec([options.batch_size, *s], dtype) for n, (dtype, *s) in kinds.items()}

    def generate(turn: int) -> Iterator[dict[str, Any]]:
        epoch = feed.epoch(options.start_of(options.epoch + int(turn)), place)
        windows = epoch.windows(place.rank)
        with closing(feed.encoded(epoch, windows, decoded_here=True)) as encoded:
            to_decode, as_read = fork(encoded, 2)
            with closing(feed.decoder.batches(to_decode)) as made:
                for (batch, _), read in zip(made, as_read, strict=True):
                    if meta:  # as Examples, so that both ways have one parser
                        batch.meta = [_example(row, records.meta_types) for row in read.rows.meta]
                    yield {name: _array(getattr(batch, name)) for name in spec}

    def parse(columns: dict[str, Any]) -> dict[str, Any]:
        return {**columns, **tf.io.parse_example(columns["meta"], meta)} if meta else columns

    def batches(turn: Any) -> Any:
        return tf.data.Dataset.from_generator(generate, args=[turn], output_signature=spec)

    return _turn().flat_map(batches).map(parse)


def _example(row: bytes | Mapping[str, Any], types: Mapping[str, str]) -> Any:
    """Return an Example that holds a row's meta."""
    if not isinstance(row, bytes):
        texts = {n: json.dumps(v) for n, v in row.items() if types[n] == "json" and v is not None}
        row = encode_meta({**row, **texts}, types)
    # An Example's features are its field 1, and so are a BytesList's values.
    return tf.train.BytesList(value=[row]).SerializeToString()


def _array(column: Any) -> Any:
    # NumPy's own strings drop trailing zero bytes.
    return np.array(column, object) if isinstance(column, list) else column


def _meta_feature(kind: str) -> Any:
    item = kind.removeprefix("list<").removesuffix(">")
    dtype = {"int": tf.int64, "bool": tf.int64, "float": tf.float32}.get(item, tf.string)
    if item == kind:
        return tf.io.FixedLenFeature([], dtype, _MISSING.get(item, ""))
    return tf.io.RaggedFeature(dtype)


def _element(columns: dict[str, Any], records: Records, options: TfOptions) -> Any:
    if records.multi_label:
        listed, shape = columns[META_PREFIX + "labels"], (options.batch_size, len(records.classes))
        cells = tf.stack([tf.cast(listed.value_rowids(), tf.int64), listed.values], axis=1)
        ones = tf.ones_like(listed.values, tf.float32)
        columns["multi_hot"] = tf.tensor_scatter_nd_update(tf.zeros(shape), cells, ones)
    if not options.as_dict:
        pair = columns["images"], columns.get("multi_hot", columns["labels"])
        return (*pair, tf.cast(columns["valid"], tf.float32)) if options.pad else pair
    meta = {name: columns[META_PREFIX + name] for name in records.meta_types}
    columns["meta"] = {n: c != 0 if records.meta_types[n] == "bool" else c for n, c in meta.items()}
    return {field.name: columns[field.name] for field in fields(Batch) if field.name in columns}
