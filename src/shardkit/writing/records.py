"""Judged images into a shard's records and the rows of its index."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from shardkit.format import example, frames, index
from shardkit.format.manifest import Checksum
from shardkit.images import Accepted, Skipped
from shardkit.storage import Unavailable
from shardkit.storage.threads import bundles

_RUN_BYTES = 1 << 19  # stays in the CPU's cache from the read to the write
_RUN_IMAGES = 256
_MEASURED = (
    "image_start", "image_length", "tail_length", "width", "height", "crc32c", "content_hash",
    "note",
)  # fmt: skip

Verdict = Accepted | Skipped | Unavailable


class Skip(NamedTuple):
    key: str
    reason: str
    detail: str
    retry: bool  # an earlier commit skipped it too


class RecordWriter:
    """Works on columns, a short run of images at a time."""

    def __init__(
        self,
        write: Callable[[bytes], object],
        classes: Sequence[str],
        meta: Mapping[str, str],
        tick: Callable[[int], None],
    ) -> None:
        self._write, self._tick, self._meta = write, tick, meta
        self._names = [*classes, ""]  # so that label -1 has no name
        self.count = 0
        self.checksum = Checksum(0, 0)
        self.converted: Counter[str] = Counter()
        self.skips: list[Skip] = []

    def add(self, batch: pa.Table, verdicts: Iterator[Verdict]) -> pa.Table:
        """Write a record for each planned row that is accepted. Return their part of the index."""
        keys = batch["key"].cast(pa.large_binary()).to_numpy().tolist()
        labels = batch["label"].to_numpy().tolist()
        metas = example.encode_meta_rows(batch, self._meta)
        measured: dict[str, list[Any]] = {name: [] for name in _MEASURED}
        offset, kept = self.checksum.bytes, list[bool]()
        judged = islice(verdicts, len(batch))
        for run in bundles(judged, lambda verdict: len(verdict[0]), _RUN_BYTES, _RUN_IMAGES):
            first, accepted = len(kept), [type(verdict) is Accepted for verdict in run]
            at = slice(first, first + len(run))
            columns: list[list[Any]] = [run, keys[at], labels[at], metas[at]]
            if not all(accepted):
                self._skip(batch[at], run)
                columns = [list(compress(column, accepted)) for column in columns]
            if any(accepted):
                for name, values in zip(_MEASURED, self._store(*columns), strict=True):
                    measured[name] += values
            kept += accepted
            self._tick(len(run))
        rows = batch.select({"key", "label", "group", "note"}.intersection(batch.column_names))
        self.count += sum(kept)
        return self._index(rows.filter(pa.array(kept)), measured, offset)

    def _store(
        self, run: list[Any], keys: list[bytes], labels: list[int], metas: list[bytes]
    ) -> tuple[Any, ...]:
        """Write accepted images, and return a column for each of _MEASURED."""
        images, widths, heights, channels, notes = zip(*run, strict=True)
        names = map(self._names.__getitem__, labels)
        tails = example.tails_of(keys, widths, heights, channels, labels, names, metas)
        data, starts, crcs = frames.enclose(images, tails, self.checksum.crc32c)
        self._write(data)
        self.checksum = Checksum(self.checksum.bytes + len(data), crcs[-1])
        digests = map(xxh3_128_digest, images)
        return starts, map(len, images), map(len, tails), widths, heights, crcs, digests, notes

    def _skip(self, rows: pa.Table, run: list[Verdict]) -> None:
        for row, verdict in enumerate(run):
            if not isinstance(verdict, Accepted):
                key, retry = rows["key"][row].as_py(), rows["retry"][row].as_py()
                self.skips.append(Skip(key, verdict.reason, verdict.detail, retry))

    def _index(self, rows: pa.Table, measured: dict[str, list[Any]], first: int) -> pa.Table:
        starts, sizes, tails = (np.array(measured[name], np.int64) for name in _MEASURED[:3])
        lengths = starts + sizes + tails + frames.FOOTER_BYTES
        offsets = first + lengths.cumsum() - lengths
        if "note" in rows.column_names:  # what another dataset had done to the image
            pairs = zip(rows["note"].to_pylist(), measured["note"], strict=True)
            measured["note"] = [", ".join(filter(None, pair)) or None for pair in pairs]
        self.converted.update(filter(None, measured["note"]))
        columns = {
            "group": pa.nulls(len(rows)),
            **dict(zip(rows.column_names, rows.columns, strict=True)),
            **measured,
            "offset": offsets,
            "length": lengths,
            "image_offset": offsets + starts,
            "image_length": sizes,
        }
        return pa.table(columns, schema=index.SCHEMA)
