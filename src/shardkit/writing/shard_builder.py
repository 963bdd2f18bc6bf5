"""One shard and its indexes, streamed from planned rows in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from shardkit import images
from shardkit.format import index
from shardkit.format.manifest import Shard
from shardkit.storage import Access, Store, Unavailable
from shardkit.storage.heap import reuse_freed_memory
from shardkit.storage.threads import bundles, map_ahead
from shardkit.writing.fetching import fetch_rows
from shardkit.writing.records import RecordWriter, Skip, Verdict
from shardkit.writing.sinks import parquet_writer, sink

SUFFIXES = (".tfrecord", ".parquet", ".idx")  # in the order of a Shard's checksums

_CHUNK_BYTES = 1 << 20
_CHUNK_IMAGES = 128

File = bytes | Unavailable
Judge = Callable[[bytes, images.ImageRules], images.Accepted | images.Skipped]
Delegate = Callable[[list[File], images.ImageRules], list[Verdict]]
"""Judges a chunk in another process, on behalf of one of the threads."""


@dataclass(frozen=True)
class Recipe:
    """All that decides a shard's bytes, beside its rows."""

    root: str
    access: Access
    rules: images.ImageRules
    classes: Sequence[str]
    meta: Mapping[str, str]


class Built(NamedTuple):
    shard: Shard
    converted: dict[str, int]
    skips: list[Skip]


def build_shard(
    store: Store,
    stem: str,
    batches: Iterable[pa.Table],
    recipe: Recipe,
    *,
    threads: int = 1,
    judge: Judge = images.judge,
    delegate: Delegate | None = None,
    tick: Callable[[int], None] = lambda _: None,
) -> Built:
    """Write `stem` + each of SUFFIXES from planned rows, in stored order.

    `tick` is told of the images done. The shard's bytes do not depend on `threads` or batching.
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
        files = stack.enter_context(closing(fetch_rows(recipe.root, recipe.access, remembered())))
        verdicts = _verdicts(files, recipe.rules, judge, threads, delegate)
        stack.callback(verdicts.close)
        records = RecordWriter(write, recipe.classes, recipe.meta, tick)
        # The first verdict of a batch is what makes the fetcher take that batch.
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
