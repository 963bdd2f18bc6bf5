"""One shard and its two indexes, streamed from planned rows in bounded memory.

Each row's bytes are fetched (`fetching.py`), judged (`images/`), given meta (`annotating.py`), and
then either framed as a record or noted as a skip. The steps are chained generators, so reading runs
ahead of writing.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from shardkit import images
from shardkit.format import example, frames, index
from shardkit.format.manifest import Checksum, Shard
from shardkit.images import Accepted, Skipped
from shardkit.storage import Access, Store, Unavailable, reuse_freed_memory
from shardkit.storage.threads import bundles, map_ahead
from shardkit.writing.annotating import Annotator
from shardkit.writing.fetching import fetch_rows
from shardkit.writing.sinks import parquet_writer, sink

SUFFIXES = (".tfrecord", ".parquet", ".idx")  # in the order of a Shard's checksums

_CHUNK_BYTES = 1 << 20  # what a thread judges at a time
_CHUNK_IMAGES = 128
_RUN_BYTES = 1 << 19  # stays in the CPU's cache from the read to the write
_RUN_IMAGES = 256
_MEASURED = (
    "image_start", "image_length", "tail_length", "width", "height", "crc32c", "content_hash",
    "note",
)  # fmt: skip

Verdict = Accepted | Skipped | Unavailable
File = bytes | Unavailable
Judge = Callable[[bytes, images.ImageRules], Accepted | Skipped]
Delegate = Callable[[list[File], images.ImageRules], list[Verdict]]
"""Judges a chunk in another process, on behalf of one of the threads."""


class Skip(NamedTuple):
    key: str
    reason: str
    detail: str
    retry: bool  # an earlier commit skipped it too


class Built(NamedTuple):
    """A written shard, with its images counted by what was done to them, and those skipped."""

    shard: Shard
    converted: dict[str, int]
    skips: list[Skip]


def build_shard(
    store: Store,
    stem: str,
    batches: Iterable[pa.Table],
    *,
    root: str,
    access: Access,
    rules: images.ImageRules,
    classes: Sequence[str],
    meta: Mapping[str, str],
    options: Mapping[str, Any],
    threads: int = 1,
    judge: Judge = images.judge,
    delegate: Delegate | None = None,
    tick: Callable[[int], None] = lambda _: None,
) -> Built:
    """Write `stem` + each of SUFFIXES from planned rows, in stored order.

    `root` is what the rows' paths are relative to, `options` are as a commit records them, and
    `tick` is told of the images done. The shard's bytes do not depend on the batching, `threads`
    or `delegate`.
    """
    reuse_freed_memory()
    fetched: deque[pa.Table] = deque()

    def remembered() -> Iterator[pa.Table]:
        for batch in batches:
            fetched.append(batch)
            yield batch

    with ExitStack() as stack:
        write = stack.enter_context(store.writer(stem + SUFFIXES[0]))
        parquet, idx = (stack.enter_context(sink(store, stem + end)) for end in SUFFIXES[1:])
        add_rows = stack.enter_context(parquet_writer(parquet, index.SCHEMA, index.PARQUET_OPTIONS))
        files = stack.enter_context(closing(fetch_rows(root, access, remembered())))
        verdicts = _verdicts(files, rules, judge, threads, delegate)
        stack.callback(verdicts.close)
        records = _RecordWriter(write, classes, Annotator(root, access, meta, options), tick)
        # Take a verdict before its batch: only asking for it makes the fetcher fill `fetched`.
        for first in verdicts:
            if len(rows := records.add(fetched.popleft(), chain([first], verdicts))):
                add_rows(rows)
                idx.write(index.idx_lines(rows))
    shard = Shard(records.count, records.checksum, parquet.checksum, idx.checksum)
    return Built(shard, dict(records.converted), records.skips)


def _verdicts(
    files: Iterator[File],
    rules: images.ImageRules,
    judge: Judge,
    threads: int,
    delegate: Delegate | None,
) -> Generator[Verdict]:
    def judged(chunk: Iterable[File]) -> Generator[Verdict]:
        return (judge(file, rules) if isinstance(file, bytes) else file for file in chunk)

    def judge_chunk(chunk: list[File]) -> list[Verdict]:
        return delegate(chunk, rules) if delegate else list(judged(chunk))

    # Threads help only while the decoder runs, which releases the GIL.
    if threads == 1 or (rules.check == "header" and not rules.resize):
        yield from judged(files)
        return
    chunks = bundles(files, len, _CHUNK_BYTES, _CHUNK_IMAGES)
    with closing(map_ahead(judge_chunk, chunks, threads=threads)) as results:
        for verdicts in results:
            yield from verdicts


class _RecordWriter:
    """Turns verdicts into records and index rows, a run of images at a time for speed."""

    def __init__(
        self,
        write: Callable[[bytes], object],
        classes: Sequence[str],
        annotator: Annotator,
        tick: Callable[[int], None],
    ) -> None:
        self._write, self._tick, self._annotator = write, tick, annotator
        self._names = [*classes, ""]  # so that label -1 has no name
        self.count = 0
        self.checksum = Checksum(0, 0)
        self.converted: Counter[str] = Counter()
        self.skips: list[Skip] = []

    def add(self, batch: pa.Table, verdicts: Iterator[Verdict]) -> pa.Table:
        """Write a record for each planned row that is accepted. Return their part of the index."""
        keys = batch["key"].cast(pa.large_binary()).to_numpy().tolist()
        labels = batch["label"].to_numpy().tolist()
        measured: dict[str, list[Any]] = {name: [] for name in _MEASURED}
        offset, kept = self.checksum.bytes, list[bool]()
        judged = self._annotator.records(batch, islice(verdicts, len(batch)))
        for pairs in bundles(
            judged, lambda its: len(its[0][0]) + len(its[1]), _RUN_BYTES, _RUN_IMAGES
        ):
            run, metas = map(list, zip(*pairs, strict=True))
            first, accepted = len(kept), [type(verdict) is Accepted for verdict in run]
            at = slice(first, first + len(run))
            columns: list[list[Any]] = [run, keys[at], labels[at], metas]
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
        jpegs, widths, heights, channels, notes, _ = zip(*run, strict=True)
        names = map(self._names.__getitem__, labels)
        tails = example.tails_of(keys, widths, heights, channels, labels, names, metas)
        data, starts, crcs = frames.enclose(jpegs, tails, self.checksum.crc32c)
        self._write(data)
        self.checksum = Checksum(self.checksum.bytes + len(data), crcs[-1])
        digests = map(xxh3_128_digest, jpegs)
        return starts, map(len, jpegs), map(len, tails), widths, heights, crcs, digests, notes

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
