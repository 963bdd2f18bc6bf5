"""Listing a prefix with many pages in flight, however its names are spread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from shardkit.errors import NotFound
from shardkit.storage import listing
from shardkit.storage.cloud.bucket import Bucket, Page
from shardkit.storage.cloud.cuts import choose_cuts
from shardkit.storage.names import escape_name
from shardkit.storage.threads import Pool

_THREADS = 32
_TELLING_PAGE = 50  # fewer names than this say too little about those to come


class Span(NamedTuple):
    """The names under `prefix` from `start` up to, but without, `end`. None is no bound."""

    prefix: str
    start: str | None = None
    end: str | None = None
    token: str | None = None


def divide(bucket: Bucket, prefix: str, count: int) -> list[Span]:
    """Return spans that cover the prefix. They may be uneven, since `scan` divides them further."""
    page = next((page for page in bucket.pages(prefix) if page.items), None)
    if page is None and prefix:
        raise NotFound(f"gs://{bucket.name}/{prefix} holds no objects. Check its spelling.")
    whole = Span(prefix)
    return _split(whole, None, _cuts(whole, page, count - 1) if page else [])


def scan(bucket: Bucket, root: str, span: Span) -> Iterator[pa.RecordBatch]:
    """Yield the span's objects by their names under `root`. Idle threads take over parts of it."""

    def read(span: Span) -> tuple[Span, Page]:
        query = {"start_offset": span.start, "end_offset": span.end}
        return span, bucket.page(span.prefix, span.token, **query)

    with closing(Pool(_THREADS)) as pool:
        running = {pool.submit(read, span)}
        while running:
            done = pool.first_done(running)
            running.remove(done)
            span, page = done.result()
            items, rest = page.items, []
            if cuts := _cuts(span, page, _THREADS - len(running) - 1):
                # A token is good only for its own query, so the rest starts over at the last name.
                rest = _split(span, items.pop()["name"], cuts)
            elif page.token:
                rest = [span._replace(token=page.token)]
            running.update(pool.submit(read, part) for part in rest)
            if batch := _batch(items, root):
                yield batch


def _cuts(span: Span, page: Page, count: int) -> list[str]:
    if count < 1 or not page.token or len(page.items) < _TELLING_PAGE:
        return []
    return choose_cuts([item["name"] for item in page.items], span.prefix, span.end, count)


def _split(span: Span, start: str | None, cuts: list[str]) -> list[Span]:
    return [Span(span.prefix, low, high) for low, high in pairwise([start, *cuts, span.end])]


def _batch(items: list[dict[str, str]], root: str) -> pa.RecordBatch:
    files = [item for item in items if not item["name"].endswith("/")]  # not folder placeholders
    names = [item["name"][len(root) :] for item in files]
    columns = [
        [escape_name(name.encode()) if "\\" in name else name for name in names],
        [int(item["size"]) for item in files],
        [int(item["generation"]) for item in files],
        pa.nulls(len(files), pa.string()),
    ]
    return pa.record_batch(columns, schema=listing.SCHEMA)
