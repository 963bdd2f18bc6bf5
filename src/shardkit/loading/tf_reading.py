"""Reading a local split with TensorFlow's own operations, in the order that `pieces` tabulates.

The first pass follows the tables, and so is the loader's epoch. A later pass follows them with
other records in each place: pieces of one kind change places, and then so do the records of each
window. Records travel as whole pieces and batches, since tf.data spends microseconds an element.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardkit.errors import import_extra
from shardkit.loading.epoch import Epoch
from shardkit.loading.hashing import derive
from shardkit.loading.pieces import Pieces, tabulate
from shardkit.loading.records import mean_record_bytes
from shardkit.loading.windows import StoredRecords
from shardkit.storage import available_cores, reuse_freed_memory

tf = import_extra("tensorflow", "tensorflow")
Dataset = tf.data.Dataset

_MAX_READERS = 6
_LARGE_RECORD_BYTES = 32 << 10  # from here on, a buffer only adds a copy
_BUFFER_BYTES = 128 << 10


def pass_reader(
    stored: StoredRecords, padded: Epoch, rank: int, parse: Callable[..., Any], *, lists: bool
) -> Callable[[Any], Any]:
    """Return a function from a pass's turn, counted from 0, to its batches.

    `parse` makes columns of serialised Examples, their record numbers and the turn, and `lists`
    says whether any is ragged. A batch is such columns, and "valid".
    """
    reuse_freed_memory()
    state, size = padded.state, padded.layout.batch_size
    tables = tabulate(stored, padded, rank)
    # Made outside the functions below, they are shared by reference and not copied into each.
    pieces, order = Pieces(*map(tf.constant, tables.pieces)), tf.constant(tables.order)
    kinds, reads, bounds = map(tf.constant, (tables.kinds, tables.reads, tables.bounds))
    places = tf.constant(tables.kinds.argsort(kind="stable").argsort())
    read, key = _piece_reader(stored), derive(state.seed, state.epoch, rank) >> 2

    def batches(turn: Any) -> Any:
        def shuffled(count: Any, salt: Any) -> Any:
            items, seed = tf.range(count), tf.stack([key + turn, salt])
            shuffle = partial(tf.random.experimental.stateless_shuffle, items, seed)
            return tf.cond(turn > 0, shuffle, lambda: items) if state.shuffle else items

        def load(*piece: Any) -> Any:
            # Parsing is fastest while the bytes are still cached, but `rebatch` takes no lists.
            return read(*piece) if lists else parse(*read(*piece), turn)

        def deal(window: Any, columns: Any) -> Any:
            def batch(rows: Any, valid: Any) -> dict[str, Any]:
                own = tf.nest.map_structure(lambda column: tf.gather(column, rows), columns)
                return {**(parse(*own, turn) if lists else own), "valid": valid}

            start, stop = bounds[window], bounds[window + 1]
            rows = tf.gather(shuffled(reads[window], window), tf.cast(order[start:stop], tf.int64))
            valid = tf.range(start, stop) < tables.valid
            steps = tf.reshape(rows, [-1, size]), tf.reshape(valid, [-1, size])
            return Dataset.from_tensor_slices(steps).map(batch, 2)

        mixed = shuffled(tf.size(kinds), -1)
        by_kind = tf.gather(mixed, tf.argsort(tf.gather(kinds, mixed), stable=True))
        listed = tuple(tf.gather(column, tf.gather(by_kind, places)) for column in pieces)
        readers = min(_MAX_READERS, 2 * available_cores())
        windows = Dataset.from_tensor_slices(listed).map(load, readers).rebatch(reads)
        return windows.enumerate().prefetch(1).flat_map(deal)

    return batches


def _piece_reader(stored: StoredRecords) -> Callable[..., Any]:
    """Return a function from a piece to its serialised Examples and their record numbers."""
    shards = stored.shards
    paths = tf.constant([shards.store.locate(shards.name(n)) for n in range(len(shards.entries))])
    buffer = 0 if mean_record_bytes(stored.spans) >= _LARGE_RECORD_BYTES else _BUFFER_BYTES
    advice = f"Run `shardkit repair {shlex.quote(shards.store.url)}`."

    def read(shard: Any, offset: Any, first: Any, records: Any) -> tuple[Any, Any]:
        def examples() -> Any:
            reader = tf.raw_ops.TFRecordDatasetV2(
                filenames=paths[shard], compression_type="", buffer_size=buffer, byte_offsets=offset
            )
            return tf.data.experimental.from_variant(reader, tf.TensorSpec([], tf.string))

        def fail() -> Any:
            # Only Python can read the key from the index, so this gives the record's position.
            intact = Dataset.zip(Dataset.range(records), examples()).ignore_errors()
            # Not `reduce`, which serialises its input: TensorFlow cannot do that for this reader.
            never_empty = intact.concatenate(Dataset.from_tensors((first, "")))
            rows, _ = never_empty.batch(records + 1).get_single_element()
            position = tf.as_string(first + tf.size(rows, tf.int64) - 1)
            fault = f" is damaged or unreadable at the record {shards.split}["
            message = tf.strings.join([paths[shard], fault, position, f"]. {advice}"])
            with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
                return tf.stack([message])

        # TensorFlow's errors name no file, so a failed read falls through to `fail`.
        # Zipping with one element allows one try: a missing file would fail for ever.
        whole = examples().batch(records, drop_remainder=True)
        tried = Dataset.zip(Dataset.from_tensors(True), whole).ignore_errors(log_warning=True)
        failed = Dataset.from_tensors((False, np.array([b""])))
        is_whole, found = tried.concatenate(failed).take(1).get_single_element()
        return tf.cond(is_whole, lambda: found, fail), tf.range(first, first + records)

    return read
